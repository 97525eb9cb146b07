"""How a population acts: each island's learner runs its actors, and then all actions are sampled.

Shapes use P for members, T for time and N for a member's rows of the env buffers. A `row_map` is [P, N]: the member at
position p acts in the rows `row_map[p]`. The noise is drawn outside the learners, so they agree on every random draw.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import Buffers, Rows
from evopuffer.jit import kernel, routine
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import Floats
from evopuffer.ppo.learner import Learner
from evopuffer.ppo.objective import HALF_LOG_TWO_PI, log_tanh_derivative

Map = Callable[[Callable[[int], Floats], range], Iterable[Floats]]


class BatchedPolicy:
    """One agent group of several members, who may be in several learners."""

    def __init__(self, learners: Sequence[Learner], positions: Sequence[Sequence[int]], run_each: Map = map) -> None:
        """`positions[i]` are those of the members of `learners[i]`. `run_each` may run the learners on threads."""
        self.learners, self.positions, self._run_each = learners, [np.array(own) for own in positions], run_each
        self._order = np.argsort(np.concatenate(self.positions))
        self.head = learners[0].spec.head
        self.state_shape = tuple(map(max, zip(*(learner.spec.state_shape for learner in learners), strict=True)))
        """The shape that fits the state of every member."""
        self.has_history = any(learner.spec.history for learner in learners)
        self._are_mlps = all(learner.spec.is_mlp for learner in learners)

    def __len__(self) -> int:
        return len(self._order)

    def act(
        self,
        row_map: Rows,
        buffers: Buffers,
        recurrent_state: Floats,
        noise: Floats,
        log_probs: Floats,
        greedy: bool = False,
    ) -> Floats | None:
        """Write the actions, log-probabilities and next state of the rows. Only MLPs return no values."""
        inputs = Inputs(buffers.observations, buffers.pixels, recurrent_state)
        outputs, values, next_state = self.infer(row_map, inputs)
        if next_state is not None and next_state.size:
            recurrent_state[row_map] = next_state
        layout = self.head.starts, self.head.is_squashed
        sample_actions(row_map, outputs, *layout, buffers.masks, noise, greedy, buffers.actions, log_probs)
        if self.has_history:
            self.follow_history(row_map.ravel(), np.arange(len(row_map)).repeat(row_map.shape[1]), inputs, buffers)
        return values

    def infer(self, row_map: Rows, raw: Inputs) -> tuple[Floats, Floats | None, Floats | None]:
        """Return the actors' outputs. If any network has a trunk, also return values and the next recurrent state."""
        if len(self.learners) == 1:
            outputs = self._infer_island(0, row_map, raw)
        else:
            parts = self._run_each(
                lambda i: self._infer_island(i, row_map[self.positions[i]], raw), range(len(self.learners))
            )
            outputs = np.concatenate(list(parts))[self._order]
        if self._are_mlps:
            return outputs, None, None
        width, state_shape = self.head.output_size, (*row_map.shape, *raw.recurrent_state.shape[1:])
        # `sample_actions` reads only the actors' columns, and would be compiled again for a slice of them.
        return outputs, outputs[..., width], outputs[..., width + 1 :].reshape(state_shape)

    def follow_history(self, rows: Rows, positions: Rows, raw: Inputs, buffers: Buffers) -> None:
        """Once the members at `positions` have chosen in `rows`, restore held actions and advance the histories."""
        for learner, own in zip(self.learners, self.positions, strict=True):
            if history := learner.spec.history:
                at, state = rows[(positions[:, None] == own).any(axis=1)], raw.recurrent_state[:, 0, 0]
                actions, state[at, : history.state_size] = history.step(
                    raw.features[at], buffers.actions[at], state[at]
                )
                buffers.actions[at, : self.head.action_size] = actions

    def _infer_island(self, island: int, row_map: Rows, raw: Inputs) -> Floats:
        learner = self.learners[island]
        if history := learner.spec.history:
            rows = row_map.ravel()
            features = history.features(raw.features[rows], raw.recurrent_state[rows, 0, 0])
            outputs = learner.infer(np.arange(len(rows)).reshape(row_map.shape), raw._replace(features=features))
        else:
            outputs = learner.infer(row_map, raw)
        if self._are_mlps or not learner.spec.is_mlp:
            return outputs
        # Beside an island with an LSTM, an MLP gives a value that is not read, and its state as it was.
        state = raw.recurrent_state[row_map].reshape(*row_map.shape, -1)
        return np.concatenate([outputs, np.zeros_like(outputs[..., :1]), state], axis=2)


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
