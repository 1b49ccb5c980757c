"""Tests of how estimators declare, validate and consume their parameters."""

import ast
import inspect

import pytest

import dasktree
from dasktree.estimators.parameters import define_parameters
from dasktree.estimators.registry import ESTIMATORS

for_each_estimator = pytest.mark.parametrize("estimator_type", ESTIMATORS.values(), ids=list(ESTIMATORS))


@for_each_estimator
def test_every_parameter_is_validated(estimator_type):
    for name in estimator_type().get_params():
        with pytest.raises(ValueError, match=f"The '{name}' parameter of {estimator_type.__name__} must be"):
            estimator_type(**{name: "nonsense"}).fit([[0], [1]], [0, 1])


@for_each_estimator
def test_signature_ends_with_the_run_parameters(estimator_type):
    names = list(inspect.signature(estimator_type).parameters)
    run_parameters = ("max_bins", "warm_start", "random_state", "n_jobs", "verbose")
    expected = [name for name in run_parameters if name in names]
    assert names[-len(expected) :] == expected


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "IsolationForest"])
def test_parameter_that_the_learner_does_not_take_raises(name):
    @define_parameters
    class EstimatorWithTypo(ESTIMATORS[name]):
        max_dept: int = 3

    with pytest.raises(TypeError, match="unexpected keyword argument 'max_dept'"):
        EstimatorWithTypo().fit([[0], [1]], [0, 1])


@for_each_estimator
def test_plot_methods_exist_only_where_they_apply(estimator_type):
    parameters = estimator_type().get_params()
    assert hasattr(estimator_type, "plot_pruning_path") == ("ccp_alpha" in parameters)
    assert hasattr(estimator_type, "plot_learning_curve") == ("n_iter_no_change" in parameters)


def test_imports_for_type_checkers_match_the_public_names():
    (block,) = (node for node in ast.parse(inspect.getsource(dasktree)).body if isinstance(node, ast.If))
    imported_modules = {alias.name: node.module for node in block.body for alias in node.names}
    assert imported_modules == {name: getattr(dasktree, name).__module__ for name in dasktree.__all__}
    assert imported_modules.keys() >= ESTIMATORS.keys()
