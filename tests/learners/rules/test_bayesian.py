"""Bayesian rule lists, compared with stored reference results and with the enumerated posterior."""

import math
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import dasktree as dt
from dasktree.learners.rules import bayesian, mcmc
from tests.helpers.datasets import to_dask_frame
from tests.helpers.reference_results import load_reference_dataset, load_reference_result, make_mixed_dataset

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def recorded_chains(monkeypatch):
    """A list that receives the Markov chains of each fit."""
    fits = []

    def run_and_record(*arguments):
        fits.append(mcmc.run_chains(*arguments))
        return fits[-1]

    monkeypatch.setattr(bayesian, "run_chains", run_and_record)
    return fits


def mine_rules(X, max_conditions, with_missing=True):
    """Return the row mask of each rule with 10% support, keyed by its (column, category) pairs."""
    X = X.fillna("?")
    items = {
        (name, category): (X[name] == category).to_numpy()
        for name in X
        for category in sorted(set(X[name]))
        if with_missing or category != "?"
    }
    rules = (rule for size in range(1, max_conditions + 1) for rule in combinations(items, size))
    masks = {rule: np.all([items[item] for item in rule], axis=0) for rule in rules}
    return {rule: mask for rule, mask in masks.items() if mask.mean() >= 0.1}


def count_by_size(rules):
    return np.bincount([len(rule) for rule in rules])[1:].tolist()


def compute_log_prior(rule_list, mined_rules):
    """Return the log prior for the defaults expected_rules=3 and expected_conditions=1."""
    log_prior = stats.poisson.logpmf(len(rule_list), 3) - stats.poisson.logcdf(len(mined_rules), 3)
    n_unused = dict(enumerate(count_by_size(mined_rules), 1))
    for size in map(len, rule_list):
        normalizer = sum(1 / math.factorial(other_size) for other_size, count in n_unused.items() if count)
        log_prior -= math.log(math.factorial(size) * normalizer * n_unused[size])
        n_unused[size] -= 1
    return log_prior


def sum_log_beta(counts):
    return (gammaln(counts).sum(axis=1) - gammaln(counts.sum(axis=1))).sum()


def compute_log_likelihood(rule_list, mined_rules, y, alpha):
    first_matches = np.argmax([*(mined_rules[rule] for rule in rule_list), np.ones(len(y), bool)], axis=0)
    counts = np.zeros((len(rule_list) + 1, y.max() + 1))
    np.add.at(counts, (first_matches, y), 1)
    return sum_log_beta(counts + alpha) - sum_log_beta(np.full_like(counts, alpha))


def start_chains_from(monkeypatch, rule_list):
    """Make every chain start from `rule_list`, whose rules are sets of (column, category) pairs."""
    prepare_sampling, make_empty = bayesian.BayesianRuleListLearner._prepare_sampling, mcmc.Chain.make_empty
    rule_indices = []

    def prepare_and_find_rules(self, executor, task):
        conditions, bitmaps, posterior = prepare_sampling(self, executor, task)
        items = []
        for condition in conditions:
            column = executor.metadata.columns[condition.feature]
            items.append((column.name, *(column.categories[index] for index in condition.categories)))
        mined_rules = [{items[item - 1] for item in rule if item} for rule in posterior.rule_items]
        rule_indices.extend(map(mined_rules.index, rule_list))
        return conditions, bitmaps, posterior

    def make_initialized_chain(*arguments):
        chain = make_empty(*arguments)
        chain.lists[mcmc.CURRENT, : len(rule_indices)] = rule_indices
        chain.lengths[mcmc.CURRENT] = len(rule_indices)
        return chain

    monkeypatch.setattr(bayesian.BayesianRuleListLearner, "_prepare_sampling", prepare_and_find_rules)
    monkeypatch.setattr(mcmc.Chain, "make_empty", make_initialized_chain)


@pytest.mark.parametrize("name", ["titanic", "pima_binned", "house_votes"])
def test_reference_list_has_the_reference_likelihood_and_intervals(shared, monkeypatch, name):
    X, y = load_reference_dataset(name, keep_ordinal=False)
    reference = load_reference_result("brl", name)
    reference_list = [
        {(condition["var"], *condition["value"]) for condition in rule["conditions"]}
        for rule in reference["rules"][:-1]
    ]
    start_chains_from(monkeypatch, reference_list)
    model = dt.BayesianRuleListClassifier(n_chains=1, max_iter=1).fit(X, y)

    fit_metadata, mined_rules = model.model_.fit_metadata, mine_rules(X, max_conditions=2)
    assert fit_metadata.rules_by_size == count_by_size(mined_rules)
    # The reference implementation has no items for missing values.
    expected_sizes = list(reference["antecedents_by_size"].values())
    assert count_by_size(mine_rules(X, max_conditions=2, with_missing=False)) == expected_sizes
    log_likelihood = fit_metadata.log_posterior - compute_log_prior(reference_list, mined_rules)
    assert log_likelihood == pytest.approx(reference["log_likelihood"])
    for actual, expected in zip(model.rules().to_frame().itertuples(), reference["rules"], strict=True):
        assert actual.n_samples == sum(expected["counts"].values())
        estimates = [actual.probability, actual.lower, actual.upper]
        if actual.prediction != reference["settings"]["positive_class"]:
            estimates = [1 - actual.probability, 1 - actual.upper, 1 - actual.lower]
        np.testing.assert_allclose(estimates, [expected["probability"], *expected["interval95"]])


@pytest.mark.parametrize(("n_classes", "alpha", "max_rules"), [(2, 1.0, 3), (3, 0.5, 2)])
@pytest.mark.filterwarnings("ignore:.*max_rules")
def test_chain_converges_to_the_enumerated_posterior(recorded_chains, n_classes, alpha, max_rules):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.choice(["a", "b"], (24, 2)), columns=["u", "v"])
    y = np.where(rng.random(24) < 0.4, X.u == "a", rng.integers(0, n_classes, 24))
    mined_rules = mine_rules(X, max_conditions=2)
    scores = np.sort(
        [
            compute_log_prior(rule_list, mined_rules)
            + compute_log_likelihood(rule_list, mined_rules, y, alpha)
            for length in range(max_rules + 1)
            for rule_list in permutations(mined_rules, length)
        ]
    )
    model = dt.BayesianRuleListClassifier(alpha=alpha, max_rules=max_rules, n_chains=1, max_iter=400_000)
    assert model.fit(X, y).model_.fit_metadata.log_posterior == pytest.approx(scores[-1])

    # The trace cannot distinguish lists with the same score, so they are counted together.
    trace = recorded_chains[0][0].trace
    visited = scores.searchsorted(trace - 1e-9)
    np.testing.assert_allclose(scores[visited], trace)
    expected = np.bincount(
        scores.searchsorted(scores - 1e-9), np.exp(scores - logsumexp(scores)), len(scores)
    )
    actual = np.bincount(visited, minlength=len(scores)) / len(trace)
    total_variation_distance = np.abs(actual - expected).sum() / 2
    assert total_variation_distance < 0.02


@pytest.mark.parametrize("partition_sizes", [[700], [1, 63, 0, 130, 506]])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_speculative_chains_equal_local_chains(recorded_chains, monkeypatch, partition_sizes, is_weighted):
    X, y = make_mixed_dataset(0, 700)
    frame = X.assign(y=y, weight=np.random.default_rng(0).uniform(0.1, 3, 700) if is_weighted else 1.0)
    model = dt.BayesianRuleListClassifier(max_iter=1500)
    model.fit(frame, "y", sample_weight="weight")
    monkeypatch.setattr(mcmc, "_MAX_GATHERED_ROWS", 0)
    monkeypatch.setattr(mcmc, "_MAX_CACHED_COUNTS", 50_000)
    model.fit(to_dask_frame(frame, partition_sizes), "y", sample_weight="weight")
    for local, speculative in zip(*recorded_chains, strict=True):
        np.testing.assert_array_equal(local.trace, speculative.trace)
        np.testing.assert_array_equal(local.best_list, speculative.best_list)


def test_small_weights_keep_their_precision_beside_large_weights():
    X, y = pd.DataFrame({"x": list("ab") * 20}), np.arange(40) % 2
    weights = np.append([1e7, 1e7], np.ones(38))
    model = dt.BayesianRuleListClassifier(max_iter=200, frequency_weights=True)
    model.fit(X, y, sample_weight=weights)
    mined_rules = mine_rules(X, 1)
    expected = compute_log_prior(list(mined_rules), mined_rules) - 2 * math.log(1e7 + 20)
    assert model.model_.fit_metadata.log_posterior == pytest.approx(expected, abs=3e-7, rel=0)


def test_all_frequent_rules_of_three_conditions_are_mined():
    X = pd.DataFrame(np.random.default_rng(0).choice(["a", "b"], (200, 5), p=[0.6, 0.4])).add_prefix("x")
    model = dt.BayesianRuleListClassifier(max_conditions=3, max_iter=1).fit(X, X.x0 == "a")
    assert model.model_.fit_metadata.rules_by_size == count_by_size(mine_rules(X, 3))


def test_too_many_candidate_rules_raise(monkeypatch):
    monkeypatch.setattr(bayesian, "_MAX_CANDIDATES", 10)
    with pytest.raises(ValueError, match="Increase min_support"):
        dt.BayesianRuleListClassifier().fit(*make_mixed_dataset(0))
