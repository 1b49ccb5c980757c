"""Splits of every type as flat arrays, and the helpers that route a row through them inside kernels.

A branch is the index of a child among its siblings. If no test decides a row and the split's `missing_branch`
is ALL_BRANCHES, the row is divided among the children, as in C4.5. It then reaches several leaves, each with
a fraction of its weight.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from dasktree.model.node_types import ALL_BRANCHES, has_extra_tests
from dasktree.model.predictors.compiled_tests import (
    CompiledTests,
    RowKeys,
    SplitTest,
    apply_test_chain,
    compile_test_arrays,
    expand_test,
)
from dasktree.utils.jit import inlined, unsigned
from dasktree.utils.typing import Array

NO_NODE = -(2**62)
"""A link in `ChildLinks` that discards the rows which follow it."""
_MAX_SIMPLE_CHILDREN = 4  # With more children, a binary search is faster than one test per child.


class SplitArrays(Protocol):
    """A list of splits as parallel arrays, which have the same meaning as those of `Tree`.

    `feature`, `missing_branch`, `n_children` and `split_info` have one entry per split. `upper_bound` and
    `n_categories` have one per child, and `categories` concatenates the children's category indices.
    """

    @property
    def feature(self) -> Array: ...
    @property
    def missing_branch(self) -> Array: ...
    @property
    def n_children(self) -> Array: ...
    @property
    def split_info(self) -> Array | None: ...
    @property
    def upper_bound(self) -> Array: ...
    @property
    def n_categories(self) -> Array: ...
    @property
    def categories(self) -> Array: ...


def are_simple_splits(splits: SplitArrays) -> bool:
    """Return whether a row can be routed correctly and quickly by testing each child in order."""
    last_children = (splits.n_children.cumsum() - 1)[splits.n_children > 0]
    return bool(
        splits.n_children.max(initial=0) <= _MAX_SIMPLE_CHILDREN
        and splits.missing_branch.min(initial=0) != ALL_BRANCHES
        and not splits.n_categories[last_children].any()
        and not has_extra_tests(splits.split_info)
    )


class CompiledSplits(NamedTuple):
    """A list of splits, each with a chain of tests."""

    tests: CompiledTests
    """Test i is the axis-aligned test of split i. Primary tests and surrogates follow those."""
    first_test: Array
    """The start of each split's chain."""
    missing_branch: Array
    """Each split's branch for rows that no test decides."""
    first_child: Array
    """Shape (n_splits + 1,). The index of each split's first child, followed by the number of children."""


class ChildLinks(NamedTuple):
    """The connections between splits. A link is a split index, ~index of a leaf, or NO_NODE."""

    next_node: Array
    """The link of each child."""
    branch_fractions: Array
    """For each child, the fraction that it receives of a row that is sent to ALL_BRANCHES."""
    undecided_leaf: Array
    """For each split, a link to an extra leaf that also receives each row that is sent to ALL_BRANCHES."""


def compile_splits(splits: SplitArrays, is_categorical: Array) -> CompiledSplits:
    """Compile `splits`. `is_categorical` has one flag per feature."""
    n_splits, n_children = len(splits.feature), splits.n_children
    first_child = np.concatenate([[0], n_children.cumsum()])
    # These three have one entry per child.
    parent = np.arange(n_splits).repeat(n_children)
    branch = np.arange(len(parent)) - first_child[parent]
    has_categorical_parent = is_categorical[splits.feature][parent]

    # A child contributes its upper bound or its categories to the keys of its parent's test.
    keys = np.concatenate([splits.upper_bound[~has_categorical_parent], splits.categories])
    key_child = np.concatenate(
        [np.flatnonzero(~has_categorical_parent), np.arange(len(parent)).repeat(splits.n_categories)]
    )
    key_order = np.lexsort((keys, parent[key_child]))
    key_counts = np.bincount(parent[key_child], minlength=n_splits)

    first_test, extra_tests, chain_links = _chain_extra_tests(splits)
    tests = compile_test_arrays(
        splits.feature, key_counts, keys[key_order], branch[key_child[key_order]], extra_tests
    )
    # A last child that lists no categories receives all that its siblings do not list.
    is_last_child = branch == n_children[parent] - 1
    default_children = np.flatnonzero(has_categorical_parent & is_last_child & (splits.n_categories == 0))
    tests.records["if_unlisted"][parent[default_children]] = branch[default_children]
    if chain_links:
        predecessors, successors = np.array(chain_links).T
        tests.records["next"][predecessors] = successors
    return CompiledSplits(tests, first_test, np.array(splits.missing_branch), first_child)


def _chain_extra_tests(splits: SplitArrays) -> tuple[Array, list[SplitTest], list[tuple[int, int]]]:
    """Return each split's first test, the primary and surrogate tests, and the (test, next test) pairs."""
    n_splits = len(splits.feature)
    first_test, extra_tests, chain_links = np.arange(n_splits), list[SplitTest](), list[tuple[int, int]]()
    for split, info in enumerate([] if splits.split_info is None else splits.split_info.tolist()):
        if not (info and (info.primary_test or info.surrogates)):
            continue
        primary_tests = expand_test(info.primary_test) if info.primary_test else []
        surrogate_tests = [test for surrogate in info.surrogates for test in expand_test(surrogate.test)]
        start = n_splits + len(extra_tests)
        extra_tests += primary_tests + surrogate_tests
        chain = list(range(start, n_splits + len(extra_tests)))
        chain.insert(len(primary_tests), split)
        first_test[split] = chain[0]
        chain_links += pairwise(chain)
    return first_test, extra_tests, chain_links


def compute_branch_fractions(n_children: Array, child_weights: Array) -> Array:
    """Return each child's fraction of the weight of its siblings and itself. Equal fractions replace 0/0."""
    parent = np.arange(len(n_children)).repeat(n_children)
    parent_weights = np.bincount(parent, child_weights, len(n_children))[parent]
    return np.divide(child_weights, parent_weights, out=1 / n_children[parent], where=parent_weights > 0)


@inlined
def select_branch(splits: CompiledSplits, split: int, row_keys: RowKeys, row: int, buffer: Array) -> int:
    """Return the branch that `row` takes at `split`, which may be ALL_BRANCHES.

    buffer : float64 (at least splits.tests.buffer_size,), overwritten.
    """
    branch = apply_test_chain(splits.tests, splits.first_test[unsigned(split)], row_keys, row, buffer)
    return branch if branch >= 0 else splits.missing_branch[unsigned(split)]


@inlined
def find_leaves(
    splits: CompiledSplits,
    links: ChildLinks,
    root: int,
    row_keys: RowKeys,
    row: int,
    buffer: Array,
    start: int,
    leaves: Array,
    fractions: Array,
) -> int:
    """Write the leaves that `row` reaches from the link `root` to leaves[start:stop], and return `stop`.

    buffer : float64 (at least splits.tests.buffer_size,), overwritten.
    leaves : int64 (at least start + n_children + n_splits + 1,), out.
    fractions : float64, of the same length, out. The fraction of the row that reaches each leaf.
    """
    # The outputs double as a work queue: entries before `position` are leaves, and the rest are links.
    leaves[start], fractions[start] = root, 1.0
    position, stop = start, start + 1
    while position < stop:
        node, fraction = leaves[position], fractions[position]
        while node >= 0:
            branch = select_branch(splits, node, row_keys, row, buffer)
            if branch == ALL_BRANCHES:
                break
            node = links.next_node[unsigned(splits.first_child[unsigned(node)] + branch)]
        if node >= 0:
            for child in range(splits.first_child[node], splits.first_child[node + 1]):
                if links.next_node[child] != NO_NODE and links.branch_fractions[child] > 0.0:
                    leaves[stop] = links.next_node[child]
                    fractions[stop] = fraction * links.branch_fractions[child]
                    stop += 1
            node = links.undecided_leaf[node]
        if node == NO_NODE:
            stop -= 1
            leaves[position], fractions[position] = leaves[stop], fractions[stop]
        else:
            leaves[position] = ~node
            position += 1
    return stop
