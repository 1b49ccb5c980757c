"""Tests that every public callable has a complete numpydoc docstring whose examples run."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpydoc.docscrape import NumpyDocString

import dasktree
from dasktree.estimators.registry import ESTIMATORS
from dasktree.explain.evaluation import Evaluation
from dasktree.explain.rules import Rules
from dasktree.inference.writer import Written
from dasktree.model_selection import Search

RESULT_TYPES = [Evaluation, Rules, Search, Written]
"""The classes that users receive, but do not construct."""


def collect_public_objects():
    """Return the public classes, functions, methods and properties of dasktree, by qualified name."""
    public_objects = {}
    for top_level in [*(getattr(dasktree, name) for name in dasktree.__all__), *RESULT_TYPES]:
        public_objects[top_level.__name__] = top_level
        for base in top_level.__mro__ if inspect.isclass(top_level) else ():
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                is_public = inspect.isfunction(function) and not name.startswith("_")
                # scikit-learn adds functions such as set_fit_request to the estimator classes.
                if is_public and function.__module__.startswith("dasktree."):
                    public_objects[function.__qualname__] = member
    return public_objects


PUBLIC_OBJECTS = collect_public_objects()
CALLABLE_NAMES = [
    name for name, member in PUBLIC_OBJECTS.items() if callable(member) and member not in RESULT_TYPES
]
NAMES_WITH_EXAMPLES = [name for name, member in PUBLIC_OBJECTS.items() if ">>>" in (member.__doc__ or "")]


def parse_docstring(name):
    return NumpyDocString(inspect.getdoc(PUBLIC_OBJECTS[name]) or "")


def get_parameters(name):
    parameters = inspect.signature(PUBLIC_OBJECTS[name]).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_has_a_summary_and_no_unfilled_placeholder(name):
    docstring = PUBLIC_OBJECTS[name].__doc__
    assert docstring
    assert not re.search(r"\$[a-zA-Z]", docstring)


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_documented_parameters_match_the_signature(name):
    entries = parse_docstring(name)["Parameters"]
    assert [entry.name for entry in entries] == [parameter.name for parameter in get_parameters(name)]
    for entry, parameter in zip(entries, get_parameters(name), strict=True):
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL), entry.name
        assert entry.type, entry.name
        assert entry.desc, entry.name


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_documented_defaults_match_the_signature(name):
    types = {entry.name: entry.type for entry in parse_docstring(name)["Parameters"]}
    for parameter in get_parameters(name):
        _, has_default, default = types[parameter.name].partition("default=")
        if has_default:
            assert eval(default, {"numpy": np}) == parameter.default, parameter.name
        elif types[parameter.name].endswith("optional"):
            assert parameter.default is None, parameter.name
        else:
            assert parameter.default is parameter.empty, parameter.name


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_return_value_is_documented(name):
    member = PUBLIC_OBJECTS[name]
    if inspect.isfunction(member) and inspect.signature(member).return_annotation not in (None, "None"):
        assert parse_docstring(name)["Returns"]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_documents_its_fitted_attributes_and_its_source(name):
    docstring = parse_docstring(name)
    estimator_type = ESTIMATORS[name]
    expected = {"n_features_in_", "feature_names_in_", "n_unlabelled_"}
    expected |= {attribute for attribute in dir(estimator_type) if re.fullmatch(r"[a-z]\w*_", attribute)}
    if name.endswith("Classifier"):
        expected.add("classes_")
    assert {entry.name for entry in docstring["Attributes"]} == expected
    assert docstring["References"]


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_callable_has_examples(name):
    assert parse_docstring(name)["Examples"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    examples = doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__, {}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    try:
        results = runner.run(examples, out=report.append)
    finally:
        plt.close("all")
    assert not results.failed, "".join(report)
