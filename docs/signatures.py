"""A griffe extension that adds to the API reference what dasktree generates at import time.

mkdocstrings reads the source without running it. So it sees neither the shared text that replaces the
placeholders in docstrings, nor the constructors that `define_parameters` derives from an estimator's fields.
"""

import inspect
import re
from typing import Any

import griffe

import dasktree

_PLACEHOLDER = re.compile(r"^ *\$\w+$", re.MULTILINE)


class RuntimeDocumentation(griffe.Extension):
    """Replaces static docstrings and constructor signatures with those of the imported objects."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        _fill_placeholders(func)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        _fill_placeholders(cls)
        if cls.name in dasktree.__all__:
            cls.set_member("__init__", _describe_constructor(getattr(dasktree, cls.name)))
        if any(str(decorator.value) == "define_parameters" for decorator in cls.decorators):
            # The fields are parameters, which the signature and the docstring already list.
            for name, member in list(cls.members.items()):
                if member.is_attribute and "property" not in member.labels:
                    cls.del_member(name)


def _fill_placeholders(definition: griffe.Class | griffe.Function) -> None:
    if definition.docstring and _PLACEHOLDER.search(definition.docstring.value):
        definition.docstring.value = inspect.getdoc(griffe.dynamic_import(definition.path))


def _describe_constructor(public_class: type) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            name,
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for name, parameter in inspect.signature(public_class).parameters.items()
    ]
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
