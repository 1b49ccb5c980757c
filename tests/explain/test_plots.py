"""Tests of the charts of a fit and of an evaluation: the data that they plot, and their labels."""

import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from sklearn import calibration, metrics

import dasktree as dt
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame

pytestmark = pytest.mark.usefixtures("close_figures")


@pytest.fixture(scope="module")
def loans():
    return make_loans(1500)


@pytest.fixture(scope="module")
def booster(loans):
    """A binary classifier that stopped early."""
    model = dt.GradientBoostingClassifier(n_estimators=50, learning_rate=0.9, max_depth=4, n_iter_no_change=3)
    frame = loans[[*FEATURES, "late"]]
    return model.fit(frame[:1000], "late", eval_set=frame[1000:])


@pytest.fixture(scope="module")
def pruned_tree(loans):
    """A classifier of three classes, pruned by cross-validation."""
    model = dt.DecisionTreeClassifier(max_depth=5, pruning="cost_complexity", cv=3)
    return model.fit(loans[FEATURES], loans["grade"])


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_importances_are_plotted_as_sorted_bars(booster):
    importances = pd.Series(booster.feature_importances_, FEATURES).sort_values(ascending=False)
    ax = booster.plot_importances(3)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(importances.index[:3])
    assert [bar.get_width() for bar in ax.patches] == list(importances[:3])
    assert f"{importances[3:].sum():.1%}" in ax.get_xlabel()
    assert ax.yaxis_inverted()
    assert len(booster.plot_importances(None).patches) == np.count_nonzero(importances)


def test_learning_curve_plots_history(booster):
    ax, n_rounds = booster.plot_learning_curve(), booster.to_frame()["tree"].nunique()
    assert get_legend_labels(ax) == ["train", "validation", f"best round: {n_rounds}"]
    for line, name in zip(ax.lines, booster.history_, strict=False):
        np.testing.assert_array_equal(line.get_xydata(), booster.history_[name].reset_index())
    assert ax.lines[2].get_xdata()[0] == n_rounds


def test_pruning_path_plots_cp_table(pruned_tree):
    ax, cp_table = pruned_tree.plot_pruning_path(), pruned_tree.cp_table_
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), cp_table[["n_leaves", "error"]])
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), cp_table[["n_leaves", "cv_error"]])
    assert ax.lines[2].get_xdata()[0] == pruned_tree.get_n_leaves()


def test_pruning_path_with_data_plots_ccp_alphas(pruned_tree, loans):
    X, y = loans[FEATURES], loans["grade"]
    ax, path = pruned_tree.plot_pruning_path(X, y), pruned_tree.cost_complexity_pruning_path(X, y)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [path.ccp_alphas, path.impurities])


@pytest.mark.parametrize(("fixture_name", "target"), [("booster", "late"), ("pruned_tree", "grade")])
def test_roc_curves_match_scikit_learn(fixture_name, target, loans, request):
    model = request.getfixturevalue(fixture_name)
    evaluation = model.evaluate(to_dask_frame(loans, [400, 1100]), target, sample_weight="weight", by="owner")
    ax = evaluation.plot_roc()
    first_class = 1 if len(model.classes_) == 2 else 0
    labels, probabilities = model.classes_[first_class:], model.predict_proba(loans).T[first_class:]
    curves = ax.lines[1:]  # The first line is the diagonal.
    for label, scores, curve, text in zip(labels, probabilities, curves, get_legend_labels(ax), strict=True):
        arguments = {"y_true": loans[target] == label, "y_score": scores, "sample_weight": loans["weight"]}
        expected = metrics.roc_curve(**arguments, drop_intermediate=False)[:2]
        np.testing.assert_allclose(curve.get_data(), expected)
        assert text == f"{label} (AUC {metrics.roc_auc_score(**arguments):.3f})"


def test_calibration_curve_matches_scikit_learn(booster, pruned_tree, loans):
    is_correct = loans["grade"] == pruned_tree.predict(loans)
    for model, target, outcomes, probabilities in [
        (booster, "late", loans["late"], booster.predict_proba(loans)[:, 1]),
        (pruned_tree, "grade", is_correct, pruned_tree.predict_proba(loans).max(axis=1)),
    ]:
        # scikit-learn's bins include their upper edge and dasktree's their lower, hence the small shift.
        observed, predicted = calibration.calibration_curve(
            outcomes, np.minimum(probabilities + 1e-12, 1), n_bins=10, strategy="uniform"
        )
        curve = model.evaluate(loans, target).plot_calibration().lines[1]
        np.testing.assert_allclose(curve.get_data(), (predicted, observed))


def test_several_evaluations_can_be_plotted_on_same_axes(booster, loans):
    _, ax = plt.subplots()
    for name, rows in (("_old", loans[:1000]), ("new", loans[1000:])):
        assert booster.evaluate(rows).plot_roc(name=name, ax=ax) is ax
    assert [label.split(":")[0] for label in get_legend_labels(ax)] == ["_old", "new"]
    assert len({handle.get_color() for handle in ax.get_legend().legend_handles}) == 2


def test_at_most_ten_classes_are_plotted_by_default():
    def get_plotted_classes(ax):
        return [int(label.split()[0]) for label in get_legend_labels(ax)]

    y = np.repeat(np.arange(100), np.arange(100) + 1)
    X = pd.DataFrame({"x": y + np.random.default_rng(0).normal(size=len(y))})
    model = dt.DecisionTreeClassifier(max_depth=5).fit(X, y)
    evaluation = model.evaluate(X, y)
    assert get_plotted_classes(evaluation.plot_roc()) == list(range(90, 100))
    assert get_plotted_classes(evaluation.plot_roc(classes=[7, 3])) == [7, 3]
    legend = model.plot_partial_dependence(X, "x").get_legend()
    assert len(legend.get_texts()) == 10
    assert "10 of 100" in legend.get_title().get_text()


def test_names_are_not_parsed_as_mathtext():
    names = ["$\\no^$", "_low", "a\\$b"]
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"$x^$": rng.choice(names, 300), "$y_$": rng.normal(size=300)})
    y = np.where(X["$y_$"] > 1, names[0], X["$x^$"])
    model = dt.DecisionTreeClassifier().fit(X, y)
    for ax, expected in [
        (model.plot_importances(), list(X)),
        (model.evaluate(X, y).plot_roc(), [f"{name} (AUC 1.000)" for name in names]),
        (model.plot_partial_dependence(X, "$y_$"), ["$y_$", *names]),
        (model.plot_partial_dependence(X, "$x^$", classes=names[0]), ["$x^$", *names]),
        (model.plot_partial_dependence(X, list(X), classes=names[0]), [*X, *names]),
    ]:
        svg = io.BytesIO()
        with plt.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg, format="svg")
        assert set(expected) <= set(ElementTree.fromstring(svg.getvalue()).itertext())


def test_unavailable_plots_raise_before_figure_is_created(booster, loans):
    single_leaf = dt.DecisionTreeRegressor().fit(loans[FEATURES], np.ones(len(loans)))
    no_history = dt.GradientBoostingRegressor(n_estimators=1).fit(loans[FEATURES], loans["risk"])
    regression_evaluation = single_leaf.evaluate(loans, "risk")
    for draw, message in [
        (single_leaf.plot_importances, "uses no feature"),
        (lambda: booster.plot_importances(0), "max_features must be"),
        (no_history.plot_learning_curve, "no history_.*eval_set"),
        (single_leaf.plot_pruning_path, "no cp_table_.*cost_complexity"),
        (regression_evaluation.plot_roc, r"plot_roc\(\) requires a classifier"),
        (regression_evaluation.plot_calibration, r"plot_calibration\(\) requires a classifier"),
        (booster.evaluate(loans[loans["late"]]).plot_roc, "rows of that class and of another"),
        (lambda: single_leaf.plot_partial_dependence(loans, "age", classes=1), "no classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
    assert not plt.get_fignums()


def test_estimators_lack_plots_that_do_not_apply(booster, pruned_tree):
    assert not hasattr(pruned_tree, "plot_learning_curve")
    assert not hasattr(booster, "plot_pruning_path")


@pytest.mark.long
def test_only_figures_require_matplotlib():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import dasktree\n"
        "model, X = dasktree.DecisionTreeRegressor(), [[0], [1]]\n"
        "print(model.fit(X, [0, 1]).export_graphviz()[:7], len(model.partial_dependence(X, 0)))\n"
        "model.plot()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "digraph 2\n"
    assert "pip install '.[plot]'" in process.stderr


@pytest.mark.long
def test_notebook_displays_each_figure_once(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    cells = [
        "import dasktree\nX, y = [[0, 1], [1, 2], [2, 0]], [0, 1, 1]\n"
        "model = dasktree.DecisionTreeClassifier(verbose=False).fit(X, y)",
        "model.plot()",
        "model.plot_importances()",
        "model.plot_partial_dependence(X, (0, 1))",
        "model.evaluate(X, y).plot_roc()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook).execute()
    image_counts = [
        sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in notebook.cells
    ]
    assert image_counts == [0, 1, 1, 1, 1]
