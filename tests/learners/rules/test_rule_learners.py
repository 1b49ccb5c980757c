"""OneR, sequential covering and RIPPER, compared with Weka's results and with a reference implementation."""

import math
from itertools import count

import numpy as np
import pandas as pd
import pytest

import dasktree as dt
from dasktree.learners.parameters import derive_seeds
from dasktree.learners.rules import ripper
from dasktree.utils.random import random_uniform_array
from tests.helpers.reference_results import (
    REFERENCE_DIRECTORY,
    compute_node_row_masks,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ESTIMATOR_FACTORIES = {
    "oner": dt.OneRClassifier,
    "covering": dt.SequentialCoveringClassifier,
    "ripper": dt.RipperClassifier,
    "bayesian": lambda: dt.BayesianRuleListClassifier(max_iter=300),
}


def list_reference_datasets(algorithm):
    paths = (REFERENCE_DIRECTORY / "expected").glob(f"{algorithm}__*")
    return sorted(path.stem.split("__")[1] for path in paths)


def get_rules(model):
    return [info.primary_test.conditions for info in model.model_.trees[0].split_info if info]


def describe_rules(model):
    """Return each rule as a tuple of (column, category) pairs."""

    def describe_condition(condition):
        column = model.model_.columns[condition.feature]
        return column.name, column.categories[condition.categories[0]]

    return [tuple(map(describe_condition, rule)) for rule in get_rules(model)]


def make_nominal_dataset(seed, n_rows, n_columns=6, noise=0.1):
    """Return data whose target is the union of two rules, with the fraction `noise` of the labels flipped."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.choice(list("abc"), (n_rows, n_columns))).add_prefix("x")
    y = ((X.x0 == "a") & (X.x1 == "b")) | ((X.x2 == "c") & (X.x3 == "a") & (X.x4 == "b"))
    return X, (y ^ (rng.random(n_rows) < noise)).to_numpy()


def test_one_r_matches_weka(shared):
    for name in list_reference_datasets("oner"):
        X, y = load_reference_dataset(name)
        reference = load_reference_result("oner", name)
        model = dt.OneRClassifier().fit(X, y)
        assert X.columns[model.model_.trees[0].feature[0]] == reference["attribute"], name
        assert model.predict(X).tolist() == reference["predictions"], name
        assert model.get_n_leaves() == reference["n_rules"], name


def test_one_r_discretizes_at_quantiles():
    x = np.arange(100.0)
    model = dt.OneRClassifier(n_intervals=4).fit(x[:, None], x > 60)
    assert model.model_.trees[0].n_samples.tolist() == [100, 25, 25, 25, 25]
    np.testing.assert_array_equal(model.predict(x[:, None]), x >= 50)


@pytest.mark.parametrize("name", ["contact_lenses", "restaurant", "weather_nominal"])
def test_covering_matches_prism(shared, name):
    X, y = load_reference_dataset(name, keep_ordinal=False)
    reference = load_reference_result("prism", name)
    model = dt.SequentialCoveringClassifier().fit(X, y)
    uncovered_by_class = {label: np.ones(len(y), bool) for label in set(y)}
    for rule, reference_rule in zip(describe_rules(model), reference["rules"], strict=True):
        expected = {(condition["var"], *condition["value"]) for condition in reference_rule["conditions"]}
        uncovered = uncovered_by_class[reference_rule["prediction"]]
        covered = uncovered & np.all([X[column] == category for column, category in rule], axis=0)
        # Weka also adds conditions that exclude no row.
        assert set(rule) <= expected
        assert all((X[column][covered] == category).all() for column, category in expected)
        uncovered &= ~covered
    assert model.predict(X).tolist() == reference["predictions"]


def test_covering_predicts_the_majority_class_of_identical_rows():
    X, y = make_nominal_dataset(0, 400, n_columns=5, noise=0.3)
    X = X.iloc[:, :3]
    max_correct = pd.crosstab([X[name] for name in X], y).max(axis=1).sum()
    assert (dt.SequentialCoveringClassifier().fit(X, y).predict(X) == y).sum() == max_correct


def test_default_rule_predicts_the_majority_class_if_all_rows_are_covered():
    model = dt.SequentialCoveringClassifier().fit(pd.DataFrame({"x": list("aaabc")}), list("pppqr"))
    assert model.predict(pd.DataFrame({"x": ["d"]})).tolist() == ["p"]


@pytest.mark.parametrize("estimator_type", [dt.SequentialCoveringClassifier, dt.RipperClassifier])
def test_size_limits_are_enforced_and_max_rules_warns(estimator_type):
    X, y = make_nominal_dataset(0, 600, noise=0)
    assert max(map(len, get_rules(estimator_type(max_conditions=2).fit(X, y)))) == 2
    with pytest.warns(UserWarning, match="max_rules=1"):
        assert len(get_rules(estimator_type(max_rules=1).fit(X, y))) == 1


def compute_smoothed_precision(positives, total):
    return (positives + 1) / (total + 2)


def compute_net_positives(positives, total):
    """Return the number of positive rows minus the number of negative rows."""
    return positives - (total - positives)


class ReferenceRipper:
    """RIPPER on row masks, for categorical features and a boolean target whose rarer class is True.

    It draws the same growing sets as the library.
    """

    def __init__(self, X, y, seed):
        self.y, self.rules = y, []
        self.condition_masks = {
            (name, category): (X[name] == category).to_numpy()
            for name in X
            for category in sorted(set(X[name]))
        }
        self.growing_masks = (
            random_uniform_array(derive_seeds(seed, index, 1, "rules")[0], np.arange(len(y))) < 1 - 1 / 3
            for index in count()
        )

    def match_rule(self, rule):
        return np.all([np.ones_like(self.y), *(self.condition_masks[item] for item in rule)], axis=0)

    def match_any(self, rules):
        return np.any([np.zeros_like(self.y), *map(self.match_rule, rules)], axis=0)

    def count_matches(self, rule, rows):
        """Return the numbers of positive rows and of all rows among `rows` that satisfy `rule`."""
        matches = self.match_rule(rule) & rows
        return (matches & self.y).sum(), matches.sum()

    def compute_bits(self, rules):
        covered = self.match_any(rules)
        false_positives, false_negatives = (covered & ~self.y).sum(), (~covered & self.y).sum()
        exception_bits = ripper.compute_exception_bits(
            self.y.mean(), covered.sum(), (~covered).sum(), false_positives, false_negatives
        )
        n_conditions = len(self.condition_masks)
        return exception_bits + sum(ripper.compute_rule_bits(len(rule), n_conditions) for rule in rules)

    def learn_rule(self, rule, uncovered, is_growing, score_prefix):
        """Extend `rule` on the growing rows, and return its best prefix on the pruning rows."""
        growing_rows, pruning_rows = uncovered & is_growing, uncovered & ~is_growing
        while True:
            node_positives, node_total = self.count_matches(rule, growing_rows)
            counts = {item: self.count_matches((*rule, item), growing_rows) for item in self.condition_masks}
            gains = {}  # FOIL's information gain, rounded so that equal gains tie.
            for item, (positives, total) in counts.items():
                precision_ratio = (positives + 1) / (total + 1) * (node_total + 1) / (node_positives + 1)
                gains[item] = round(positives * math.log2(precision_ratio), 9)
            best_item = max(gains, key=gains.get)
            if gains[best_item] <= 0 or counts[best_item][0] < 2:
                break
            rule += (best_item,)
        prefixes = [rule[: size + 1] for size in range(len(rule))]
        return max(
            prefixes, key=lambda rule: score_prefix(*self.count_matches(rule, pruning_rows)), default=()
        )

    def is_inaccurate(self, rule, other_rules):
        positives, total = self.count_matches(rule, ~self.match_any(other_rules))
        return 2 * positives <= total

    def add_rules(self):
        min_bits = self.compute_bits(self.rules)
        while (self.y & ~self.match_any(self.rules)).any():
            uncovered = ~self.match_any(self.rules)
            rule = self.learn_rule((), uncovered, next(self.growing_masks), compute_smoothed_precision)
            if not rule or self.is_inaccurate(rule, self.rules):
                return
            if self.compute_bits([*self.rules, rule]) > min_bits + 64:  # RIPPER's stopping margin.
                return
            self.rules.append(rule)
            min_bits = min(min_bits, self.compute_bits(self.rules))

    def revise_rules(self):
        for index, rule in enumerate(self.rules):
            other_rules, is_growing = self.rules[:index] + self.rules[index + 1 :], next(self.growing_masks)
            uncovered = ~self.match_any(other_rules)
            variants = [
                self.learn_rule(initial, uncovered, is_growing, compute_net_positives)
                for initial in (rule, ())
            ]
            bits = {
                variant: round(self.compute_bits([*other_rules, variant]), 9)
                for variant in (rule, *variants)
                if variant
            }
            self.rules[index] = min(bits, key=bits.get)

    def delete_rules(self):
        for index in reversed(range(len(self.rules))):
            other_rules = self.rules[:index] + self.rules[index + 1 :]
            is_redundant = self.compute_bits(other_rules) <= self.compute_bits(self.rules)
            if is_redundant or self.is_inaccurate(self.rules[index], other_rules):
                self.rules = other_rules

    def fit(self, n_optimizations):
        for _ in range(n_optimizations + 1):
            self.revise_rules()
            self.add_rules()
            self.delete_rules()
        return self.rules


@pytest.mark.parametrize("n_optimizations", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_ripper_matches_the_reference_implementation(monkeypatch, seed, n_optimizations):
    monkeypatch.setattr(ripper, "derive_seeds", lambda _, *arguments: derive_seeds(seed, *arguments))
    X, y = make_nominal_dataset(seed, 500, noise=0.15)
    model = dt.RipperClassifier(n_optimizations=n_optimizations).fit(X, y)
    expected = ReferenceRipper(X, y, seed).fit(n_optimizations)
    assert expected
    assert describe_rules(model) == expected


def test_description_lengths_match_jrip():
    assert ripper.compute_exception_bits(0.3, 40, 160, 5, 25) == pytest.approx(130.03714421399826)
    assert ripper.compute_exception_bits(0.4, 120, 80, 30, 2) == pytest.approx(132.65414192921875)
    assert ripper.compute_rule_bits(4, 16) == pytest.approx((2 + 2 + 4 * 2 + 12 * math.log2(4 / 3)) / 2)


def test_ripper_recovers_rules_from_noisy_labels():
    model = dt.RipperClassifier().fit(*make_nominal_dataset(0, 5000))
    assert sorted(map(sorted, describe_rules(model))) == [
        [("x0", "a"), ("x1", "b")],
        [("x2", "c"), ("x3", "a"), ("x4", "b")],
    ]


def test_ripper_has_the_mean_accuracy_and_size_of_jrip(shared):
    results, reference_results = [], []
    for name in list_reference_datasets("ripper"):
        X, y = load_reference_dataset(name, keep_ordinal=False)
        reference = load_reference_result("ripper", name)
        models = [dt.RipperClassifier(random_state=seed).fit(X, y) for seed in range(3)]
        results += [(model.score(X, y), model.get_n_leaves()) for model in models]
        reference_results.append((reference["train_accuracy"], reference["n_rules"]))
    accuracy, size = np.mean(results, axis=0)
    expected_accuracy, expected_size = np.mean(reference_results, axis=0)
    assert accuracy == pytest.approx(expected_accuracy, abs=0.02)
    assert size == pytest.approx(expected_size, rel=0.15)


@pytest.mark.parametrize("name", ["oner", "covering", "bayesian"])
def test_frequency_weights_equal_repeated_rows(name):
    X, y = make_mixed_dataset(1, 150)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    rows = np.arange(len(y)).repeat(weights)
    weighted = ESTIMATOR_FACTORIES[name]().set_params(frequency_weights=True).fit(X, y, sample_weight=weights)
    repeated = ESTIMATOR_FACTORIES[name]().fit(X.iloc[rows], y.iloc[rows])
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def iterate_edge_case_datasets():
    rng = np.random.default_rng(0)
    X, y = make_mixed_dataset(2, 120)
    x = to_numeric_codes(X.smooth)
    yield from ((X[:n_rows], y[:n_rows]) for n_rows in (1, 2, 5))
    yield from ((X, y * 0), (X, rng.integers(0, 20, 120)), (X[["kind"]], y), (X[["grade"]], y))
    yield pd.DataFrame({"constant": 1.0, "missing": x * np.nan, "constant_string": "a"}), y
    yield pd.DataFrame({"extreme": np.select([x > 1, x < -1, x == 0], [np.inf, -np.inf, 1e15], x)}), y
    yield pd.DataFrame({"timestamp": pd.to_datetime(x * 1e6, unit="s"), "flag": x > 0}), y
    ids = rng.integers(0, 3000, 12_000)
    yield pd.DataFrame({"id": ids.astype(str), "odd": ids % 2}), ids % 2 + (ids % 7 == 0)
    continuous = rng.normal(size=(1500, 3))
    yield continuous, (continuous[:, 0] * continuous[:, 1] + 0.2 * rng.normal(size=1500)) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATOR_FACTORIES)
def test_prediction_reproduces_the_training_row_counts_on_edge_cases(name):
    for X, y in iterate_edge_case_datasets():
        model = ESTIMATOR_FACTORIES[name]().fit(X, y)
        row_counts = compute_node_row_masks(model, X).sum(axis=1)
        np.testing.assert_array_equal(row_counts, model.model_.trees[0].n_samples)
