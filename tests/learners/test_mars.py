"""MARS, compared with earth's results, known functions, and a brute-force search."""

import numpy as np
import pandas as pd
import pytest

from dasktree import MARSRegressor
from dasktree.learners.mars.forward_search import KnotSpacing
from dasktree.learners.mars.learner import MarsLearner
from dasktree.model.node_types import CATEGORY_INDICATOR, LEFT_HINGE, MISSING_INDICATOR, RIGHT_HINGE
from tests.helpers.reference_results import (
    is_nominal,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DATASETS = "cpu", "cpu_vendor", "mtcars", "ozone_la", "trees"


def get_spline(model):
    return model.model_.trees[0].leaf_models[0]


def evaluate_factor(x, kind, knot):
    return {
        RIGHT_HINGE: np.fmax(x - knot, 0),
        LEFT_HINGE: np.fmax(knot - x, 0),
        CATEGORY_INDICATOR: x == knot,
        MISSING_INDICATOR: np.isnan(x),
    }[kind]


def evaluate_terms(model, X):
    """Return the (n_rows, n_terms) values of the model's terms."""
    spline = get_spline(model)
    values = np.ones((len(X), len(spline.coefficients)))
    for factor in spline.factors:
        column, knot = X.iloc[:, factor["feature"]], factor["knot"]
        if factor["kind"] == CATEGORY_INDICATOR:
            category = model.model_.columns[factor["feature"]].categories[int(knot)]
            knot = column.cat.categories.get_loc(category)
        values[:, factor["term"]] *= evaluate_factor(to_numeric_codes(column), factor["kind"], knot)
    return values


def compute_rss(design, y):
    """Return the residual sum of squares of a least-squares fit."""
    return np.sum((y - design @ np.linalg.lstsq(design, y, rcond=1e-10)[0]) ** 2)


def iterate_candidate_factors(column, parent, is_interaction):
    """Yield the factors that one forward step can add, for min_span=1 and end_span=1."""
    x = to_numeric_codes(column)
    end_span = 3 if is_interaction else 1
    yield [np.isnan(x)]
    values = x[(parent != 0) & ~np.isnan(x)]
    for knot in np.unique(values):
        if is_nominal(column):
            yield [x == knot]
        elif (values <= knot).sum() > end_span <= (values > knot).sum() or knot == values.min():
            yield [evaluate_factor(x, RIGHT_HINGE, knot), evaluate_factor(x, LEFT_HINGE, knot)]


def run_brute_force_forward_phase(X, y, degree, n_steps):
    """Return the design matrix that results from refitting every candidate at each step."""

    def stack_values(terms):
        return np.column_stack([values for values, _ in terms])

    terms = [(np.ones(len(X)), set())]  # Each term's values, and the features that it uses.
    for _ in range(n_steps):
        candidates = [
            [(parent * factor, features | {name}) for factor in factors]
            for parent, features in terms
            for name in X
            if len(features) < degree and name not in features
            for factors in iterate_candidate_factors(X[name], parent, bool(features))
        ]
        errors = np.array([compute_rss(stack_values(terms + candidate), y) for candidate in candidates])
        for term in candidates[(errors <= errors.min() * (1 + 1e-9)).argmax()]:
            if np.linalg.matrix_rank(stack_values([*terms, term])) > len(terms):
                terms.append(term)
    return stack_values(terms)


def fit_forward_only(monkeypatch, X, y, **parameters):
    """Fit MARS with a backward phase that keeps every term."""
    with monkeypatch.context() as patch:
        patch.setattr(MarsLearner, "_run_backward_phase", lambda _, gram, weight: list(range(len(gram) - 1)))
        return MARSRegressor(**parameters).fit(X, y)


def make_hinge_dataset(n_rows, seed=0):
    X = np.random.default_rng(seed).uniform(-2, 2, (n_rows, 3))
    return X, 1 + 2 * np.fmax(X[:, 0] - 0.5, 0) - 3 * np.fmax(-1 - X[:, 1], 0)


@pytest.mark.parametrize(("seed", "degree"), [(0, 1), (1, 1), (2, 2), (3, 2), (4, 3)])
def test_forward_phase_matches_brute_force(monkeypatch, seed, degree):
    X, y = make_mixed_dataset(seed, 120, n_classes=0)
    y += 3 * X["smooth"].fillna(0) * (X["flag"] == "yes") * X["coarse"].fillna(1) ** (degree - 1)
    model = fit_forward_only(
        monkeypatch, X, y, max_degree=degree, max_terms=13, min_span=1, end_span=1, min_gain=0
    )
    design = run_brute_force_forward_phase(X, y, degree, 6)
    assert model.terms()["degree"].max() == degree
    assert len(model.terms()) == design.shape[1]
    expected = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-7)


def test_forward_phase_is_exact_with_many_values_per_bin(monkeypatch):
    X, y = make_hinge_dataset(3000)
    X, y = pd.DataFrame(X), y + np.sin(3 * X[:, 2])

    def fit_model(max_terms):
        return fit_forward_only(
            monkeypatch, X, y, max_terms=max_terms, min_gain=0, max_bins=16, min_span=1, end_span=1
        )

    full_model = fit_model(21)
    design = evaluate_terms(full_model, X)
    hinge_pairs = [
        [evaluate_factor(to_numeric_codes(X[feature]), kind, knot) for kind in (RIGHT_HINGE, LEFT_HINGE)]
        for feature, knot in np.unique(get_spline(full_model).factors[["feature", "knot"]])
    ]
    for max_terms in (3, 5, 7, 9):
        n_terms = len(fit_model(max_terms).terms())
        expected = min(compute_rss(np.column_stack([design[:, :n_terms], *pair]), y) for pair in hinge_pairs)
        assert np.sum((fit_model(max_terms + 2).predict(X) - y) ** 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("degree", "penalty", "effective_penalty"), [(1, None, 2), (2, None, 3), (2, 8.0, 8)]
)
def test_backward_phase_selects_the_lowest_gcv(monkeypatch, degree, penalty, effective_penalty):
    X, y = make_mixed_dataset(5, 150, n_classes=0)
    design = evaluate_terms(fit_forward_only(monkeypatch, X, y, max_degree=degree), X)
    path = []
    while design.shape[1]:
        n_terms = design.shape[1]
        n_parameters = n_terms + effective_penalty * (n_terms - 1) / 2
        path.append((compute_rss(design, y) / 150 / (1 - n_parameters / 150) ** 2, n_terms))
        reduced_designs = [np.delete(design, term, axis=1) for term in range(1, n_terms)]
        design = min(reduced_designs, key=lambda reduced: compute_rss(reduced, y), default=design[:, :0])
    model = MARSRegressor(max_degree=degree, penalty=penalty).fit(X, y)
    assert (model.gcv_, len(model.terms())) == pytest.approx(min(path))
    assert len(model.terms()) < len(path)


def test_importance_is_the_rss_increase_without_the_feature():
    X, y = make_mixed_dataset(6, n_classes=0)
    model = MARSRegressor(max_degree=2).fit(X, y)
    design, factors = evaluate_terms(model, X), get_spline(model).factors
    reduced_designs = [
        np.delete(design, factors["term"][factors["feature"] == feature], axis=1) for feature in range(5)
    ]
    increases = np.array([compute_rss(reduced, y) for reduced in reduced_designs]) - compute_rss(design, y)
    np.testing.assert_allclose(model.feature_importances_, increases / increases.sum(), atol=1e-9)


def test_knots_respect_min_span_and_end_span():
    spacing = KnotSpacing(n_variables=5, total_weight=100.0, min_span=7, end_span=10)
    right_hinges, left_hinges = spacing.mark_knots(np.ones(100), is_interaction=False)
    assert np.flatnonzero(left_hinges).tolist() == list(range(11, 89, 7))
    assert np.flatnonzero(right_hinges & ~left_hinges).tolist() == [0]


@pytest.mark.parametrize("degree", [1, 2])
def test_error_and_size_are_close_to_earth(shared, degree):
    ratios = []
    for name in DATASETS:
        model = MARSRegressor(max_degree=degree).fit(*load_reference_dataset(name))
        reference = load_reference_result(f"mars_degree{degree}", name)
        ratios.append([np.sqrt(model.gcv_ / reference["gcv"]), len(model.terms()) / reference["n_terms"]])
    error_ratio, size_ratio = np.exp(np.log(ratios).mean(axis=0))
    assert error_ratio == pytest.approx(1, abs=0.1)
    assert size_ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("name", DATASETS)
def test_first_steps_match_earth_or_fit_better(shared, monkeypatch, name):
    """Unlike dasktree, earth skips a hinge that the earlier terms nearly explain."""
    X, y = load_reference_dataset(name)
    model = fit_forward_only(monkeypatch, X, y, max_terms=5, min_span=1, end_span=1)
    kinds = {"x-knot": RIGHT_HINGE, "knot-x": LEFT_HINGE}
    hinges = [term[0] for term in load_reference_result("mars_plain", name)["forward_terms"][1:5]]
    reference_terms = [
        evaluate_factor(to_numeric_codes(X[hinge["var"]]), kinds[hinge["kind"]], hinge["knot"])
        for hinge in hinges
    ]
    reference_rss = compute_rss(np.column_stack([np.ones(len(X)), *reference_terms]), y)
    ratio = np.sum((model.predict(X) - y) ** 2) / reference_rss
    if name == "ozone_la":
        assert ratio < 1
    else:
        assert ratio == pytest.approx(1)


def test_recovers_a_product_of_hinges_exactly():
    grid = np.stack(np.meshgrid(np.arange(15.0), np.arange(15.0), [0, 1]), axis=-1).reshape(-1, 3)

    def compute_target(X):
        return 3 + np.fmax(X[:, 0] - 7, 0) * (20 + np.fmax(X[:, 1] - 5, 0))

    model = MARSRegressor(max_degree=2, min_span=1, min_gain=0).fit(grid, compute_target(grid))
    assert len(model.terms()) == 3
    np.testing.assert_allclose(model.predict(grid + 0.3), compute_target(grid + 0.3))


@pytest.mark.parametrize("n_rows", [600, 20_000])
@pytest.mark.parametrize("outliers", [[], [np.inf, -np.inf], [1e15], [-1e15]])
def test_recovers_hinges_despite_outliers(n_rows, outliers):
    (X, y), (X_test, y_test) = make_hinge_dataset(n_rows), make_hinge_dataset(500, seed=1)
    X[: len(outliers), 0] = outliers
    model = MARSRegressor(min_gain=1e-4).fit(X, y)
    assert np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)) < 0.03
    assert model.feature_importances_[2] < 1e-3


@pytest.mark.parametrize("cubic", [False, True])
def test_derivative_is_continuous_only_with_cubic(cubic):
    x = np.random.default_rng(0).uniform(-3, 3, (400, 1))
    model = MARSRegressor(cubic=cubic).fit(x, np.sin(x[:, 0]))
    grid = np.linspace(-2.9, 2.9, 58_001)
    predictions = model.predict(grid[:, None])
    assert np.abs(predictions - np.sin(grid)).max() < 0.15
    grid_step = 1e-4
    max_slope_change = np.abs(np.diff(predictions, 2)).max() / grid_step
    assert (max_slope_change < 0.01) == cubic


def test_infinities_count_as_missing_and_an_empty_column_is_ignored():
    X, y = make_hinge_dataset(500)
    X[:2, 0] = np.inf, -np.inf
    X[:, 2] = np.nan
    X_missing = np.where(np.isinf(X), np.nan, X)
    actual, expected = (MARSRegressor(cubic=True).fit(data, y).predict(data) for data in (X, X_missing))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_frequency_weights_equal_repeated_rows():
    X, y = make_mixed_dataset(7, n_classes=0)
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    rows = np.arange(len(X)).repeat(weights)
    weighted = MARSRegressor(max_degree=2, frequency_weights=True).fit(X, y, sample_weight=weights)
    repeated = MARSRegressor(max_degree=2).fit(X.iloc[rows], y.iloc[rows])
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-8)


@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_too_few_rows_for_a_term_predict_the_mean(n_rows):
    X, y = make_mixed_dataset(0, n_rows, n_classes=0)
    np.testing.assert_allclose(MARSRegressor(cubic=True).fit(X, y).predict(X), y.mean())
