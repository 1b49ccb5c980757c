"""Run exported models in onnxruntime and Treelite, and compare their outputs with the estimator's."""

import numpy as np
import onnx
import pytest
import treelite
from scipy.special import softmax
from sklearn.base import is_classifier

import dasktree as dt
from dasktree.model.ensemble import select_classes
from dasktree.model.links import Link

_DEFAULT_NULL_STRING = "<null>"


def create_onnx_session(onnx_model):
    """Validate an ONNX model and load it. Skip the test if onnxruntime is not installed."""
    onnx.checker.check_model(onnx_model, full_check=True)
    return pytest.importorskip("onnxruntime").InferenceSession(onnx_model.SerializeToString())


def make_onnx_inputs(session, X, null=_DEFAULT_NULL_STRING):
    """Convert an array or a frame to the input tensors that `session` declares."""

    def convert_column(values, onnx_type):
        if onnx_type == "tensor(string)":
            return values.to_numpy(object, na_value=null)
        if onnx_type == "tensor(int64)":  # A timestamp or a duration, in microseconds.
            return values.to_numpy(f"{values.dtype.kind}8[us]").view(np.int64)
        return values.astype(np.float64 if onnx_type == "tensor(double)" else np.float32).to_numpy()

    if isinstance(X, np.ndarray):
        return {"X": X}
    return {spec.name: convert_column(X[spec.name], spec.type)[:, None] for spec in session.get_inputs()}


def assert_close(actual, expected):
    """Assert equal shapes and dtypes, no NaN, and values that differ only by float64 rounding."""
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14, strict=True, equal_nan=False)


def assert_onnx_matches(estimator, X, **export_options):
    session = create_onnx_session(estimator.to_onnx(**export_options))
    inputs = make_onnx_inputs(session, X, export_options.get("null", _DEFAULT_NULL_STRING))
    outputs = session.run(None, inputs)
    if is_classifier(estimator):
        labels, probabilities = outputs
        assert_close(probabilities, estimator.predict_proba(X))
        np.testing.assert_array_equal(labels, estimator.predict(X), strict=True)
    elif isinstance(estimator, dt.IsolationForest):
        labels, scores = outputs
        assert_close(scores[:, 0], estimator.decision_function(X))
        np.testing.assert_array_equal(labels, estimator.predict(X), strict=True)
    else:
        assert_close(outputs[0][:, 0], estimator.predict(X))


def assert_treelite_matches(estimator, X, matrix=None):
    """Check a serialized and reloaded Treelite model on `matrix`, by default `treelite_matrix(X)`."""
    model = treelite.Model.deserialize_bytes(estimator.to_treelite().serialize_bytes())
    matrix = estimator.treelite_matrix(X) if matrix is None else matrix
    outputs = treelite.gtil.predict(model, matrix, nthread=1)[:, 0]
    if isinstance(estimator, dt.IsolationForest):
        assert_close(-outputs[:, 0], estimator.score_samples(X))
        return
    if not is_classifier(estimator):
        assert_close(outputs[:, 0], estimator.predict(X))
        return

    probabilities = outputs
    if estimator.model_.link is Link.LOGISTIC:
        probabilities = np.column_stack([1 - outputs, outputs])
    elif estimator.model_.link is Link.SOFTMAX:
        # GTIL always computes the softmax in float32, so check the raw scores at full precision too.
        np.testing.assert_allclose(outputs, estimator.predict_proba(X), rtol=1e-5)
        raw_scores = treelite.gtil.predict(model, matrix, nthread=1, pred_margin=True)[:, 0]
        probabilities = softmax(raw_scores, axis=1)
    assert_close(probabilities, estimator.predict_proba(X))
    attributes = model.attributes
    costs = np.array(attributes["costs"]) if "costs" in attributes else None
    labels = [attributes["classes"][index] for index in select_classes(probabilities, costs)]
    assert labels == estimator.predict(X).tolist()


def assert_onnx_and_treelite_match(estimator, X):
    assert_onnx_matches(estimator, X)
    assert_treelite_matches(estimator, X)
