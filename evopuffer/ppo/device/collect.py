"""The rollout loop for device envs. It neither moves data nor waits for the device, until `read_back`."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.config.schema import Config
from evopuffer.envs.buffers import CHOSEN, DROPPED, IDLE, Rows
from evopuffer.envs.device.adapter import DeviceBatch
from evopuffer.envs.device.env import DeviceBuffers, DeviceEnv
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.validation import check_outputs
from evopuffer.envs.vec_env import BufferGroup, VecEnv
from evopuffer.errors import EnvError
from evopuffer.learners.torch.graphs import GraphedStep, engine_settings
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import NO_RECURRENT_STATE
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.device.policy import BucketPolicy
from evopuffer.ppo.device.rollout import linear_recurrence, resized_state
from evopuffer.ppo.device.update import DevicePPO
from evopuffer.ppo.exploration import explorer_count
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rewards import Outcomes
from evopuffer.ppo.time_limits import Observed

_BEFORE_A_STEP = ("observations", "pixels", "masks", "kinds", "recurrent_state")
# The observations of this many envs are enough to show whether an end can be seen coming.
_OBSERVED_ENVS = 64


class DeviceCollector(Collector):
    """The members act in the instance's first envs, each in a block of neighbouring ones."""

    @engine_settings()
    def __init__(self, vec_env: VecEnv, config: Config, ppo: DevicePPO) -> None:
        super().__init__(vec_env, len(ppo.rollout.own_positions), config)
        self.rollouts = {}
        self._ppo, self._rollout, self._link = ppo, ppo.rollout, ppo.rollout.link
        (self._buffer_group,) = self.index_map.buffer_groups
        batch = vec_env.batch_in_process(self._buffer_group)
        assert isinstance(batch, DeviceBatch)
        self._batch, self._head = batch, vec_env.agent_spec.first_codecs.head
        self._env: DeviceEnv | None = None
        self._buffers: DeviceBuffers | None = None
        self._acting: list[BucketPolicy] | None = None

        device, shape = self._link.device, self.index_map.rows.shape
        self._generator = torch.Generator(device)
        self._noise = torch.zeros(shape[0], self._rollout.horizon, shape[1], self._head.size, device=device)
        self._time = torch.zeros(1, dtype=torch.int64, device=device)
        self._log_probs = torch.zeros(shape, device=device)
        self._recurrent_state = torch.zeros(*shape, *NO_RECURRENT_STATE, device=device)
        self._is_unread = False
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
        if self._acting is not self._ppo.policies:
            self._build_steps()
        self._noise[..., : self._head.logits].exponential_(generator=self._generator)
        self._noise[..., self._head.logits :].normal_(generator=self._generator)
        self._begin()
        length = self._step_in_lockstep(0, self._rollout.horizon)
        self._rollout.newest("kinds")[length:-1].fill_(IDLE)
        self._is_unread = True

    @engine_settings()
    def read_back(self) -> None:
        if not self._is_unread:
            return
        self._is_unread = False
        rollout = self._rollout
        parts = [self._faults(), *map(rollout.newest, ("rewards", "ended", "kinds", "terminated", "log_probs"))]
        packed = self._link.to_host(
            torch.stack([field.float() for field in (*parts, *rollout.newest("info_values").unbind(2))])
        )
        if packed[0].any():
            self._raise_fault(*np.argwhere(packed[0])[0])
        rewards, ended, kinds = packed[1, :-1].astype(np.float64), packed[2, :-1] != 0, packed[3, :-1].astype(np.uint8)
        info_values = np.moveaxis(packed[6:, :-1], 0, 2).astype(np.float64)
        for column in np.flatnonzero(np.isinf(info_values).any((0, 1))):
            raise EnvError(f"info['{self._vec_env.buffers.shape.info_keys[column]}'] should be finite, and was inf")
        self._steps_taken = (kinds < IDLE).sum(0).reshape(self.index_map.rows.shape).sum(1)
        terminated, log_probs = packed[4, :-1] != 0, packed[5, :-1]
        self._outcomes = Outcomes(rewards, terminated, ended, kinds.copy(), log_probs, self._episode_steps)

        self.episodes.drop_unfinished(self._was_reset)
        self._was_reset[:] = False
        if self._is_inherited.any():
            ends_so_far = (ended & (kinds < IDLE)).cumsum(0)
            kinds[(ends_so_far <= ended) & self._is_inherited] = DROPPED
            self._is_inherited &= ends_so_far[-1] == 0
        self.episodes.add([scoring.values(rewards, info_values) for scoring in self._vec_env.scorings], ended, kinds)

    def steps_taken(self, position: int) -> int:
        return int(self._steps_taken[position])

    @property
    def has_reward(self) -> bool:
        return bool(self._outcomes.rewards.any())

    def outcomes(self, group: str) -> Outcomes:
        return self._outcomes

    @engine_settings()
    def observed(self, group: str, terminal: bool) -> Observed:
        envs = slice(_OBSERVED_ENVS)
        before, after = (
            self._link.to_host(self._rollout.newest(name)[:-1, envs]) for name in ("observations", "final_observations")
        )
        _, terminated, ended, kinds, *_ = self._outcomes
        is_real, is_last = kinds[:, envs] < IDLE, (ended & (terminated == terminal))[:, envs]
        return Observed.of(before, is_real, is_last, after[is_real & is_last & ~terminated[:, envs]])

    @engine_settings()
    def sample_inputs(self, rows: int, images: int) -> dict[str, list[Inputs]]:
        rollout, members = self._rollout, len(self.index_map.rows)
        size = rollout.horizon * rollout.width
        count = min(images if self._vec_env.buffers.shape.pixel_bytes else rows, size)
        times, columns = np.divmod(np.linspace(0, size - 1, count).astype(np.int64), rollout.width)
        (places,) = self._link.to_device(
            times * rollout.columns + columns + rollout.width * np.array(rollout.own_positions)[:, None]
        )
        names = "observations", "pixels", "recurrent_state"
        fields = [self._link.to_host(rollout.take(name, places)) for name in names]
        return {SINGLE_AGENT_GROUP: [Inputs(*(field[p].copy() for field in fields)) for p in range(members)]}

    def _reset(self, seed: int) -> None:
        def reset() -> None:
            self._env, buffers = self._batch.start(seed, self, self._buffers)
            if buffers is not self._buffers:
                self._buffers, self._acting = buffers, None

        self._vec_env.watch(reset, self._buffer_group)
        self._recurrent_state.zero_()
        self._ppo.carried.discounted_returns.zero_()
        self._was_reset[:], self._is_inherited[:], self._episode_steps[:] = True, False, 0

    def _forget(self, positions: list[int], rows: Rows) -> None:
        self._is_inherited[rows] = True
        for position in positions:
            self._recurrent_state[position].zero_()

    @engine_settings()
    def _build_steps(self) -> None:
        assert self._buffers
        self._acting, shape = self._ppo.policies, self.index_map.rows.shape
        self._recurrent_state = resized_state(self._recurrent_state, self._acting[0].spec.recurrent_shape)
        self._live = {
            name: tensor[: shape[0] * shape[1]].unflatten(0, shape) for name, tensor in self._buffers._asdict().items()
        }
        self._live |= {"log_probs": self._log_probs, "recurrent_state": self._recurrent_state}
        acted = [self._live["actions"], self._log_probs, self._recurrent_state]
        stored = [self._time, *self._rollout.tensors.values()]
        self._begin = GraphedStep("storing steps", self._begin_on_device, [self._noise, *stored])
        self._choose_actions = GraphedStep("acting", self._act_on_device, acted)
        self._store = GraphedStep("storing steps", self._record_on_device, [self._recurrent_state, *stored])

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

    def _begin_on_device(self) -> None:
        self._rollout.shift()
        self._time.zero_()
        self._write(_BEFORE_A_STEP)
        # Minus the logarithm of an exponential variable is a Gumbel variable.
        self._noise[..., : self._head.logits].log_().neg_()
        if self._head.dimensions:
            explorers = self._noise[:, :, -explorer_count(self._rollout.width) :, self._head.logits :]
            correlations = self._ppo.carried.noise_correlations[:, None, None, None]
            innovations = explorers[:, 1:] * (1 - correlations.square()).sqrt()
            if self._rollout.horizon > 1:
                explorers[:, 1:] = linear_recurrence(innovations, correlations.expand_as(innovations), explorers[:, 0])

    def _act_on_device(self) -> None:
        live, noise = self._live, self._noise.index_select(1, self._time)[:, 0]
        for policy in self._ppo.policies:
            members = policy.members
            pixels = live["pixels"][members] if policy.spec.images else None
            state = live["recurrent_state"][members] if policy.spec.is_recurrent else None
            inputs = policy.inputs(live["observations"][members], pixels, state)
            actions, log_probs, forward = policy.act(inputs, live["masks"][members], noise[members])
            live["actions"][members], live["log_probs"][members] = actions, log_probs
            if forward.recurrent_state is not None:
                live["recurrent_state"][members] = forward.recurrent_state.movedim(-1, 1)

    def _record_on_device(self) -> None:
        self._write([name for name in self._live if name not in _BEFORE_A_STEP])
        if self._recurrent_state.numel():
            kinds = self._rollout.newest("kinds").index_select(0, self._time).view_as(self._live["kinds"])
            self._recurrent_state.masked_fill_((self._live["ended"] | (kinds >= IDLE))[..., None, None, None], 0)
        self._time += 1
        self._write(_BEFORE_A_STEP)

    def _write(self, names: Sequence[str]) -> None:
        for name in names:
            if self._live[name].numel():
                self._rollout.newest(name).index_copy_(0, self._time, self._live[name].flatten(0, 1)[None])

    def _faults(self) -> Tensor:
        """Mark the entries, as [T + 1, envs], that `check_outputs` would refuse."""
        newest = self._rollout.newest
        is_valid = newest("observations").isfinite().all(2) & newest("rewards").isfinite()
        is_valid &= newest("final_observations").isfinite().all(2) | ~newest("ended")
        for start, stop in pairwise(self._head.starts.tolist()) if newest("masks").shape[2] else ():
            is_valid &= newest("masks")[..., start:stop].any(2) | (newest("kinds") != CHOSEN)
        return ~is_valid

    def _raise_fault(self, time: int, column: int) -> None:
        """Copy the entry to the host's buffers, where it gets the same message as any other env's would."""
        buffers, rows = self._vec_env.buffers, self.index_map.rows.ravel()[column : column + 1]
        entry = {name: array[time, column] for name, array in self._rollout.read().items()}
        for name in ("observations", "masks", "kinds", "rewards"):
            getattr(buffers, name)[rows] = entry[name]
        buffers.final_observations[rows] = entry["final_observations"] if entry["ended"] else 0
        buffers.active[rows] = True
        check_outputs(rows, buffers, self._vec_env.agent_spec)
