"""Runs a stack's networks over stored steps, for their values and the log-probabilities of their actions."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.learners.torch.network import StackInputs
from evopuffer.learners.torch.samples import Estimates, Steps
from evopuffer.learners.torch.stack import Forward, Stack
from evopuffer.ppo.learner import UpdateOptions
from evopuffer.ppo.objective import Array
from evopuffer.ppo.rollout import Trajectory


class Estimator:
    """An entry is a place in the trajectory, counted as time * N + column. Results are [P, entries]."""

    def __init__(
        self, stack: Stack, trajectory: Trajectory, normalize: Callable[[Tensor], Tensor], options: UpdateOptions
    ) -> None:
        """`normalize` maps raw [n, features] to each member's."""
        self._stack, self._link, self._trajectory, self._options = stack, stack.link, trajectory, options
        self._columns = trajectory.kinds.shape[1]
        self._planes = trajectory.planes.reshape(trajectory.kinds.size, trajectory.planes.shape[2])
        self._features = normalize(trajectory.observations.flatten(0, 1))
        self._final_features = normalize(trajectory.final_observations)
        rewards = options.rules.rewards(trajectory.rewards, trajectory.ended)
        self._kinds, self._rewards, self._ended, self._goes_on = self._link.to_device(
            trajectory.kinds[:-1], rewards, trajectory.ended, np.pad(~trajectory.is_boundary, ((0, 1), (0, 0))).ravel()
        )

    def steps(self, columns: int, reward_scale: float) -> Steps:
        """Return the first columns of the trajectory."""
        stored, rewards = self._trajectory, (self._rewards / reward_scale).float()
        fields = stored.actions, stored.masks[:-1], self._kinds, stored.log_probs, rewards, self._ended
        actions, masks, kinds, log_probs, rewards, ended = (field[:, :columns] for field in fields)
        largest_reward = self._options.rules.rewards.limits.largest / reward_scale
        return Steps(actions, masks, kinds, log_probs, rewards, ended, largest_reward, self._pixels_at)

    def estimate(self, is_on_policy: bool) -> list[Estimates]:
        """Return each member's estimates. A member that has just taken all of the steps need not run its actor."""
        steps, spec = self._trajectory, self._stack.spec
        is_needed = steps.has_inputs
        if is_on_policy and not spec.is_mlp and not spec.is_recurrent:
            # A CNN is expensive, and its critic has already run wherever it acted.
            is_needed[:-1] &= ~steps.is_real
        return self._estimate(is_needed, runs_actor=not is_on_policy)

    def estimate_values(self) -> list[Estimates]:
        return self._estimate(self._trajectory.has_inputs, runs_actor=False)

    def _estimate(self, is_needed: NDArray[np.bool_], runs_actor: bool) -> list[Estimates]:
        """Where the networks do not run, the stored values and log-probabilities stand in for theirs."""
        stack, steps, link, columns = self._stack, self._trajectory, self._link, self._columns
        members, last_step = len(self._features), steps.rewards.size - 1
        values = steps.values.flatten().repeat(members, 1)
        log_probs = torch.nn.functional.pad(steps.log_probs.flatten(), (0, columns)).repeat(members, 1)
        # An LSTM starts from the first stored state, and computes the later ones anew, one time after another.
        states, states_after = values.new_zeros((2, members, is_needed.size + columns, *stack.spec.recurrent_shape))
        states[:, :columns] = steps.recurrent_state[0]
        (entries,) = link.tensor(is_needed).flatten().nonzero(as_tuple=True)
        counts = is_needed.sum(axis=1).tolist() if stack.spec.is_recurrent else [len(entries)]
        for wave in entries.split([count for count in counts if count]):
            for at in wave.split(stack.samples_at_once):
                outputs, found, state = self._run(self._features, self._planes, at, states[:, at], runs_actor)
                assert found is not None
                values[:, at] = found
                if outputs is not None:
                    taken = steps.actions.flatten(0, 1)[at.clamp(max=last_step)], steps.masks.flatten(0, 1)[at]
                    log_probs[:, at] = stack.log_probs(outputs, *(field.T.expand(members, -1, -1) for field in taken))
                if state is not None:
                    states_after[:, at] = state = state.movedim(-1, 1)
                    states[:, at + columns] = state * self._goes_on[at, None, None, None]

        next_values = torch.where(self._ended.flatten(), 0, values[:, columns:])
        if self._options.rules.bootstraps_truncation and len(steps.truncation_times):
            truncated = link.tensor(steps.truncation_times * columns + steps.truncation_columns)
            for at in torch.arange(len(truncated), device=link.device).split(stack.samples_at_once):
                state = states_after[:, truncated[at]]
                found = self._run(self._final_features, steps.final_planes, at, state, runs_actor=False).values
                assert found is not None
                next_values[:, truncated[at]] = found
        fields = self._features, states, log_probs, values, next_values
        return [
            Estimates._make(field[p, : last_step + 1].unflatten(0, steps.rewards.shape) for field in fields)
            for p in range(members)
        ]

    def _run(self, features: Tensor, planes: Array, at: Tensor, states: Tensor, runs_actor: bool) -> Forward:
        spec, pixels = self._stack.spec, None
        if spec.images:
            pixels = self._pixels(planes, at).expand(len(features), -1, -1)
        inputs = StackInputs(features[:, at].mT, pixels, states.movedim(1, -1) if spec.is_recurrent else None)
        return self._stack.forward(inputs, runs_actor)

    def _pixels_at(self, times: Tensor, columns: Tensor) -> Tensor:
        return self._pixels(self._planes, times * self._columns + columns)

    def _pixels(self, planes: Array, at: Tensor) -> Tensor:
        if isinstance(planes, Tensor):
            return planes[at]
        return self._link.tensor(self._options.frames.decode(planes[self._link.to_host(at)]))
