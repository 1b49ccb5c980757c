"""Tests of `plot` and `export_graphviz`, which inspect what Matplotlib and Graphviz actually render."""

import json
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.model.sort_keys import MAX_KEY, floats_to_keys
from dasktree.model.tree import Tree
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.estimator_cases import CASES, get_target_name
from tests.helpers.paths import SAVED_MODELS_DIRECTORY

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(limit|truncated):UserWarning"),
    pytest.mark.usefixtures("close_figures"),
]
SAVED_MODEL_PATHS = sorted(SAVED_MODELS_DIRECTORY.glob("version-*.json"))
SPECIAL_CATEGORIES = ['say "a"', "back\\N\\", "$x^$", "_low", "&amp; <b>", "=é{|}", "two\nlines\0"]
DISPLAYED_CATEGORIES = [*SPECIAL_CATEGORIES[:-1], "two\\nlines\\x00"]


@pytest.fixture(scope="module")
def loans():
    return make_loans(1500)


@pytest.fixture(scope="module")
def deep_tree(loans):
    return dt.DecisionTreeClassifier(max_depth=7).fit(loans[FEATURES], loans["grade"])


@pytest.fixture(scope="module")
def small_tree(loans):
    return dt.DecisionTreeClassifier(max_depth=3).fit(loans[["age", "owner", "opened"]], loans["grade"])


@pytest.fixture(scope="module")
def special_character_tree():
    values = pd.Series(SPECIAL_CATEGORIES * 20)
    return dt.ID3Classifier().fit(pd.DataFrame({"$a_$": values}), values)


def get_box_texts(ax):
    """Return the text in each box, after asserting that nothing overlaps or is clipped."""
    ax.figure.draw_without_rendering()
    boxes = [patch.get_window_extent() for patch in ax.patches]
    text_extents = [text.get_window_extent() for text in ax.texts]

    def contains_extent(outer, inner):
        return (outer.min <= inner.min).all() and (inner.max <= outer.max).all()

    for extent in boxes + text_extents:
        assert contains_extent(ax.bbox, extent)
        assert contains_extent(ax.figure.bbox, extent)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    lines_by_box = [[] for _ in boxes]
    for text, extent in zip(ax.texts, text_extents, strict=True):
        for box, lines in zip(boxes, lines_by_box, strict=True):
            if box.overlaps(extent):
                assert contains_extent(box, extent), text
                lines.append(text.get_text())
    assert all(lines_by_box)
    return [" ".join(lines) for lines in lines_by_box]


def get_edges(ax):
    """Return, for each line, the indices of the boxes at its start and its end."""
    boxes = [patch.get_bbox().padded(0.01) for patch in ax.patches]

    def find_box(point):
        return next(index for index, box in enumerate(boxes) if box.contains(*point))

    return [(find_box(line[0]), find_box(line[-1])) for line in ax.collections[0].get_segments()]


def get_truncated_box_texts(ax):
    boxes = zip(get_box_texts(ax), ax.patches, strict=True)
    return [text for text, patch in boxes if patch.get_linestyle() == "--"]


def run_graphviz(dot_source, output_format):
    command = ["dot", f"-T{output_format}"]
    process = subprocess.run(command, input=dot_source.encode(), capture_output=True, check=True)
    assert not process.stderr
    return process.stdout


def get_graphviz_texts_and_edges(dot_source):
    """Lay out a graph with Graphviz, and return the equivalents of `get_box_texts` and `get_edges`."""
    graph = json.loads(run_graphviz(dot_source, "json"))
    nodes = [item for item in graph["objects"] if "_ldraw_" in item and "pos" in item]
    box_indices = {node["_gvid"]: int(node["name"]) for node in nodes}
    texts = {
        int(node["name"]): " ".join(command["text"] for command in node["_ldraw_"] if "text" in command)
        for node in nodes
    }
    edges = [(box_indices[edge["tail"]], box_indices[edge["head"]]) for edge in graph.get("edges", [])]
    return [texts[index] for index in range(len(texts))], edges


def make_regressor_with_shape(n_children):
    """Return a regressor whose nodes, in breadth-first order, have these numbers of children."""
    model = dt.DecisionTreeRegressor().fit(np.arange(4.0)[:, None], np.arange(4.0))
    n_children, nodes = np.array(n_children), np.arange(len(n_children))
    zeros = np.zeros_like(nodes)
    tree = Tree(
        n_children=n_children,
        feature=np.where(n_children, 0, -1),
        missing_branch=zeros,
        upper_bound=np.where(nodes % 2, floats_to_keys(nodes.astype(float)), MAX_KEY),
        n_categories=zeros,
        categories=zeros[:0],
        value=nodes[:, None] / 2,
        n_samples=zeros + 1,
        weight=zeros + 1.0,
        gain=zeros + 1.0,
    )
    model.model_ = replace(model.model_, trees=(tree,))
    return model


def assert_diagram_matches_tree(model, texts, edges):
    """Assert that the diagram has the same paths of labels from the root as the classifier's `to_frame`."""
    nodes = model.to_frame()

    def get_expected_path(node_index):
        node = nodes.loc[node_index]
        prediction = f"{node.prediction} {node[f'probability_{node.prediction}']:.1%}"
        row_count = "1 row" if node.n_samples == 1 else f"{node.n_samples:,} rows"
        label = f"{node.condition or 'all rows'} {prediction} {row_count}"
        return (*get_expected_path(node.parent), label) if node_index else (label,)

    actual_paths = {0: (texts[0],)}
    for parent, child in sorted(edges, key=lambda edge: edge[1]):
        actual_paths[child] = (*actual_paths[parent], texts[child])
    assert sorted(actual_paths.values()) == sorted(map(get_expected_path, nodes.index))


def test_boxes_and_edges_match_tree(small_tree):
    ax = small_tree.plot()
    assert_diagram_matches_tree(small_tree, get_box_texts(ax), get_edges(ax))
    assert not get_truncated_box_texts(ax)


@pytest.mark.slow
@pytest.mark.parametrize("path", SAVED_MODEL_PATHS, ids=lambda path: path.stem)
def test_saved_models_are_drawn_at_full_font_size(path):
    ax = dt.load(path).plot()
    assert len(get_box_texts(ax)) == len(get_edges(ax)) + 1
    assert ax.texts[0].get_fontsize() == pytest.approx(9)


@pytest.mark.long
@pytest.mark.parametrize("name", [*CASES, "isolation"])
def test_matplotlib_and_graphviz_draw_every_estimator(name, loans):
    model = clone(CASES.get(name, dt.IsolationForest(n_estimators=3)))
    model.fit(loans[FEATURES], loans[get_target_name(model)])
    ax = model.plot(tree=-1)
    assert len(get_box_texts(ax)) == len(get_edges(ax)) + 1
    assert max(ax.figure.get_size_inches()) < 30
    _, graphviz_edges = get_graphviz_texts_and_edges(model.export_graphviz(max_depth=2))
    assert sorted(graphviz_edges) == sorted(get_edges(model.plot(0, 2)))


def test_truncated_boxes_count_every_hidden_leaf(deep_tree):
    for max_depth in ("auto", 0, 2):
        ax = deep_tree.plot(max_depth=max_depth)
        hidden_counts = [int(text.split("… ")[-1].split()[0]) for text in get_truncated_box_texts(ax)]
        n_childless_boxes = len(ax.patches) - len({parent for parent, _ in get_edges(ax)})
        assert hidden_counts
        assert n_childless_boxes - len(hidden_counts) + sum(hidden_counts) == deep_tree.get_n_leaves()
    assert len(ax.patches) == 7


def test_smallest_branches_of_wide_split_are_merged_into_one_box():
    values = np.repeat([f"value {index:02}" for index in range(100)], np.arange(100) + 2)
    ax = dt.ID3Classifier().fit(pd.DataFrame({"x": values}), values).plot()
    assert get_truncated_box_texts(ax) == [f"… 91 more branches {sum(range(2, 93)):,} rows"]
    assert [text[6:14] for text in get_box_texts(ax)[1:-1]] == [f"value {index}" for index in range(91, 100)]


@pytest.mark.parametrize("figure_size", [(5, 4), (20, 3)])
def test_diagram_fits_existing_axes_after_resize(small_tree, figure_size):
    figure, (ax, other_ax) = plt.subplots(1, 2, dpi=200)
    assert small_tree.plot(ax=ax) is ax
    figure.set_size_inches(figure_size)
    assert len(get_box_texts(ax)) == len(small_tree.to_frame())
    assert not other_ax.patches
    assert plt.get_fignums() == [figure.number]


def test_rules_are_drawn_in_order_beside_their_predictions():
    model = dt.load(SAVED_MODELS_DIRECTORY / "version-2-ripper.json")
    rules, texts = model.rules().to_frame(), get_box_texts(model.plot())
    for rule, premise, prediction in zip(rules.itertuples(), texts[::2], texts[1::2], strict=True):
        if rule.condition == "otherwise":
            assert premise == "ELSE"
        else:
            assert premise.endswith(f"IF {rule.condition}")
        assert prediction == f"{rule.prediction} {rule.probability:.1%} {rule.n_samples:,} rows"
    assert get_truncated_box_texts(model.plot(max_depth=1))[1] == f"{rules.n_samples[1:-1].sum():,} rows"


def test_mars_diagram_shows_every_term():
    model = dt.load(SAVED_MODELS_DIRECTORY / "version-2-mars.json")
    text = "".join(get_box_texts(model.plot())).replace(" ", "")
    for term in model.terms()[1:].itertuples():
        assert f"{term.coefficient:+.6g}*{term.term}".replace(" ", "") in text


@pytest.mark.long
def test_single_leaf_wide_tree_and_deep_tree_are_drawn():
    assert get_box_texts(make_regressor_with_shape([0]).plot()) == ["all rows 0 1 row"]
    for n_children in ([2] * 5000 + [0] * 5001, [2, 0] * 500 + [0]):
        model = make_regressor_with_shape(n_children)
        assert get_truncated_box_texts(model.plot())
        assert model.export_graphviz().count("->") == len(n_children) - 1


@pytest.mark.long
def test_figure_size_is_bounded_without_depth_limit(tmp_path):
    ax = make_regressor_with_shape([2, 0] * 500 + [0]).plot(max_depth=None)
    ax.figure.savefig(tmp_path / "deep.png", dpi=50)
    assert len(ax.patches) == 511
    assert max(ax.figure.get_size_inches()) <= 200


def test_matplotlib_draws_special_characters_literally(special_character_tree):
    text = " ".join(get_box_texts(special_character_tree.plot()))
    assert all(f"$a_$ in {{{category}}}" in text for category in DISPLAYED_CATEGORIES)


def test_comparison_remains_visible_after_very_long_name():
    model = dt.DecisionTreeRegressor().fit(pd.DataFrame({"W" * 20_000: [0, 1]}), [0, 1])
    _, left, right = get_box_texts(model.plot())
    assert "<= 0.5" in left
    assert "> 0.5" in right


@pytest.mark.long
def test_graphviz_boxes_and_edges_match_tree(small_tree):
    assert_diagram_matches_tree(small_tree, *get_graphviz_texts_and_edges(small_tree.export_graphviz()))


@pytest.mark.long
def test_graphviz_draws_special_characters_literally(special_character_tree):
    svg = ElementTree.fromstring(run_graphviz(special_character_tree.export_graphviz(), "svg"))
    assert {f"$a_$ in {{{category}}}" for category in DISPLAYED_CATEGORIES} <= set(svg.itertext())


@pytest.mark.parametrize("method", ["plot", "export_graphviz"])
def test_invalid_arguments_raise_before_figure_is_created(deep_tree, method):
    for name, value in [("tree", 1), ("tree", "a"), ("max_depth", -1), ("max_depth", 1.5)]:
        with pytest.raises(ValueError, match=f"{name} must be an integer"):
            getattr(deep_tree, method)(**{name: value})
    with pytest.raises(ValueError, match="not fitted"):
        getattr(clone(deep_tree), method)()
    assert not plt.get_fignums()
