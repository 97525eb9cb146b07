"""The torch learner: PPO for any network, on any device. ppo/learner.py lists the steps of an update."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from evopuffer.envs.buffers import Rows
from evopuffer.learners.threads import Threads
from evopuffer.learners.torch.estimates import Estimator
from evopuffer.learners.torch.graphs import torch_settings
from evopuffer.learners.torch.samples import Estimates, Experience
from evopuffer.learners.torch.stack import Stack, StackOptions
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Model
from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.frames import FrameStore
from evopuffer.ppo.learner import Learner, UpdateOptions
from evopuffer.ppo.normalizers import Normalizers, normalize_rows, observed_columns
from evopuffer.ppo.objective import Array, Update
from evopuffer.ppo.rollout import Trajectory, side_by_side, with_newest

Result = TypeVar("Result")

_TENSOR_FIELDS = ("observations", "masks", "actions", "log_probs", "values", "recurrent_state", "final_observations")


class TorchLearner(Learner):
    def __init__(
        self, spec: NetworkSpec, members: int, options: StackOptions, threads: Threads, torch_threads: int
    ) -> None:
        """Each stack runs as a job on `threads`, and PyTorch has `torch_threads` threads within a job."""
        self.spec, self.normalizers, self.rollouts = spec, Normalizers(), []
        self._link, self._threads, self._torch_threads = options.link, threads, torch_threads
        parts = [slice(p, p + 1) for p in range(members)] if _needs_own_stack(spec, options) else [slice(0, members)]
        self.stacks = [(part, Stack(spec, part.stop - part.start, options)) for part in parts]
        """Each stack, after the slice of the members that it holds."""
        self._scaling: list[Tensor] = []
        self._stack_options = options

    def load(self, models: Sequence[Model]) -> None:
        self._loaded = [model.network for model in models]
        for members, stack in self.stacks:
            stack.load(self._loaded[members])
        self._magnets: dict[Stack, Stack] = {}
        self.normalizers.load(models)
        self._send_scaling()
        self.diverged = [False] * len(models)

    def models(self) -> list[Model]:
        return self.normalizers.models([network for _, stack in self.stacks for network in stack.unload()])

    def infer(self, row_map: Rows, raw: Inputs) -> Floats:
        arrays: list[Array] = [normalize_rows(row_map, raw.features, *self.normalizers.scaling)]
        arrays += [] if self.spec.is_mlp else [raw.pixels[row_map], raw.recurrent_state[row_map]]

        def infer(members: slice, stack: Stack) -> Floats:
            return self._link.to_host(stack.infer(*self._link.to_device(*(array[members] for array in arrays))))

        return np.concatenate(self._for_each_stack(infer))

    def normalize(self, members: slice, observations: Tensor) -> Tensor:
        """Map raw [n, features] or [P, n, features] to the features of these members, as their Scalers would."""
        shift, scale, clips = (tensor[members] for tensor in self._scaling)
        standardized = (observations - shift[:, None]).mul_(scale[:, None])
        features = torch.zeros_like(standardized)
        for limit, weight in clips[..., None, None].permute(1, 2, 0, 3, 4):
            features.addcmul_(standardized.clamp(-limit, limit), weight)
        return features

    @torch_settings()
    def update(self, trajectories: Sequence[Trajectory], options: UpdateOptions) -> list[Update]:
        newest = side_by_side([self._on_device(part, options.frames) for part in trajectories], _concatenate)
        reused = max(config.reused_rollouts(self.spec.is_mlp) for config in options.configs)
        self.rollouts = with_newest(self.rollouts, newest, reused)
        if not newest.is_real.any():
            return [Update() for _ in options.configs]
        if not self._magnets and any(config.magnet_coef for config in options.configs):
            for members, stack in self.stacks:
                self._magnets[stack] = Stack(self.spec, members.stop - members.start, self._stack_options)
                self._magnets[stack].load(self._loaded[members])
        is_on_policy = len(self.rollouts) == len(trajectories) == 1
        costs = [options.configs[members.start].passes(self.spec.is_mlp) for members, _ in self.stacks]
        by_stack = self._for_each_stack(partial(self._update_stack, options, is_on_policy), costs)

        if not options.freezes_actors:
            columns = observed_columns(newest)
            observations = self._link.to_host(newest.observations[:-1, columns])
            for p in range(len(options.configs)):
                self.normalizers.add_observations(p, observations, newest.is_real[:, columns])
            self._send_scaling()
        return [update for updates in by_stack for update in updates]

    def _update_stack(self, options: UpdateOptions, is_on_policy: bool, members: slice, stack: Stack) -> list[Update]:
        configs, is_mlp, newest = options.configs[members], self.spec.is_mlp, self.rollouts[0]
        most_reused = max(config.reused_rollouts(is_mlp) for config in configs)
        trajectory = side_by_side(self.rollouts[: 1 + most_reused], _concatenate) if most_reused else newest
        estimator = Estimator(stack, trajectory, partial(self.normalize, members), options)

        magnets: Sequence[Estimates | None] = [None] * len(configs)
        if stack in self._magnets:
            magnet = Estimator(self._magnets[stack], trajectory, partial(self.normalize, members), options)
            magnets = magnet.estimate(is_on_policy=False)

        experiences = {}
        for p, estimates in enumerate(estimator.estimate(is_on_policy), members.start):
            config = options.configs[p]
            reward_scale = self.normalizers.add_returns(p, newest, options.rules, config.gamma)
            steps = estimator.steps((1 + config.reused_rollouts(is_mlp)) * newest.kinds.shape[1], reward_scale)
            experiences[p] = Experience(
                steps, estimates, is_on_policy, config, options.progress, options.rngs[p], magnets[p - members.start]
            )
            self.diverged[p] |= experiences[p].has_diverged

        critic_epochs = [config.critic_epochs_for(is_mlp) for config in configs]
        if any(critic_epochs):
            self._train(stack, experiences, critic_epochs, is_critic_only=True)
            for experience, estimates in zip(experiences.values(), estimator.estimate_values(), strict=True):
                experience.take_values(estimates)
        return self._train(stack, experiences, [config.epochs for config in configs], options.freezes_actors)

    def _train(
        self, stack: Stack, experiences: Mapping[int, Experience], epochs: Sequence[int], is_critic_only: bool
    ) -> list[Update]:
        batches = [
            experience.batch(count) if count and experience.kept_fraction and not self.diverged[p] else None
            for (p, experience), count in zip(experiences.items(), epochs, strict=True)
        ]
        updates = []
        for (p, own), update in zip(experiences.items(), stack.train(batches, is_critic_only), strict=True):
            self.diverged[p] |= update.diverged
            updates.append(replace(update, explained_variance=own.explained_variance, kept_fraction=own.kept_fraction))
        return updates

    def _on_device(self, trajectory: Trajectory, frames: FrameStore) -> Trajectory:
        fields = {name: getattr(trajectory, name) for name in _TENSOR_FIELDS}
        if isinstance(trajectory.planes, Tensor) or trajectory.planes.dtype == np.uint8:
            fields |= {"planes": trajectory.planes, "final_planes": trajectory.final_planes}
        elif self._link.device.type != "cpu" and not frames.compresses:
            # Planes take less memory than pixels, but a GPU would have to wait for those of every minibatch.
            pixels = np.zeros((*trajectory.kinds.shape, frames.row_bytes), np.uint8)
            pixels[trajectory.has_inputs] = frames.decode(trajectory.planes[trajectory.has_inputs])
            fields |= {"planes": pixels, "final_planes": frames.decode(trajectory.final_planes)}
        tensors: dict[str, Array] = {name: self._link.tensor(array) for name, array in fields.items()}
        return trajectory._replace(**tensors)

    def _send_scaling(self) -> None:
        """The tensors keep their memory, so that a captured step follows the normalizers."""
        sent = self._link.to_device(*self.normalizers.scaling)
        self._scaling = self._scaling or [tensor.clone() for tensor in sent]
        for target, source in zip(self._scaling, sent, strict=True):
            target.copy_(source)

    @torch_settings()
    def _for_each_stack(self, job: Callable[[slice, Stack], Result], costs: Sequence[float] = ()) -> list[Result]:
        def run(pair: tuple[slice, Stack]) -> Result:
            if torch.get_num_threads() != self._torch_threads:
                torch.set_num_threads(self._torch_threads)
            # PyTorch keeps this mode for each thread.
            with torch.no_grad():
                return job(*pair)

        return self._threads.map(run, self.stacks, costs)


def _needs_own_stack(spec: NetworkSpec, options: StackOptions) -> bool:
    """Convolutions already saturate a CPU core, so they gain more from a thread each than from a batched call."""
    return bool(options.encoder or (spec.images and options.link.device.type == "cpu"))


def _concatenate(arrays: Sequence[Array], axis: int) -> Array:
    return torch.cat(list(arrays), axis) if isinstance(arrays[0], Tensor) else np.concatenate(arrays, axis)
