"""Parsing and inspection of SQL expressions through DuckDB's JSON syntax tree.

DuckDB does not guarantee the format of `json_serialize_sql`, so only this module may depend on it. Other
modules use `ParsedExpression`.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from dasktree.io.duckdb_connection import run_query

_SyntaxNode = dict[str, Any]
"""A node of DuckDB's JSON syntax tree."""

CURRENT_TIME_FUNCTIONS = {
    "ago", "current_date", "current_localtime", "current_localtimestamp", "current_time", "current_timestamp",
    "get_current_time", "get_current_timestamp", "localtime", "localtimestamp", "now", "today",
    "transaction_timestamp",
}  # fmt: skip
"""DuckDB's catalog cannot identify these: it gives `year`, which uses the time zone, the same stability."""

_NON_ROW_CLASSES = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")
"""Classes of nodes whose value is not a function of the current row's named columns."""
_NON_ROW_FUNCTIONS_QUERY = """
    SELECT 1 FROM duckdb_functions()
    WHERE function_name IN ? AND (function_type = 'aggregate' OR stability = 'VOLATILE')
"""
_ORDER_COMPARISON_TYPES = ("LESSTHAN", "GREATERTHAN", "BETWEEN")
_OPERATORS_BY_NODE_TYPE = {
    "COMPARE_EQUAL": "=",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_BETWEEN": "BETWEEN",
    "COMPARE_IN": "IN",
    "CONJUNCTION_AND": "AND",
    "CONJUNCTION_OR": "OR",
}


@dataclass(frozen=True, eq=False)
class ParsedExpression:
    """A read-only view of one node of an SQL expression's syntax tree."""

    _node: _SyntaxNode

    @classmethod
    def from_sql(cls, text: str) -> Self:
        """Parse `text`, or raise ValueError unless it is one deterministic expression of a row's columns."""
        expression = cls(_parse_select_item(text))
        _require_row_function(expression._node, text)
        if not expression.column_names:
            raise ValueError(f"The SQL expression {text!r} names no column. It must use at least one.")
        return expression

    @property
    def sql(self) -> str:
        """The expression as DuckDB prints it."""
        return _format_node(self._node)

    @property
    def column_names(self) -> list[str]:
        """The distinct columns that the expression references, in order of first use."""
        return _find_column_names(self._node)

    @property
    def is_column(self) -> bool:
        return self._node["class"] == "COLUMN_REF"

    @property
    def is_constant(self) -> bool:
        return self._node["class"] == "CONSTANT"

    @property
    def has_collation(self) -> bool:
        """Whether the expression contains a COLLATE clause at any depth."""
        return any(node["class"] == "COLLATE" for node in _iter_nodes(self._node))

    @property
    def function_name(self) -> str:
        """The lowercase name of the called function or arithmetic operator, or "" if it is not a call."""
        return self._node.get("function_name", "").lower()

    @property
    def arguments(self) -> list[ParsedExpression]:
        """The arguments of the call that `function_name` names."""
        return [ParsedExpression(argument["expression"]) for argument in self._node.get("arguments", [])]

    @property
    def predicate_operator(self) -> str | None:
        """One of =, <, <=, >, >=, BETWEEN, IN, AND and OR, or None for any other node."""
        return _OPERATORS_BY_NODE_TYPE.get(self._node["type"])

    @property
    def operands(self) -> list[ParsedExpression]:
        """The operands of `predicate_operator`, in the order in which SQL writes them."""
        node = self._node
        if self.predicate_operator in ("IN", "AND", "OR"):
            return list(map(ParsedExpression, node["children"]))
        keys = ("input", "lower", "upper") if self.predicate_operator == "BETWEEN" else ("left", "right")
        return [ParsedExpression(node[key]) for key in keys]

    def iter_subexpressions(self) -> Iterator[ParsedExpression]:
        """Yield this expression and all those nested in it."""
        return map(ParsedExpression, _iter_nodes(self._node))

    def find_order_compared_columns(self) -> set[str]:
        """Return the columns that are a direct operand of <, <=, > or >=, or are tested by BETWEEN."""
        names: set[str] = set()
        for node in _iter_nodes(self._node):
            if any(comparison in node["type"] for comparison in _ORDER_COMPARISON_TYPES):
                operands = [node[key] for key in ("left", "right", "input") if key in node]
                names.update(_get_column_name(item) for item in operands if item["class"] == "COLUMN_REF")
        return names

    def rename_columns(self, new_names: Mapping[str, str]) -> ParsedExpression:
        """Return a copy in which each column `name` is replaced by `new_names[name]`."""
        root = copy.deepcopy(self._node)
        for node in _iter_nodes(root):
            if node["class"] == "COLUMN_REF":
                node["column_names"] = [new_names[_get_column_name(node)]]
        return ParsedExpression(root)


def make_current_time_error(text: str, function: str) -> ValueError:
    """Return the error for an expression `text` that uses the time-dependent `function`."""
    return ValueError(
        f"{text!r} uses {function}, which depends on the current time, so each pass over the data would get "
        "different values. Write the time as a literal, as in DATE '2026-01-31'."
    )


def _serialize_select(select_list: str) -> dict[str, Any]:
    """Return DuckDB's parse result for `SELECT <select_list>`. The statement is not executed."""
    return json.loads(run_query("SELECT json_serialize_sql(?)", f"SELECT {select_list}")[0][0])


def _format_node(node: _SyntaxNode) -> str:
    """Return the SQL text of `node`."""
    document = _serialize_select("1")
    document["statements"][0]["node"]["select_list"] = [node]
    statement = run_query("SELECT json_deserialize_sql(?::JSON)", json.dumps(document))[0][0]
    return statement.removeprefix("SELECT ")


def _iter_nodes(tree: Any) -> Iterator[_SyntaxNode]:
    """Yield the expression nodes in a JSON value, in preorder."""
    if isinstance(tree, dict):
        if "class" in tree:
            yield tree
        yield from _iter_nodes(list(tree.values()))
    elif isinstance(tree, list):
        for child in tree:
            yield from _iter_nodes(child)


def _find_column_names(tree: Any) -> list[str]:
    """Return the distinct columns that a JSON value references, in order of first use."""
    names = (_get_column_name(node) for node in _iter_nodes(tree) if node["class"] == "COLUMN_REF")
    return list(dict.fromkeys(names))


def _get_column_name(reference: _SyntaxNode) -> str:
    # DuckDB parses an unquoted `a.b` as a table and a column. There is only one table, so it is one name.
    return ".".join(reference["column_names"])


def _parse_select_item(text: str) -> _SyntaxNode:
    """Return the node of `text`, which must be a single select item with no alias and no other clause."""
    document = _serialize_select(text)
    if document["error"]:
        raise ValueError(f"Cannot read {text!r} as an SQL expression: {document['error_message']}.")
    statement = document["statements"][0]["node"]
    minimal_statement = _serialize_select("1")["statements"][0]["node"]
    has_other_clauses = any(
        statement.get(clause) != default
        for clause, default in minimal_statement.items()
        if clause not in ("select_list", "from_table")
    )
    items = statement.get("select_list") or []
    if (
        len(document["statements"]) != 1
        or len(items) != 1
        or has_other_clauses
        or items[0].get("alias")
        or statement["from_table"]["type"] != "EMPTY"
    ):
        raise ValueError(
            f"{text!r} is not one SQL expression. If a column name has spaces or punctuation, put it in "
            "double quotes."
        )
    return items[0]


def _require_row_function(root: _SyntaxNode, text: str) -> None:
    """Raise ValueError if the value of `root` depends on anything but the columns of the current row."""
    nodes = list(_iter_nodes(root))
    calls = [node for node in nodes if node["class"] == "FUNCTION"]
    for call in calls:
        name = call["function_name"].lower()
        # With one argument, age() measures from the current date.
        if name in CURRENT_TIME_FUNCTIONS or (name == "age" and len(call["arguments"]) == 1):
            raise make_current_time_error(text, f"{name}()")
    function_names = [call["function_name"] for call in calls if not call["is_operator"]]
    has_non_row_node = any(node["class"] in _NON_ROW_CLASSES for node in nodes)
    if has_non_row_node or (function_names and run_query(_NON_ROW_FUNCTIONS_QUERY, function_names)):
        raise ValueError(
            f"{text!r} must depend only on its own row. Remove aggregates, window functions, subqueries and "
            "random functions."
        )
