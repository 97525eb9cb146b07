"""Matrix products in register tiles, on rows that lie `stride` floats apart in flat arrays.

At these sizes the tiles beat BLAS, which repacks both operands on every call. SIMD vectors run along the rows, whose
length is a multiple of COLUMN_TILE, and a column's result never depends on which other columns share the call.
"""

from typing import Any, NamedTuple

import numpy as np

from evopuffer.jit import inner_loop, routine
from evopuffer.learners.fused.simd import LANES, add, add_totals, broadcast, constant, load, multiply_add, store, total
from evopuffer.networks.spec import Floats

COLUMN_TILE = 2 * LANES
CACHE_LINE = 16
"""The floats in a cache line."""

NO_BIAS, ADD_TO_TARGET = -1, -2


class Matrix(NamedTuple):
    """Entry (i, k) is at `start + i * row_step + k * column_step`, so a transpose costs nothing."""

    start: int
    rows: int
    columns: int
    row_step: int
    column_step: int


@routine
def aligned_zeros(size: int) -> Floats:
    """Return an array that starts on a cache line, so that no vector straddles two lines."""
    buffer = np.zeros(size + CACHE_LINE, np.float32)
    first = -np.int64(buffer.ctypes.data // buffer.itemsize) % CACHE_LINE
    return buffer[first : first + size]


@inner_loop
def matmul(
    left: Floats,
    matrix: Matrix,
    bias: int,
    source: Floats,
    first: int,
    target: Floats,
    start: int,
    stride: int,
    columns: int,
) -> None:
    """Set the rows from `target[start]` on to `matrix`, which lies in `left`, times the rows from `source[first]` on.

    Row i also gets `left[bias + i]` added, unless `bias` is NO_BIAS or ADD_TO_TARGET.
    """
    step = matrix.row_step
    for column in range(0, columns, COLUMN_TILE):
        # Six rows of two vectors, with their operands, fill the 16 registers of AVX2.
        for i in range(0, matrix.rows - 5, 6):
            at = start + i * stride + column
            upper = _three_rows(left, bias, i, target, at, stride)
            lower = _three_rows(left, bias, i + 3, target, at + 3 * stride, stride)
            for k in range(matrix.columns):
                x = (load(source, first + k * stride + column), load(source, first + k * stride + column + LANES))
                entry = matrix.start + i * step + k * matrix.column_step
                upper, lower = (
                    _add_three(upper, left, entry, step, x),
                    _add_three(lower, left, entry + 3 * step, step, x),
                )
            _store_three(target, at, stride, upper)
            _store_three(target, at + 3 * stride, stride, lower)
        for i in range(matrix.rows // 6 * 6, matrix.rows, 2):
            # An odd last row is computed twice, so it needs no third loop.
            j = min(i + 1, matrix.rows - 1)
            at0, at1 = start + i * stride + column, start + j * stride + column
            sum0, sum1 = _initial_sums(left, bias, i, target, at0), _initial_sums(left, bias, j, target, at1)
            for k in range(matrix.columns):
                x = (load(source, first + k * stride + column), load(source, first + k * stride + column + LANES))
                entry = matrix.start + k * matrix.column_step
                sum0 = _add_scaled(sum0, broadcast(left, entry + i * step), x)
                sum1 = _add_scaled(sum1, broadcast(left, entry + j * step), x)
            _store_pair(target, at0, sum0)
            _store_pair(target, at1, sum1)


@inner_loop
def _three_rows(left: Floats, bias: int, i: int, target: Floats, at: int, stride: int) -> Any:
    return (
        _initial_sums(left, bias, i, target, at),
        _initial_sums(left, bias, i + 1, target, at + stride),
        _initial_sums(left, bias, i + 2, target, at + 2 * stride),
    )


@inner_loop
def _add_three(sums: Any, left: Floats, entry: int, step: int, x: Any) -> Any:
    return (
        _add_scaled(sums[0], broadcast(left, entry), x),
        _add_scaled(sums[1], broadcast(left, entry + step), x),
        _add_scaled(sums[2], broadcast(left, entry + 2 * step), x),
    )


@inner_loop
def _store_three(target: Floats, at: int, stride: int, sums: Any) -> None:
    _store_pair(target, at, sums[0])
    _store_pair(target, at + stride, sums[1])
    _store_pair(target, at + 2 * stride, sums[2])


@inner_loop
def add_dot_products(
    target: Floats,
    matrix: Matrix,
    left: Floats,
    left_start: int,
    right: Floats,
    right_start: int,
    stride: int,
    columns: int,
) -> None:
    """Add the dot product of left row i and right row k to entry (i, k) of a matrix whose rows are contiguous."""
    last_i, last_k = matrix.rows - 1, matrix.columns - 1
    zero = constant(0.0)
    for k in range(0, matrix.columns, 4):
        x0, x1 = right_start + k * stride, right_start + min(k + 1, last_k) * stride
        x2, x3 = right_start + min(k + 2, last_k) * stride, right_start + min(k + 3, last_k) * stride
        for i in range(0, matrix.rows, 3):
            y0, y1 = left_start + i * stride, left_start + min(i + 1, last_i) * stride
            y2 = left_start + min(i + 2, last_i) * stride
            sum0 = sum1 = sum2 = sum3 = (zero, zero, zero)
            for column in range(0, columns, LANES):
                y = (load(left, y0 + column), load(left, y1 + column), load(left, y2 + column))
                sum0 = _add_products(sum0, load(right, x0 + column), y)
                sum1 = _add_products(sum1, load(right, x1 + column), y)
                sum2 = _add_products(sum2, load(right, x2 + column), y)
                sum3 = _add_products(sum3, load(right, x3 + column), y)
            _add_totals(target, matrix, i, k, sum0[0], sum1[0], sum2[0], sum3[0])
            _add_totals(target, matrix, i + 1, k, sum0[1], sum1[1], sum2[1], sum3[1])
            _add_totals(target, matrix, i + 2, k, sum0[2], sum1[2], sum2[2], sum3[2])


@inner_loop
def add_row_sums(target: Floats, start: int, rows: int, source: Floats, first: int, stride: int, columns: int) -> None:
    for i in range(rows):
        low = high = constant(0.0)
        for at in range(first + i * stride, first + i * stride + columns, COLUMN_TILE):
            low, high = add(low, load(source, at)), add(high, load(source, at + LANES))
        target[start + i] += total(add(low, high))


@inner_loop
def _initial_sums(left: Floats, bias: int, row: int, target: Floats, at: int) -> Any:
    if bias == ADD_TO_TARGET:
        return load(target, at), load(target, at + LANES)
    value = constant(0.0) if bias == NO_BIAS else broadcast(left, bias + row)
    return value, value


@inner_loop
def _add_scaled(sums: Any, weight: Any, x: Any) -> Any:
    return multiply_add(weight, x[0], sums[0]), multiply_add(weight, x[1], sums[1])


@inner_loop
def _store_pair(target: Floats, at: int, sums: Any) -> None:
    store(target, at, sums[0])
    store(target, at + LANES, sums[1])


@inner_loop
def _add_products(sums: Any, x: Any, y: Any) -> Any:
    return multiply_add(x, y[0], sums[0]), multiply_add(x, y[1], sums[1]), multiply_add(x, y[2], sums[2])


@inner_loop
def _add_totals(target: Floats, matrix: Matrix, i: int, k: int, a: Any, b: Any, c: Any, d: Any) -> None:
    """Add the vectors' totals to the entries from (i, k) on, as far as the matrix has them."""
    at = matrix.start + i * matrix.row_step + k
    if i < matrix.rows and k + 3 < matrix.columns:
        add_totals(target, at, a, b, c, d)
    elif i < matrix.rows:
        target[at] += total(a)
        if k + 1 < matrix.columns:
            target[at + 1] += total(b)
        if k + 2 < matrix.columns:
            target[at + 2] += total(c)
