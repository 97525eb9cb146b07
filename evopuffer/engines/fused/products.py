"""The matrix products of a linear layer, as register tiles.

A sheet is a flat array with a row of `stride` floats for each unit and a column for each sample, so vectors
run along samples and a layer may have any width. Columns come in multiples of COLUMN_TILE. At these sizes
the tiles beat BLAS, which repacks both operands on every call, and a sample's result never depends on
which other samples share the call.
"""

from typing import Any, NamedTuple

from evopuffer.engines.fused.simd import LANES, add, broadcast, constant, load, multiply_add, store, total
from evopuffer.jit import routine
from evopuffer.policy.network import Floats

COLUMN_TILE = 2 * LANES


class Matrix(NamedTuple):
    """Entry (i, k) is at `start + i * row_step + k * column_step`, so a transpose costs nothing."""

    start: int
    rows: int
    columns: int
    row_step: int
    column_step: int


@routine
def product(
    weights: Floats, matrix: Matrix, bias: int, sheet: Floats, source: int, target: int, stride: int, columns: int
) -> None:
    """sheet[target:] = matrix @ sheet[source:], plus `weights[bias:]` unless `bias` is negative."""
    last = matrix.rows - 1
    for column in range(0, columns, COLUMN_TILE):
        for i0 in range(0, matrix.rows, 4):
            # Past the last row the tile repeats it, which needs no second loop for the remainder.
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            sum0, sum1 = _start(weights, bias, i0), _start(weights, bias, i1)
            sum2, sum3 = _start(weights, bias, i2), _start(weights, bias, i3)
            for k in range(matrix.columns):
                at = (source + k) * stride + column
                x = (load(sheet, at), load(sheet, at + LANES))
                entry = matrix.start + k * matrix.column_step
                sum0 = _add_scaled(sum0, broadcast(weights, entry + i0 * matrix.row_step), x)
                sum1 = _add_scaled(sum1, broadcast(weights, entry + i1 * matrix.row_step), x)
                sum2 = _add_scaled(sum2, broadcast(weights, entry + i2 * matrix.row_step), x)
                sum3 = _add_scaled(sum3, broadcast(weights, entry + i3 * matrix.row_step), x)
            _store_pair(sheet, (target + i0) * stride + column, sum0)
            _store_pair(sheet, (target + i1) * stride + column, sum1)
            _store_pair(sheet, (target + i2) * stride + column, sum2)
            _store_pair(sheet, (target + i3) * stride + column, sum3)


@routine
def add_outer_products(
    gradient: Floats, matrix: Matrix, sheet: Floats, left: int, right: int, stride: int, columns: int
) -> None:
    """matrix += sheet[left:] @ sheet[right:].T, for a matrix in `gradient` whose rows are contiguous."""
    last_i, last_k = matrix.rows - 1, matrix.columns - 1
    zero = constant(0.0)
    for k in range(0, matrix.columns, 4):
        x0, x1 = (right + k) * stride, (right + min(k + 1, last_k)) * stride
        x2, x3 = (right + min(k + 2, last_k)) * stride, (right + min(k + 3, last_k)) * stride
        for i in range(0, matrix.rows, 3):
            y0, y1 = (left + i) * stride, (left + min(i + 1, last_i)) * stride
            y2 = (left + min(i + 2, last_i)) * stride
            sum0 = sum1 = sum2 = sum3 = (zero, zero, zero)
            for column in range(0, columns, LANES):
                y = (load(sheet, y0 + column), load(sheet, y1 + column), load(sheet, y2 + column))
                sum0 = _add_products(sum0, load(sheet, x0 + column), y)
                sum1 = _add_products(sum1, load(sheet, x1 + column), y)
                sum2 = _add_products(sum2, load(sheet, x2 + column), y)
                sum3 = _add_products(sum3, load(sheet, x3 + column), y)
            _add_totals(gradient, matrix, i, k, sum0)
            _add_totals(gradient, matrix, i, k + 1, sum1)
            _add_totals(gradient, matrix, i, k + 2, sum2)
            _add_totals(gradient, matrix, i, k + 3, sum3)


@routine
def add_row_sums(gradient: Floats, bias: int, rows: int, sheet: Floats, source: int, stride: int, columns: int) -> None:
    for i in range(rows):
        start = (source + i) * stride
        low = high = constant(0.0)
        for at in range(start, start + columns, COLUMN_TILE):
            low, high = add(low, load(sheet, at)), add(high, load(sheet, at + LANES))
        gradient[bias + i] += total(add(low, high))


@routine
def _start(weights: Floats, bias: int, row: int) -> Any:
    value = constant(0.0) if bias < 0 else broadcast(weights, bias + row)
    return value, value


@routine
def _add_scaled(sums: Any, weight: Any, x: Any) -> Any:
    return multiply_add(weight, x[0], sums[0]), multiply_add(weight, x[1], sums[1])


@routine
def _store_pair(sheet: Floats, at: int, sums: Any) -> None:
    store(sheet, at, sums[0])
    store(sheet, at + LANES, sums[1])


@routine
def _add_products(sums: Any, x: Any, y: Any) -> Any:
    return multiply_add(x, y[0], sums[0]), multiply_add(x, y[1], sums[1]), multiply_add(x, y[2], sums[2])


@routine
def _add_totals(gradient: Floats, matrix: Matrix, i: int, k: int, sums: Any) -> None:
    if k < matrix.columns:
        at = matrix.start + i * matrix.row_step + k
        gradient[at] += total(sums[0])
        if i + 1 < matrix.rows:
            gradient[at + matrix.row_step] += total(sums[1])
        if i + 2 < matrix.rows:
            gradient[at + 2 * matrix.row_step] += total(sums[2])
