"""Forward and backward passes of one MLP whose weights lie in a flat array.

Its shape is data, a table with a row for each layer, so no mutation ever needs a new compilation. The sheet
holds the inputs and every layer's activations, and below them, in the same order, their gradients.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.fused import simd
from evopuffer.engines.fused.products import COLUMN_TILE, Matrix, add_outer_products, add_row_sums, product
from evopuffer.engines.fused.simd import LANES, constant, load, multiply, multiply_add, store
from evopuffer.jit import routine
from evopuffer.policy.network import Floats

Table = NDArray[np.int64]
# A table's columns. A layer's bias follows its weight, and its outputs follow its inputs on the sheet.
INPUTS, OUTPUTS, WEIGHT_START, INPUT_ROW, ACTIVATION = range(5)
LINEAR, TANH, RELU = range(3)

CHUNK = 256
"""Samples on a sheet at once: enough to amortize a tile, few enough to stay in the second-level cache."""

_CACHE_LINE = 16  # floats

# tanh(x) = x * P(x^2) / Q(x^2) on [-7.9, 7.9]: a minimax fit, good to float32's rounding.
_TANH_RANGE = 7.9
_P1, _P2, _P3, _P4 = 0.134528588, 0.00358164339, 2.20669448e-05, 1.54896385e-08
_Q1, _Q2, _Q3, _Q4 = 0.467861885, 0.026202339, 0.000342798445, 8.62372046e-07


@routine
def padded(samples: int) -> int:
    return (samples + COLUMN_TILE - 1) // COLUMN_TILE * COLUMN_TILE


@routine
def output_row(layers: Table) -> int:
    return layers[-1, INPUT_ROW] + layers[-1, INPUTS]


@routine
def unit_count(layers: Table) -> int:
    return output_row(layers) + layers[-1, OUTPUTS]


@routine
def new_sheet(rows: int, samples: int) -> tuple[Floats, int]:
    """A sheet and its stride, which is an odd number of cache lines so that rows spread over the cache."""
    stride = padded(min(samples, CHUNK)) | _CACHE_LINE
    room = np.zeros(rows * stride + _CACHE_LINE, np.float32)
    # It starts on a line, so that no vector lies across two.
    first = -np.int64(room.ctypes.data // room.itemsize) % _CACHE_LINE
    return room[first : first + rows * stride], stride


@routine
def forward(weights: Floats, layers: Table, sheet: Floats, stride: int, columns: int) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        matrix = Matrix(layer[WEIGHT_START], layer[OUTPUTS], layer[INPUTS], layer[INPUTS], 1)
        target = layer[INPUT_ROW] + layer[INPUTS]
        product(weights, matrix, _bias_start(layer), sheet, layer[INPUT_ROW], target, stride, columns)
        for start in range(target * stride, (target + layer[OUTPUTS]) * stride, stride):
            if layer[ACTIVATION] == TANH:
                for at in range(start, start + columns, LANES):
                    store(sheet, at, _tanh(load(sheet, at)))
            elif layer[ACTIVATION] == RELU:
                for at in range(start, start + columns, LANES):
                    store(sheet, at, simd.at_least(load(sheet, at), constant(0.0)))


@routine
def backward(weights: Floats, gradient: Floats, layers: Table, sheet: Floats, stride: int, columns: int) -> None:
    """Add to `gradient`, given the outputs' gradient `unit_count` rows below the outputs."""
    below = unit_count(layers)
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        start, inputs, outputs, row = layer[WEIGHT_START], layer[INPUTS], layer[OUTPUTS], layer[INPUT_ROW]
        source = below + row + inputs
        add_outer_products(gradient, Matrix(start, outputs, inputs, inputs, 1), sheet, source, row, stride, columns)
        add_row_sums(gradient, _bias_start(layer), outputs, sheet, source, stride, columns)
        if index == 0:
            break
        transposed = Matrix(start, inputs, outputs, 1, inputs)
        product(weights, transposed, -1, sheet, source, below + row, stride, columns)
        is_tanh = layers[index - 1, ACTIVATION] == TANH
        for first in range(row * stride, (row + inputs) * stride, stride):
            for at in range(first, first + columns, LANES):
                active, flowing = load(sheet, at), load(sheet, at + below * stride)
                if is_tanh:
                    flowing = multiply(flowing, simd.subtract(constant(1.0), multiply(active, active)))
                else:
                    flowing = simd.where_positive(active, flowing)
                store(sheet, at + below * stride, flowing)


@routine
def _bias_start(layer: Table) -> int:
    return layer[WEIGHT_START] + layer[INPUTS] * layer[OUTPUTS]


@routine
def _tanh(x: Any) -> Any:
    x = simd.at_most(simd.at_least(x, constant(-_TANH_RANGE)), constant(_TANH_RANGE))
    square = multiply(x, x)
    return simd.divide(multiply(x, _quartic(square, _P1, _P2, _P3, _P4)), _quartic(square, _Q1, _Q2, _Q3, _Q4))


@routine
def _quartic(x: Any, c1: float, c2: float, c3: float, c4: float) -> Any:
    value = multiply_add(x, constant(c4), constant(c3))
    value = multiply_add(x, value, constant(c2))
    value = multiply_add(x, value, constant(c1))
    return multiply_add(x, value, constant(1.0))
