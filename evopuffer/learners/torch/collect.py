"""The rollout loop for device envs. Its steps neither move data nor wait for the device.

At the end of a rollout, its rewards and endings come to the host. Observations and actions stay.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import CHOSEN, DROPPED, IDLE, Rows
from evopuffer.envs.device.adapter import DeviceBatch
from evopuffer.envs.device.env import DeviceBuffers, DeviceEnv
from evopuffer.envs.outputs import check_outputs
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import BufferGroup, VecEnv
from evopuffer.errors import EnvError
from evopuffer.learners.torch.graphs import Graphed, torch_settings
from evopuffer.learners.torch.learner import TorchLearner
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.network import StackInputs
from evopuffer.learners.torch.stack import Stack
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import LOG_STD, NO_RECURRENT_STATE
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.exploration import explorer_count
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rewards import Outcomes
from evopuffer.ppo.rollout import Trajectory
from evopuffer.ppo.time_limits import Observed

_BEFORE_A_STEP = ("observations", "pixels", "masks", "kinds", "recurrent_state")
# The observations of this many envs are enough to show whether an end can be seen coming.
_OBSERVED_ENVS = 64


class DeviceCollector(Collector):
    """The members act in the instance's first envs, each in a block of neighbouring ones."""

    @torch_settings()
    def __init__(self, vec_env: VecEnv, config: Config, batch: DeviceBatch, link: DeviceLink) -> None:
        super().__init__(vec_env, config)
        self.rollouts = {}
        (self._buffer_group,) = self.index_map.buffer_groups
        self._batch, self._link, self._head = batch, link, vec_env.agent_spec.first_codecs.head
        self._env: DeviceEnv | None = None
        self._buffers: DeviceBuffers | None = None
        self._learners: Sequence[object] = ()

        device, shape, self._horizon = link.device, self.index_map.rows.shape, config.ppo.horizon
        self._stored = DeviceBuffers.zeros(vec_env.buffers.shape, (self._horizon + 1, *shape), device)._asdict()
        """These are [T + 1, P, N, ...]. Entry t has what was known before step t, and that step's outcome."""
        self._stored |= {name: torch.zeros_like(self._stored["rewards"]) for name in ("log_probs", "values")}
        self._generator = torch.Generator(device)
        self._noise = torch.zeros(self._horizon, *shape, self._head.size, device=device)
        self._time = torch.zeros(1, dtype=torch.int64, device=device)
        self._recurrent_state = torch.zeros(*shape, *NO_RECURRENT_STATE, device=device)
        self._episode_steps = np.zeros(self.index_map.rows.size, np.int64)
        self._was_reset, self._is_inherited = np.zeros((2, self.index_map.rows.size), np.bool_)

    def reset_envs(self, seeds: Mapping[int, NDArray[np.int64]]) -> None:
        """A simulator resets all of its envs or none. A child plays its predecessor's episodes to their end."""
        for position in seeds:
            self.episodes.forget(position)
        self._forget(list(seeds), self.index_map.rows[list(seeds)].ravel())
        if len(seeds) == len(self.index_map.rows):
            self._reset(int(seeds[0][0]))

    def collect(self, policies: Mapping[str, BatchedPolicy], rngs: Sequence[np.random.Generator]) -> None:
        self._generator.manual_seed(int(rngs[0].integers(2**63)))
        if not self._env or self._env.user is not self:
            # An evaluation has used the instance.
            self._reset(int(rngs[0].integers(2**31)))
        if self._learners != policies[SINGLE_AGENT_GROUP].learners:
            self._build_steps(policies[SINGLE_AGENT_GROUP])
        self._begin()
        self._read_back(self._step_in_lockstep(0, self._horizon))

    def trajectory(self, group: str, position: int, start: int, stop: int) -> Trajectory:
        stored, columns = {name: tensor[:, position] for name, tensor in self._stored.items()}, self._columns(position)
        outcomes = self._outcomes
        terminated, ended, kinds = outcomes.terminated[:, columns], outcomes.ended[:, columns], self._kinds[:, columns]
        times, truncated = np.divmod(np.flatnonzero(ended & ~terminated & (kinds[:-1] < IDLE)), ended.shape[1])
        at = tuple(self._link.to_device(times, truncated))
        return Trajectory(
            observations=stored["observations"],
            masks=stored["masks"],
            kinds=kinds,
            actions=stored["actions"][:-1],
            log_probs=stored["log_probs"][:-1],
            rewards=outcomes.rewards[:, columns],
            terminated=terminated,
            ended=ended,
            values=stored["values"],
            recurrent_state=stored["recurrent_state"],
            planes=stored["pixels"],
            truncation_times=times,
            truncation_columns=truncated,
            final_observations=stored["final_observations"][at],
            final_planes=stored["final_pixels"][at],
        )

    def steps_taken(self, position: int) -> int:
        return int(np.count_nonzero(self._outcomes.kinds[:, self._columns(position)] < IDLE))

    @property
    def has_reward(self) -> bool:
        return bool(self._outcomes.rewards.any())

    @property
    def has_raw_rewards(self) -> bool:
        return not self.penalties

    def outcomes(self, group: str) -> Outcomes:
        return self._outcomes

    def observed(self, group: str, terminal: bool) -> Observed:
        envs = slice(_OBSERVED_ENVS)
        before, after = (
            self._link.to_host(self._stored[name].flatten(1, 2)[:-1, envs])
            for name in ("observations", "final_observations")
        )
        _, terminated, ended, kinds, *_ = self._outcomes
        is_real, is_last = kinds[:, envs] < IDLE, (ended & (terminated == terminal))[:, envs]
        return Observed.of(before, is_real, is_last, after[is_real & is_last & ~terminated[:, envs]])

    def sample_inputs(self, rows: int, images: int) -> dict[str, list[Inputs]]:
        width = self.index_map.rows.shape[1]
        count = min(images if self._vec_env.buffers.shape.pixel_bytes else rows, self._horizon * width)
        places = np.linspace(0, self._horizon * width - 1, count).astype(np.int64)
        times, columns = self._link.to_device(*np.divmod(places, width))
        names = "observations", "pixels", "recurrent_state"
        fields = [self._link.to_host(self._stored[name][times, :, columns].transpose(0, 1)) for name in names]
        return {SINGLE_AGENT_GROUP: [Inputs._make(own) for own in zip(*fields, strict=True)]}

    def _columns(self, position: int) -> slice:
        width = self.index_map.rows.shape[1]
        return slice(position * width, (position + 1) * width)

    def _reset(self, seed: int) -> None:
        def reset() -> None:
            self._env, buffers = self._batch.start(seed, self, self._buffers)
            if buffers is not self._buffers:
                self._buffers, self._learners = buffers, ()

        self._vec_env.watch(reset, self._buffer_group)
        self._recurrent_state.zero_()
        self._was_reset[:], self._is_inherited[:], self._episode_steps[:] = True, False, 0

    def _forget(self, positions: list[int], rows: Rows) -> None:
        self._is_inherited[rows] = True
        for position in positions:
            self._recurrent_state[position].zero_()

    @torch_settings()
    def _build_steps(self, policy: BatchedPolicy) -> None:
        assert self._buffers
        self._learners, shape = policy.learners, self.index_map.rows.shape
        self._stacks = [
            (self._link.tensor(positions[members]), partial(learner.normalize, members), stack)
            for learner, positions in zip(cast(list[TorchLearner], policy.learners), policy.positions, strict=True)
            for members, stack in learner.stacks
        ]
        # Selection may have changed which LSTM is the widest.
        state = self._recurrent_state.new_zeros((*shape, *policy.state_shape))
        if units := min(state.shape[-1], self._recurrent_state.shape[-1]):
            state[..., :units] = self._recurrent_state[..., :units]
        self._recurrent_state, self._stored["recurrent_state"] = (
            state,
            state.new_zeros((self._horizon + 1, *state.shape)),
        )
        self._live = {
            name: tensor[: shape[0] * shape[1]].unflatten(0, shape) for name, tensor in self._buffers._asdict().items()
        }
        self._live |= {"log_probs": state.new_zeros(shape), "values": state.new_zeros(shape), "recurrent_state": state}
        acted = [self._live[name] for name in ("actions", "log_probs", "values", "recurrent_state")]
        self._choose_actions = Graphed("acting", self._act_on_device, acted, self._link)
        # A step writes only one entry, so the check of its replay need not copy the whole rollout.
        self._store = Graphed("storing steps", self._record_on_device, [state, self._time], self._link)

    @torch_settings()
    def _begin(self) -> None:
        self._time.zero_()
        self._write(_BEFORE_A_STEP)
        # Minus the logarithm of an exponential variable is a Gumbel variable.
        self._noise[..., : self._head.logits].exponential_(generator=self._generator).log_().neg_()
        self._noise[..., self._head.logits :].normal_(generator=self._generator)
        correlations = self.noise_correlations[SINGLE_AGENT_GROUP]
        if self._head.dimensions and correlations.any():
            explorers = self._noise[:, :, -explorer_count(self.index_map.rows.shape[1]) :, self._head.logits :]
            kept, new = self._link.tensor(np.array([correlations, np.sqrt(1 - correlations**2)], np.float32))[
                ..., None, None
            ]
            for before, noise in pairwise(explorers):
                noise.mul_(new).addcmul_(kept, before)

    def _finish_step(self, buffer_group: BufferGroup, time: int) -> None:
        self._record(buffer_group.rows, time, None)
        self._clock.steps += len(buffer_group.rows)

    def _act(self, buffer_group: BufferGroup, time: int) -> None:
        self._choose_actions()

    def _step_envs(self, buffer_group: BufferGroup) -> None:
        assert self._env
        assert self._buffers
        step = partial(self._env.step, self._buffers, self._vec_env.buffers.shape.info_keys)
        self._vec_env.watch(step, buffer_group)

    def _record(self, rows: Rows, time: int, dropped: Rows | None) -> None:
        self._store()

    @torch_settings()
    def _act_on_device(self) -> Tensor:
        live, noise = self._live, self._noise.index_select(0, self._time)[0]
        for members, normalize, stack in self._stacks:
            pixels = live["pixels"][members] if stack.spec.images else None
            state = live["recurrent_state"][members].movedim(1, -1) if stack.spec.is_recurrent else None
            inputs = StackInputs(normalize(live["observations"][members]).mT, pixels, state)
            self._sample(stack, members, inputs, noise[members].mT)
        return live["log_probs"]

    def _sample(self, stack: Stack, members: Tensor, inputs: StackInputs, noise: Tensor) -> None:
        live, masks = self._live, self._live["masks"][members].mT
        outputs, values, state = stack.forward(inputs, runs_critic=not stack.spec.is_mlp)
        assert outputs is not None
        actions = stack.network.distribution.sample(outputs, stack.tensors.get(LOG_STD), masks, noise)
        live["actions"][members], live["log_probs"][members] = actions.mT, stack.log_probs(outputs, actions, masks)
        if values is not None:
            live["values"][members] = values
        if state is not None:
            live["recurrent_state"][members] = state.movedim(-1, 1)

    def _record_on_device(self) -> Tensor:
        self._write([name for name in self._live if name not in _BEFORE_A_STEP])
        if self._recurrent_state.numel():
            is_idle = self._stored["kinds"].index_select(0, self._time)[0] >= IDLE
            self._recurrent_state.masked_fill_((self._live["ended"] | is_idle)[..., None, None, None], 0)
        self._time += 1
        self._write(_BEFORE_A_STEP)
        return self._time

    def _write(self, names: Sequence[str]) -> None:
        for name in names:
            if self._live[name].numel():
                self._stored[name].index_copy_(0, self._time, self._live[name][None])

    @torch_settings()
    def _read_back(self, length: int) -> None:
        stored = self._stored
        stored["kinds"][length:-1] = IDLE
        if (faults := self._faults().flatten(1)).any():
            self._raise_fault(*faults.nonzero()[0].tolist())

        def on_host(tensor: Tensor) -> NDArray[Any]:
            return self._link.to_host(tensor.flatten(1, 2).clone())

        self._kinds = on_host(stored["kinds"])
        ended, terminated, log_probs = (on_host(stored[name][:-1]) for name in ("ended", "terminated", "log_probs"))
        rewards, info_values = (on_host(stored[name][:-1].double()) for name in ("rewards", "info_values"))
        kinds = self._kinds[:-1].copy()
        for column in np.flatnonzero(np.isinf(info_values).any((0, 1))):
            raise EnvError(f"info['{self._vec_env.buffers.shape.info_keys[column]}'] should be finite, and was inf")
        learned = rewards - self._penalties_of(info_values, ended, kinds) if self.penalties else rewards
        self._outcomes = Outcomes(learned, terminated, ended, kinds.copy(), log_probs, self._episode_steps)

        self.episodes.drop_unfinished(self._was_reset)
        self._was_reset[:] = False
        if self._is_inherited.any():
            for step_kinds, has_ended in zip(kinds, ended & (kinds < IDLE), strict=True):
                np.putmask(step_kinds, self._is_inherited, DROPPED)
                self._is_inherited &= ~has_ended
        self.episodes.add([scoring.values(rewards, info_values) for scoring in self._vec_env.scorings], ended, kinds)

    def _penalties_of(self, info_values: NDArray[Any], ended: NDArray[Any], kinds: NDArray[Any]) -> NDArray[Any]:
        assert self.penalties
        rows, is_real = self.index_map.rows.ravel(), kinds < IDLE
        self.penalties.forget(rows[self._was_reset])
        steps = zip(np.where(is_real[..., None], info_values, np.nan), ended & is_real, strict=True)
        return np.array([self.penalties.of_step(rows, *step) for step in steps])

    def _faults(self) -> Tensor:
        """Mark the entries, as [T + 1, P, N], that `check_outputs` would refuse."""
        stored = self._stored
        is_valid = stored["observations"].isfinite().all(3) & stored["rewards"].isfinite()
        is_valid &= stored["final_observations"].isfinite().all(3) | ~stored["ended"]
        if stored["masks"].shape[3]:
            for start, stop in pairwise(self._head.starts.tolist()):
                is_valid &= stored["masks"][..., start:stop].any(3) | (stored["kinds"] != CHOSEN)
        return ~is_valid

    def _raise_fault(self, time: int, column: int) -> None:
        """Copy the entry to the host's buffers, where it gets the same message as any other env's would."""
        buffers, rows = self._vec_env.buffers, self.index_map.rows.ravel()[column : column + 1]
        entry = {name: self._link.to_host(tensor[time].flatten(0, 1)[column]) for name, tensor in self._stored.items()}
        for name in ("observations", "masks", "kinds", "rewards"):
            getattr(buffers, name)[rows] = entry[name]
        buffers.final_observations[rows] = entry["final_observations"] if entry["ended"] else 0
        buffers.active[rows] = True
        check_outputs(rows, buffers, self._vec_env.agent_spec)
