"""Where a network's tensors lie in the fused engine's flat arrays, and its units in a workspace."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import round_up_to_multiple
from evopuffer.learners.fused import lstm, mlp
from evopuffer.learners.fused.products import CACHE_LINE
from evopuffer.networks.spec import LOG_STD, LSTM_GATES, PARTS, NetworkSpec, Part, bias_name, weight_name

# These index `Layout.spans`. All that the actor reads comes first, so that two threads can each own one end.
LOG_STD_START, CRITIC_START, CRITIC_MLP_START, SIZE = range(4)


class Layout:
    def __init__(self, spec: NetworkSpec) -> None:
        self.spec, self._size = spec, 0
        self._places: dict[str, NDArray[np.int64]] = {}
        trunk = spec.trunk
        prefixes, units = (trunk.prefixes, trunk.lstm) if trunk else ((), 0)
        starts = [self._add_lstm(prefix, units) for prefix in prefixes[: bool(units)]]
        self._add(*([f"{prefixes[0]}.latent.weight", f"{prefixes[0]}.latent.bias"] if trunk and trunk.latent else []))
        self._add_mlp("actor")
        log_std_start = self._add(*[LOG_STD] * bool(spec.head.dimensions))
        critic_start = self._size = round_up_to_multiple(self._size, CACHE_LINE)
        starts += [self._add_lstm(prefix, units) for prefix in prefixes[1:]]
        critic_mlp_start = self._add_mlp("critic")
        self.size = round_up_to_multiple(self._size, CACHE_LINE)
        self.spans = np.array([log_std_start, critic_start, critic_mlp_start, self.size])
        width, _, stride = lstm.matrix_shape(spec.inputs, units)
        starts = starts or [0]
        self.trunk = np.array([spec.inputs, spec.critic_only_inputs, units, width, stride, starts[0], starts[-1]])
        self.tables = {part: self._table(part) for part in PARTS}

    def flatten(self, tensors: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        flat = np.zeros(self.size, next(iter(tensors.values())).dtype)
        for name, places in self._places.items():
            flat[places] = tensors[name]
        return flat

    def unflatten(self, flat: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {name: flat[self._places[name]] for name in self.spec.shapes()}

    def _add(self, *names: str) -> int:
        start, shapes = self._size, self.spec.shapes()
        for name in names:
            self._places[name] = self._size + np.arange(math.prod(shapes[name])).reshape(shapes[name])
            self._size += self._places[name].size
        return start

    def _add_mlp(self, part: Part) -> int:
        layers = range(len(self.spec.layers(part)))
        return self._add(*(name(part, layer) for layer in layers for name in (weight_name, bias_name)))

    def _add_lstm(self, prefix: str, units: int) -> int:
        start, (width, rows, stride) = self._size, lstm.matrix_shape(self.spec.inputs, units)
        columns = start + width * np.arange(LSTM_GATES)[:, None] + np.arange(units)
        self._places[f"{prefix}.lstm.hidden.weight"] = columns[..., None] + stride * np.arange(units)
        self._places[f"{prefix}.lstm.input.weight"] = columns[..., None] + stride * np.arange(width, rows - 1)
        self._places[f"{prefix}.lstm.bias"] = columns + stride * (rows - 1)
        self._size += rows * stride
        return start

    def _table(self, part: Part) -> mlp.Table:
        """A workspace starts with the features. A trunk adds the critic-only inputs again, and then its outputs."""
        spec, trunk, table = self.spec, self.spec.trunk, []
        row = spec.row_size if trunk else 0
        critic_only = spec.critic_only_inputs
        if trunk and trunk.latent:
            # A shared layer is simply the first of both MLPs. It is thin, so running it twice costs little.
            start = self._places[f"{trunk.prefixes[0]}.latent.weight"].flat[0]
            table.append([spec.inputs, trunk.latent, start, critic_only, row + critic_only, mlp.RELU])
        # The actor's rows start after the critic-only inputs, so its layers never overwrite them.
        row += critic_only if part == "actor" else 0
        for layer, (inputs, outputs) in enumerate(spec.layers(part)):
            activation = mlp.ACTIVATION_CODES[spec.activation] if layer < len(spec.hidden(part)) else mlp.LINEAR
            table.append(
                [inputs, outputs, self._places[weight_name(part, layer)].flat[0], row, row + inputs, activation]
            )
            row += inputs
        return np.array(table)


layout_of = lru_cache(32)(Layout)
