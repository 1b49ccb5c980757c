"""The replacements for libm, BLAS and LAPACK are accurate, and make models independent of the CPU."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from dasktree.engine import array_math
from dasktree.model.links import Link, apply_link
from dasktree.stats.linear_algebra import eigh, factor_cholesky, invert_triangular, matmul

FIT_ALL_SCRIPT = """
import sys, warnings
import dasktree as dt
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.estimator_cases import CASES, get_target_name
warnings.simplefilter("ignore")
frame = make_loans(1_500)
X = frame[FEATURES]
extra_cases = {
    "entropy": dt.DecisionTreeClassifier(criterion="entropy", max_depth=8),
    "isolation": dt.IsolationForest(n_estimators=5, contamination=0.1),
}
for name, estimator in (CASES | extra_cases).items():
    estimator.fit(X, frame[get_target_name(estimator)]).save(f"{sys.argv[1]}/{name}.json")
    estimator.predict_frame(X).to_csv(f"{sys.argv[1]}/{name}.csv")
"""
# These variables make OpenBLAS, NumPy and glibc select their implementations for an old CPU.
WITHOUT_CPU_FEATURES = {
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4,-AVX2,-AVX512F",
}


@pytest.mark.parametrize("name", ["log", "log2", "log1p", "exp", "expm1", "lgamma"])
def test_function_matches_libm(name):
    values = np.random.default_rng(0).lognormal(0, 5, 2_000).clip(max=600)
    values = np.append(values, -values[values < 1]) if name in ("log1p", "exp", "expm1") else values
    expected = list(map(getattr(math, name), values))
    tolerance = 2e-14 if name == "lgamma" else 0
    np.testing.assert_allclose(getattr(array_math, name)(values), expected, rtol=1e-15, atol=tolerance)


def test_special_values_match_numpy():
    values = np.array([0.0, -1.0, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        for name in ("log", "log2", "log1p", "exp", "expm1"):
            np.testing.assert_allclose(getattr(array_math, name)(values), getattr(np, name)(values))


def test_logistic_link_matches_numpy():
    logits = np.linspace(-600, 600, 20_001)
    probabilities = apply_link(Link.LOGISTIC, logits[None])[1]
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-logits)), rtol=1e-14)


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (2, 0), (3, 1), (12, 12), (40, 25)])
@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
def test_decompositions_match_lapack(size, rank, scale):
    factors = np.random.default_rng(0).normal(size=(3, size, rank))
    grams = matmul(factors, factors.swapaxes(1, 2))
    np.testing.assert_allclose(grams, factors @ factors.swapaxes(1, 2), atol=1e-13)
    values, vectors = eigh(grams * scale)
    np.testing.assert_allclose(values / scale, np.linalg.eigvalsh(grams), atol=1e-12)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.swapaxes(1, 2) / scale, grams, atol=1e-12)
    positive_definite = grams[0] + np.eye(size)
    inverse = invert_triangular(factor_cholesky(positive_definite))
    np.testing.assert_allclose(inverse @ inverse.T, np.linalg.inv(positive_definite), atol=1e-12)


@pytest.mark.long
def test_models_and_predictions_are_independent_of_cpu_features(tmp_path):
    def fit_all(name, environment):
        directory = tmp_path / name
        directory.mkdir()
        subprocess.run(
            [sys.executable, "-c", FIT_ALL_SCRIPT, directory], env=os.environ | environment, check=True
        )
        return {path.name: path.read_bytes() for path in directory.iterdir()}

    expected, actual = fit_all("native", {}), fit_all("baseline", WITHOUT_CPU_FEATURES)
    assert len(expected) > 70
    assert [name for name in expected if actual[name] != expected[name]] == []
