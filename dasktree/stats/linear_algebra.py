"""Dense linear algebra with a fixed order of floating-point operations.

BLAS and LAPACK round differently on different CPUs, which would make models depend on the machine. These
routines use only IEEE arithmetic, and are meant for the small matrices of a tree's nodes.
"""

import math
from functools import reduce

import numpy as np

from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

_EPSILON = 2.0**-52
_MAX_ITERATIONS = 60  # Per eigenvalue. Two or three are typical, but NaN never converges.
_MIN_PIVOT = 1e-13  # Relative to the diagonal entry.


def matmul(*operands: Array) -> Array:
    """Compute `a @ b @ ...` in float64, with NumPy's rules for vectors and stacks of matrices."""
    return reduce(_multiply_pair, operands)


def _multiply_pair(left: Array, right: Array) -> Array:
    if right.ndim == 1:
        return _multiply_pair(left, right[:, None])[..., 0]
    if left.ndim == 1:
        return _multiply_pair(left[None], right)[..., 0, :]
    stack_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    products = np.zeros((math.prod(stack_shape), left.shape[-2], right.shape[-1]))
    _add_products(_flatten_stack(left, stack_shape), _flatten_stack(right, stack_shape), products)
    return products.reshape(*stack_shape, *products.shape[1:])


def _flatten_stack(matrices: Array, stack_shape: tuple[int, ...]) -> Array:
    """Return a copy of shape (n_matrices, n_rows, n_columns). A single matrix is not repeated."""
    shape = matrices.shape[-2:]
    stack_shape = stack_shape if matrices.ndim > 2 else ()
    copy = np.empty(stack_shape + shape)
    copy[...] = matrices
    return copy.reshape(math.prod(stack_shape), *shape)


@helper
def _add_multiple(factor: float, source: Array, target: Array) -> None:
    for index in range(len(target)):
        target[index] += factor * source[index]


@kernel
def _add_products(lefts: Array, rights: Array, products: Array) -> None:
    """Add the matrix product of each pair of operands to `products`.

    lefts : float64 (n_matrices or 1, m, k), in.
    rights : float64 (n_matrices or 1, k, n), in.
    products : float64 (n_matrices, m, n), in and out.
    """
    for index in range(len(products)):
        left, right = lefts[index % len(lefts)], rights[index % len(rights)]
        for row in range(len(left)):
            factors, sums, n_unrolled = left[row], products[index, row], len(right) // 4 * 4
            # Adding four terms at a time, in the same order, saves three loads and stores of each sum.
            for inner in range(0, n_unrolled, 4):
                a, b, c, d = factors[inner], factors[inner + 1], factors[inner + 2], factors[inner + 3]
                terms = right[inner : inner + 4]
                for column in range(len(sums)):
                    total = sums[column] + a * terms[0, column] + b * terms[1, column]
                    sums[column] = total + c * terms[2, column] + d * terms[3, column]
            for inner in range(n_unrolled, len(right)):
                _add_multiple(factors[inner], right[inner], sums)


def factor_cholesky(gram: Array) -> Array:
    """Return the upper triangular R with R.T @ R == gram. A linearly dependent column gets a zero row."""
    factor = np.triu(gram).astype(np.float64, order="C")
    _compute_cholesky(factor, factor.diagonal() * _MIN_PIVOT)
    return factor


@kernel
def _compute_cholesky(factor: Array, min_pivots: Array) -> None:
    """Overwrite the upper triangle of a Gram matrix with its Cholesky factor.

    factor : float64 (n, n), in and out.
    min_pivots : float64 (n,), in. A row whose pivot does not exceed this is divided by infinity, to zero it.
    """
    for row in range(len(factor)):
        entries = factor[row, row:]
        for earlier in range(row):
            _add_multiple(-factor[earlier, row], factor[earlier, row:], entries)
        root = math.sqrt(entries[0]) if entries[0] > min_pivots[row] else math.inf
        for index in range(len(entries)):
            entries[index] /= root


def invert_triangular(factor: Array) -> Array:
    """Invert a result of `factor_cholesky`. Its zero rows stay zero."""
    inverse = np.eye(len(factor))
    _substitute_backward(np.array(factor, order="C"), inverse)
    return inverse


@kernel
def _substitute_backward(factor: Array, inverse: Array) -> None:
    """Invert an upper triangular matrix by back substitution.

    factor : float64 (n, n), in.
    inverse : float64 (n, n), in and out. It must start as the identity.
    """
    for row in range(len(factor) - 1, -1, -1):
        for later in range(row + 1, len(factor)):
            _add_multiple(-factor[row, later], inverse[later, later:], inverse[row, later:])
        for column in range(row, len(factor)):
            inverse[row, column] /= factor[row, row] if factor[row, row] > 0.0 else math.inf


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Decompose symmetric matrices of shape (n_matrices, n, n), like `numpy.linalg.eigh`.

    Return the eigenvalues in ascending order, and the eigenvectors as columns.
    """
    n_matrices, size, _ = matrices.shape
    # Scaling by a power of two is exact, and lets the kernel use absolute tolerances.
    scales = np.ldexp(1.0, np.frexp(np.abs(matrices).max(axis=(1, 2), initial=0))[1])
    values, vectors = np.empty((n_matrices, size)), np.tile(np.eye(size), (n_matrices, 1, 1))
    scaled = np.ascontiguousarray(matrices / scales[:, None, None])
    _decompose_matrices(scaled, np.empty((3, size)), values, vectors)
    order = values.argsort(axis=1, kind="stable")
    vectors = np.take_along_axis(vectors, order[:, :, None], axis=1).swapaxes(1, 2)
    return np.take_along_axis(values, order, axis=1) * scales[:, None], vectors


@kernel
def _decompose_matrices(matrices: Array, buffers: Array, values: Array, vectors: Array) -> None:
    """Reduce each matrix to tridiagonal form by Householder reflections, then diagonalize it by QR steps.

    matrices : float64 (n_matrices, n, n), overwritten. All entries must be less than 1 in magnitude.
    buffers : float64 (3, n), overwritten.
    values : float64 (n_matrices, n), out. The eigenvalues, unsorted.
    vectors : float64 (n_matrices, n, n), in and out. Identities on input, and eigenvectors as rows on output.
    """
    off_diagonal = buffers[0]
    for index in range(len(matrices)):
        for row in range(len(off_diagonal)):
            values[index, row] = matrices[index, row, row]
            off_diagonal[row] = _apply_householder(
                matrices[index], row, buffers[1], buffers[2], vectors[index]
            )
        _diagonalize_tridiagonal(values[index], off_diagonal, vectors[index])


@helper
def _apply_householder(matrix: Array, row: int, product: Array, combination: Array, basis: Array) -> float:
    """Zero a row beyond its superdiagonal entry by a Householder reflection, and return that entry.

    The reflection is also applied to the rows of `basis`. `product` and `combination` are buffers.
    """
    start = row + 1
    normal, product, squares = matrix[row, start:], product[start:], 0.0
    for entry in normal:
        squares += entry * entry
    if squares < _EPSILON * _EPSILON * _EPSILON:
        return 0.0
    result = -math.copysign(math.sqrt(squares), normal[0])
    scale = 1.0 / (squares - normal[0] * result)
    normal[0] -= result
    product[:], combination[:], projection = 0.0, 0.0, 0.0
    for index in range(len(normal)):
        _add_multiple(scale * normal[index], matrix[start + index, start:], product)
        _add_multiple(scale * normal[index], basis[start + index], combination)
    for index in range(len(normal)):
        projection += normal[index] * product[index]
    _add_multiple(-scale * projection / 2, normal, product)
    for index in range(len(normal)):
        _add_multiple(-normal[index], product, matrix[start + index, start:])
        _add_multiple(-product[index], normal, matrix[start + index, start:])
        _add_multiple(-normal[index], combination, basis[start + index])
    return result


@helper
def _diagonalize_tridiagonal(diagonal: Array, off_diagonal: Array, basis: Array) -> None:
    """Diagonalize a symmetric tridiagonal matrix in place, and apply the same rotations to `basis`.

    Each iteration is an implicit QR step with Wilkinson's shift on the last unreduced block.
    """
    for last in range(len(diagonal) - 1, 0, -1):
        for _ in range(_MAX_ITERATIONS):
            first = last
            while first > 0 and abs(off_diagonal[first - 1]) > _EPSILON / 4:
                first -= 1
            if first == last:
                break
            half_gap, coupling = (diagonal[last - 1] - diagonal[last]) / 2, off_diagonal[last - 1]
            root = math.copysign(math.sqrt(half_gap * half_gap + coupling * coupling), half_gap)
            shift = diagonal[last] - coupling * coupling / (half_gap + root)
            _chase_bulge(diagonal[first : last + 1], off_diagonal[first:last], shift, basis[first:])


@helper
def _chase_bulge(diagonal: Array, off_diagonal: Array, shift: float, basis: Array) -> None:
    """Perform one implicit QR step, as a sequence of Givens rotations that restore tridiagonal form."""
    pivot, bulge = diagonal[0] - shift, off_diagonal[0]
    for index in range(len(off_diagonal)):
        length = math.sqrt(pivot * pivot + bulge * bulge)
        cosine, sine = (pivot / length, bulge / length) if length > 0.0 else (1.0, 0.0)
        if index:
            off_diagonal[index - 1] = length
        mixed = sine * (diagonal[index + 1] - diagonal[index]) + 2 * cosine * off_diagonal[index]
        diagonal[index] += sine * mixed
        diagonal[index + 1] -= sine * mixed
        pivot = off_diagonal[index] = cosine * mixed - off_diagonal[index]
        if index + 1 < len(off_diagonal):
            bulge = sine * off_diagonal[index + 1]
            off_diagonal[index + 1] *= cosine
        upper, lower = basis[index], basis[index + 1]
        for column in range(len(upper)):
            above, below = upper[column], lower[column]
            upper[column], lower[column] = cosine * above + sine * below, cosine * below - sine * above
