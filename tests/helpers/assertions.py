"""Assertions that many tests use."""

from dataclasses import fields

import numpy as np

from dasktree.model.serialization.node_codec import encode_node_objects


def assert_same_model(actual, expected):
    """Assert that two fitted estimators have bit-identical models."""
    actual, expected = actual.model_, expected.model_
    assert actual.columns == expected.columns
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_array_equal(actual.baseline, expected.baseline)
    for actual_tree, expected_tree in zip(actual.trees, expected.trees, strict=True):
        for field in fields(actual_tree):
            if field.name not in ("split_info", "leaf_models"):
                np.testing.assert_array_equal(
                    getattr(actual_tree, field.name), getattr(expected_tree, field.name), field.name
                )
        assert encode_node_objects(actual_tree, actual.columns) == encode_node_objects(
            expected_tree, expected.columns
        )
