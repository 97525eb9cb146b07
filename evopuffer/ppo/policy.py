"""How a population acts: observations are normalized, an engine runs the actors, and actions are sampled.

Shapes use P for members, T for time and N for a member's rows of the env buffers. A `row_map` is [P, N]: the member at
position p acts in the rows `row_map[p]`. All noise is drawn outside the engines, so they agree on every random draw.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import Buffers, Rows
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.jit import kernel, routine
from evopuffer.learners.fused.engine import FusedEngine
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Member
from evopuffer.networks.normalizer import RunningMean, Scaler
from evopuffer.networks.spec import Floats, Shape
from evopuffer.ppo.objective import HALF_LOG_TWO_PI, Engine, log_tanh_derivative
from evopuffer.ppo.outliers import with_observations
from evopuffer.ppo.rewards import ReturnRules


class BatchedPolicy:
    """One agent group of several members. The engine holds their networks, and this object holds their normalizers."""

    def __init__(self, engine: Engine, members: Sequence[Member], group: str = SINGLE_AGENT_GROUP) -> None:
        models = [member.models[group] for member in members]
        self.engine = engine
        self.members = members
        self.diverged = [member.diverged for member in members]
        self.observation_moments = [model.observation_moments for model in models]
        self.return_moments = [model.return_moments for model in models]
        self.return_rules = ReturnRules()
        self.explained_variances = [RunningMean() for _ in members]
        self.spec = max((model.network.spec for model in models), key=lambda spec: spec.recurrent_shape)
        """The spec with the largest recurrent state. All members have the same inputs, head and kinds of layers."""
        self.head = self.spec.head
        self.refresh_scalers()
        engine.load([model.network for model in models])

    def __len__(self) -> int:
        return len(self.members)

    def act(
        self,
        row_map: Rows,
        buffers: Buffers,
        recurrent_state: Floats,
        noise: Floats,
        log_probs: Floats,
        greedy: bool = False,
    ) -> Floats | None:
        """Write the actions, log-probabilities and next recurrent state of the rows. Only an MLP returns no values."""
        inputs = Inputs(buffers.observations, buffers.pixels, recurrent_state)
        outputs, values, next_state = self.infer(row_map, inputs)
        if self.spec.is_recurrent:
            recurrent_state[row_map] = next_state
        layout = self.head.starts, self.head.is_squashed
        sample_actions(row_map, outputs, *layout, buffers.masks, noise, greedy, buffers.actions, log_probs)
        return values

    def infer(self, row_map: Rows, raw: Inputs) -> tuple[Floats, Floats | None, Floats | None]:
        """Return the actors' outputs. A network with a trunk also returns its values and its next recurrent state."""
        features = normalize_rows(row_map, raw.features, *self.scaling)
        if self.spec.is_mlp:
            return self.engine.infer(features), None, None
        recurrent_state = raw.recurrent_state[row_map]
        outputs = self.engine.infer(features, raw.pixels[row_map], recurrent_state)
        _, values, next_state = self._split(outputs, recurrent_state.shape)
        # `sample_actions` reads only the actors' columns, and would be compiled again for a slice of them.
        return outputs, values, next_state

    def infer_each(self, inputs: Mapping[int, Inputs]) -> dict[int, tuple[Floats, Floats, Floats]]:
        """Return `infer`'s results for some networks with a trunk, given any number of raw inputs for each."""
        if isinstance(self.engine, FusedEngine):
            no_steps = {p: np.zeros((0, len(raw.features)), bool) for p, raw in inputs.items()}
            return {p: self.unroll(p, raw.features, raw.recurrent_state, no_steps[p]) for p, raw in inputs.items()}
        counts = np.array([len(inputs[p].features) if p in inputs else 0 for p in range(len(self))])
        # Every member gets as many rows as the one with the most. The results of the surplus are dropped.
        row_map = ((counts.cumsum() - counts)[:, None] + np.arange(counts.max())) % counts.sum()
        joined = Inputs._make(map(np.concatenate, zip(*(inputs[p] for p in sorted(inputs)), strict=True)))
        outputs, values, next_state = self.infer(row_map, joined)
        assert values is not None
        assert next_state is not None
        return {p: (outputs[p, : counts[p]], values[p, : counts[p]], next_state[p, : counts[p]]) for p in inputs}

    def unroll(
        self, position: int, observations: Floats, states: Floats, resets: NDArray[np.bool_]
    ) -> tuple[Floats, Floats, Floats]:
        """Return `infer`'s results for one member's steps in order of time, from the fused engine."""
        assert isinstance(self.engine, FusedEngine)
        outputs = self.engine.unroll(position, self.normalize(position, observations), states, resets)
        return self._split(outputs, states.shape)

    def normalize(self, position: int, observations: Floats) -> Floats:
        scaling = (array[position : position + 1] for array in self.scaling)
        return normalize_rows(np.arange(len(observations))[None], observations, *scaling)[0]

    def add_observations(self, position: int, observations: Floats, is_counted: NDArray[np.bool_]) -> None:
        """Update a member's normalizer. It takes effect at `refresh_scalers`."""
        if moments := self.observation_moments[position]:
            self.observation_moments[position] = with_observations(moments, observations, is_counted)

    def refresh_scalers(self) -> None:
        scalers = [Scaler.of(moments, self.spec.row_size) for moments in self.observation_moments]
        shift, scale, clips = (np.array(column, np.float32) for column in zip(*scalers, strict=True))
        self.scaling = shift, scale, clips

    def _split(self, outputs: Floats, state_shape: Shape) -> tuple[Floats, Floats, Floats]:
        """Split what an engine returns for networks with a trunk into actor outputs, values and next states."""
        width = self.head.output_size
        return outputs[..., :width], outputs[..., width], outputs[..., width + 1 :].reshape(state_shape)


def load_policies(engines: Mapping[str, Engine], members: Sequence[Member]) -> dict[str, BatchedPolicy]:
    return {group: BatchedPolicy(engine, members, group) for group, engine in engines.items()}


@kernel
def normalize_rows(row_map: Rows, observations: Floats, shift: Floats, scale: Floats, clips: Floats) -> Floats:
    """Return each member's rows as [P, N, features], as its own `Scaler` would."""
    features = np.empty((row_map.shape[0], row_map.shape[1], shift.shape[1]), np.float32)
    for p in range(row_map.shape[0]):
        near, middle, far = clips[p, 0, 0], clips[p, 1, 0], clips[p, 2, 0]
        near_weight, middle_weight, far_weight = clips[p, 0, 1], clips[p, 1, 1], clips[p, 2, 1]
        for n in range(row_map.shape[1]):
            for i in range(shift.shape[1]):
                z = (observations[row_map[p, n], i] - shift[p, i]) * scale[p, i]
                features[p, n, i] = (
                    near_weight * min(max(z, -near), near)
                    + middle_weight * min(max(z, -middle), middle)
                    + far_weight * min(max(z, -far), far)
                )
    return features


@kernel
def sample_actions(
    row_map: Rows,
    outputs: Floats,
    starts: NDArray[np.int64],
    is_squashed: NDArray[np.bool_],
    masks: NDArray[np.bool_],
    noise: Floats,
    greedy: bool,
    actions: Floats,
    log_probs: Floats,
) -> None:
    """Sample from independent categoricals and a diagonal Gaussian, laid out as in `Head`.

    The noise is uniform for a categorical and standard normal for a Gaussian. `masks` may have no columns.
    """
    weights, parts, masked = np.empty(starts[-1]), len(starts) - 1, masks.shape[1] > 0
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            row, log_prob = row_map[p, n], 0.0
            for part in range(parts):
                best = -1
                for i in range(starts[part], starts[part + 1]):
                    if (not masked or masks[row, i]) and (best < 0 or outputs[p, n, i] > outputs[p, n, best]):
                        best = i
                if best < 0:
                    # The env ignores this action. In any other row, an empty mask has already raised an error.
                    actions[row, part] = 0
                    continue
                total = 0.0
                for i in range(starts[part], starts[part + 1]):
                    is_legal = not masked or masks[row, i]
                    weights[i] = math.exp(outputs[p, n, i] - outputs[p, n, best]) if is_legal else 0.0
                    total += weights[i]
                choice = best if greedy else _inverse_cdf(weights, starts, part, noise[row, part] * total, best)
                actions[row, part] = choice - starts[part]
                log_prob += outputs[p, n, choice] - outputs[p, n, best] - math.log(total)
            for i in range(len(is_squashed)):
                mean, log_std = outputs[p, n, starts[-1] + i], outputs[p, n, starts[-1] + len(is_squashed) + i]
                z = 0.0 if greedy else noise[row, parts + i]
                actions[row, parts + i] = mean + z * math.exp(log_std)
                log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
                if is_squashed[i]:
                    log_prob -= log_tanh_derivative(actions[row, parts + i])
                if not math.isfinite(actions[row, parts + i]):
                    # A diverged member must not poison its envs. The NaN is found by its next update.
                    actions[row, parts + i], log_prob = 0.0, math.nan
            log_probs[row] = log_prob


@routine
def _inverse_cdf(weights: NDArray[np.float64], starts: NDArray[np.int64], part: int, mass: float, fallback: int) -> int:
    for i in range(starts[part], starts[part + 1]):
        mass -= weights[i]
        if mass < 0:
            return i
    return fallback
