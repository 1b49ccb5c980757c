"""SQL for one tree, as an expression whose nesting depth is bounded however deep the tree is.

SQL parsers limit nesting, so a tree cannot simply be a CASE per split. Instead, the most deeply nested child
of each split continues the same CASE with further WHEN clauses, and only its siblings are nested inside it.
The nesting depth then grows with the logarithm of the tree's size. Where it would still exceed the dialect's
limit, a child's WHEN clauses move to its parent's CASE, each combined with the child's condition by AND.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.model.predictors.compiled_splits import compute_branch_fractions
from dasktree.model.predictors.generic import is_simple_tree
from dasktree.model.regions import NodeSplit, iter_splits
from dasktree.model.tree import Tree
from dasktree.sql.dialects.base import Dialect
from dasktree.sql.splits import (
    build_all_branches_predicate,
    build_branch_index,
    build_conjunction,
    get_child_predicates,
)
from dasktree.sql.syntax import build_case, join_operands

LeafSql = Callable[[int], str]
"""Maps a leaf's node index to the SQL for its value."""


class _SplitSql(NamedTuple):
    """The SQL for the tests of one split."""

    conditions: list[str]
    """For each child, the condition that the row goes only to it. They are mutually exclusive."""
    branch_index: str | None
    """For a multiway split with a complex test, an expression for the index of the row's branch."""
    is_fractional: str | None
    """The condition that the row is divided among all children, as in C4.5, if the split ever does that."""


def _build_split_sql(split: NodeSplit, dialect: Dialect) -> _SplitSql:
    conditions = [build_conjunction(parts, dialect) for parts in get_child_predicates(split, dialect)]
    branch_index = build_branch_index(split, dialect) if len(conditions) > 2 else None
    return _SplitSql(conditions, branch_index, build_all_branches_predicate(split, dialect))


def _get_split_sql(split: NodeSplit, dialect: Dialect) -> _SplitSql:
    """Return `_build_split_sql`. Thresholds are bin edges, so a large model repeats most of its splits."""
    if split.info.primary_test or split.info.surrogates:
        return _build_split_sql(split, dialect)
    key = split.feature, split.missing_branch, *split.upper_bounds, *map(np.ndarray.tobytes, split.categories)
    if (split_sql := dialect.sql_cache.get(key)) is None:
        split_sql = dialect.sql_cache[key] = _build_split_sql(split, dialect)
    return split_sql


@dataclass(slots=True)
class _CaseExpression:
    """A CASE expression under construction. Without WHEN clauses it is just `default`."""

    default: str
    reversed_clauses: list[tuple[list[str], str]]
    """Each WHEN clause from the last to the first, as conditions that must all hold and the result."""
    nesting: int = 0
    """The depth to which CASE expressions are nested in this one, including itself."""

    def to_sql(self) -> str:
        if not self.reversed_clauses:
            return self.default
        clauses = [(join_operands("AND", terms), result) for terms, result in reversed(self.reversed_clauses)]
        return build_case(clauses, self.default)


class TreeSqlBuilder:
    """Translates a tree's tests once, and combines them with any choice of leaf values."""

    def __init__(self, tree: Tree, dialect: Dialect) -> None:
        self._tree, self._dialect = tree, dialect
        self._leaves = np.flatnonzero(tree.n_children == 0).tolist()
        # Linear tests, surrogates and leaf models are nested expressions too, so reserve half for them.
        self._max_nesting = dialect.max_nesting if is_simple_tree(tree) else dialect.max_nesting // 2
        self._splits: list[tuple[int, range, _SplitSql]] = []
        """Each split's node, children and SQL, in breadth-first order."""
        first_child = 1
        for split in iter_splits(tree):
            split_sql = _get_split_sql(split, dialect)
            children = range(first_child, first_child + len(split_sql.conditions))
            self._splits.append((split.node, children, split_sql))
            first_child = children.stop
        self.has_fractional_splits = any(split.is_fractional for _, _, split in self._splits)

    def build_value_expression(self, leaf_sql: LeafSql) -> str:
        """Return the numeric value of the row's leaf, or the weighted mean if the row reaches several."""
        case_expression = self.build_case_expression(leaf_sql)
        if not self.has_fractional_splits:
            return case_expression
        return f"coalesce({case_expression}, {self.build_weighted_sum(leaf_sql)})"

    def build_case_expression(self, leaf_sql: LeafSql) -> str:
        """Return the value of the row's leaf, or NULL if the row is divided among several leaves."""
        subtrees = {node: _CaseExpression(leaf_sql(node), []) for node in self._leaves}
        for node, children, split in reversed(self._splits):
            case = self._merge_children(split, [subtrees.pop(child) for child in children])
            if split.is_fractional:
                case.reversed_clauses.append(([split.is_fractional], "NULL"))
                case.nesting = max(case.nesting, 1)
            subtrees[node] = case
        return subtrees[0].to_sql()

    def _merge_children(self, split: _SplitSql, children: list[_CaseExpression]) -> _CaseExpression:
        """Prepend clauses for the other children to the most deeply nested child, and return that child."""
        merged = children[0]
        for child in children:
            if child.nesting >= merged.nesting:
                merged = child
        if split.branch_index and merged.nesting < self._max_nesting:
            # Switch on the branch index, instead of repeating a long test in each child's condition.
            branches = [(branch, child.to_sql()) for branch, child in enumerate(children)]
            return _CaseExpression(build_case(branches, operand=split.branch_index), [], merged.nesting + 1)

        clauses, are_plain_values = merged.reversed_clauses, merged.nesting == 0
        for index in range(len(children) - 1, -1, -1):
            condition, child = split.conditions[index], children[index]
            if child is merged or (are_plain_values and child.default == merged.default):
                continue  # The default applies.
            if child.nesting < self._max_nesting:
                clauses.append(([condition], child.to_sql()))
            else:
                clauses.append(([condition], child.default))
                clauses += [([condition, *terms], result) for terms, result in child.reversed_clauses]
            if child.nesting >= merged.nesting:
                merged.nesting = min(child.nesting + 1, self._max_nesting)
        return merged

    def build_weighted_sum(self, leaf_sql: LeafSql) -> str:
        """Return the sum over all leaves of the leaf's value times the fraction of the row that reaches it.

        This evaluates every split. To bound the nesting, sums are parenthesized only at regularly spaced
        depths. In between, a branch's fraction is repeated in each of the terms below it.
        """
        tree, double = self._tree, self._dialect.format_double
        zero, one, depth = double(0), double(1), tree.depth
        branch_fractions = compute_branch_fractions(tree.n_children[tree.n_children > 0], tree.weight[1:])
        depth_stride = math.ceil(depth[-1] / self._max_nesting)

        # A subtree is a sum of terms, and a term is a list of factors. Leaves of value zero are omitted.
        terms_by_node: dict[int, list[list[str]]] = {}
        for node in self._leaves:
            value = leaf_sql(node)
            terms_by_node[node] = [] if value == zero else [[f"({value})"]]
        for node, children, split in reversed(self._splits):
            terms = []
            for child, condition in zip(children, split.conditions, strict=True):
                clauses = [(condition, one)]
                if split.is_fractional:
                    clauses.append((split.is_fractional, double(branch_fractions[child - 1])))
                fraction = build_case(clauses, zero)
                terms += [[fraction, *factors] for factors in terms_by_node.pop(child)]
            if terms and depth[node] % depth_stride == 0:
                products = [join_operands("*", factors) for factors in terms]
                terms = [[f"({join_operands('+', products)})"]]
            terms_by_node[node] = terms
        root_terms = terms_by_node[0]  # The root is always parenthesized, so it has at most a single factor.
        return root_terms[0][0] if root_terms else zero
