"""Estimates a run's peak memory. A run that would not fit is refused, with the settings that would make it fit."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import Any

from evopuffer.config.changes import by_key_path
from evopuffer.config.genes import FROZEN, Gene
from evopuffer.config.loading import load_settings
from evopuffer.config.schema import Config
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.random_play import random_play
from evopuffer.envs.spaces.actions import too_many_outputs
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.spaces.observations import too_many_inputs
from evopuffer.errors import ConfigError
from evopuffer.machine import usable_memory
from evopuffer.networks.spec import PARTS, NetworkSpec, Templates
from evopuffer.pbt.genes import apply_shape_genes, varying_genes
from evopuffer.pbt.search import largest_reachable_spec
from evopuffer.ppo.frames import Compression, FrameStore
from evopuffer.ppo.objective import samples_at_once
from evopuffer.ppo.replay import step_bytes
from evopuffer.run.cluster import divided

# The interpreter takes this much with Numba, PyTorch and AgileRL loaded.
_BASE_BYTES = 600e6
# These sizes are per weight. A member stores it with Adam's two moments and a step count. The main process holds every
# member before and after a generation, and twice more as it saves. A learner adds bias corrections, gradients and
# Adam's temporaries.
_MEMBER_BYTES = 20
_COPIES_ON_MAIN = 4
_LEARNER_BYTES = 56
# Compression is measured on a few steps of random play. Frames of trained play may differ more, hence the margin.
_SAMPLED_STEPS = 100
_SAMPLE_MARGIN = 1.5
_MANY_CATEGORIES = 10_000
_FEWEST_CLONED_STEPS = 100
# Steps that are saved, loaded or sent are held as arrays and as bytes, beside the replay itself.
_REPLAY_COPIES = 3
_FEWEST_REPLAY_STEPS = 1000

Changes = dict[str, Any]


@dataclass(frozen=True)
class MemoryNeed:
    """The main process's peak memory in bytes. What the envs themselves allocate is not counted."""

    host: float
    device: float
    """The bytes that the learners hold. On a CPU they are a part of `host`."""
    graphs: float
    """What CUDA graphs would add to that. They keep their activations apart from those of other passes."""


class MemoryPlanner:
    def __init__(self, templates: Templates, adapter: EnvAdapter, processes: int, threads: int, index: int) -> None:
        self._specs = {group: template.spec for group, template in templates.items()}
        self._adapter, self._processes, self._threads = adapter, processes, threads
        self._index = index
        self._sampled_bytes: Callable[[Compression, float], float] = cache(self._sample_frames)

    def check(
        self, config: Config, local_processes: int, device_bytes: float | None, cloned_steps: int = 0
    ) -> MemoryNeed:
        """Return the run's need, or raise if it does not fit. `local_processes` share this machine's memory."""
        limit = _host_limit(config, local_processes)

        def shortfall(need: MemoryNeed) -> str | None:
            if device_bytes is not None and need.device > device_bytes:
                return f"{need.device / 1e9:,.1f} GB of GPU memory, and has {device_bytes / 1e9:,.1f} GB"
            return f"{need.host / 1e9:,.1f} GB of memory, and has {limit / 1e9:,.1f} GB" if need.host > limit else None

        def need_with(changes: Changes, sampled: bool = True) -> MemoryNeed:
            changed = load_settings(config, by_key_path(changes))
            need = self.need(changed, device_bytes is None, sampled)
            # Cloning is over before training begins.
            cloning = self._cloning_bytes(min(cloned_steps, changed.imitation.steps))
            return replace(need, host=max(need.host, cloning))

        # Frames are sampled from the envs only if the run would not fit without their compression.
        for sampled in (False, True):
            if not shortfall(need := need_with({}, sampled)):
                return need
        has_images = any(spec.images for spec in self._specs.values())
        options = _remedies(config, has_images, cloned_steps, lambda changes: not shortfall(need_with(changes)))
        flags = [" ".join(f"--{key} {value}" for key, value in option.items()) for option in options]
        advice = [f"it would fit with {', or with '.join(flags)}"] if flags else []
        advice = [*_wide_spaces(self._adapter.agent_spec), *advice]
        smaller = f"it needs a smaller network or smaller {'images' if has_images else 'observations'}"
        raise ConfigError(f"this run can need {shortfall(need)}; {'; or '.join(advice) or smaller}")

    def need(self, config: Config, on_cpu: bool, sampled: bool) -> MemoryNeed:
        needs = [
            self._need_of(group, config, on_cpu, sampled and not self._adapter.agent_spec.is_multi_agent)
            for group in self._specs
        ]
        host, device, graphs = map(sum, zip(*map(astuple, needs), strict=True))
        return MemoryNeed(_BASE_BYTES + host, device, graphs)

    def _need_of(self, group: str, config: Config, on_cpu: bool, sampled: bool) -> MemoryNeed:
        size = config.population.size
        genes = varying_genes(config)
        largest = {name: gene.largest for name, gene in genes.items()}
        candidates = self._specs[group], apply_shape_genes(largest, self._specs[group])
        spec = max(candidates, key=lambda candidate: candidate.parameter_count)
        spec = largest_reachable_spec(config, spec)
        epochs = max(config.ppo.epochs, config.ppo.critic_epochs_for(spec.is_mlp))
        epochs = max(epochs, largest.get("epochs", 0), largest.get("critic_epochs", 0))
        minibatch_size = max(config.ppo.minibatch_size, largest.get("minibatch_size", 0))
        members = len(divided(config.population.islands(), self._processes)[0])
        codecs = self._adapter.agent_spec.codecs[group]
        pixel_bytes = codecs.observations.pixel_bytes
        agents = int(self._adapter.agent_spec.group_mask(group).sum())
        rows = members * (config.env.num_envs + config.env.surplus_envs) * agents
        samples = new_samples = rows * (config.horizons[-1] + 1)
        # A sample of a shared or an earlier rollout takes as much memory as a new one.
        sources = len(config.population.islands()[0])
        reused = _most_reused_rollouts(config, genes, spec)
        samples *= sources * (1 + reused)

        recurrent_size = math.prod(spec.recurrent_shape)
        # A dozen scalars go with each sample.
        sample_bytes = 4 * (spec.row_size + recurrent_size + codecs.head.action_size + codecs.mask_size + 12)
        frame_bytes: float = pixel_bytes
        if sampled and pixel_bytes:
            frame_bytes = self._sampled_bytes(config.train.compression, config.env.timeout)
        weights = spec.parameter_count
        # In competition, every member and past winner is also loaded as an opponent.
        opponents = (size + config.agents.pool_size) * config.agents.competes
        magnets = members * bool(config.ppo.magnet_coef or "magnet_coef" in genes)
        # The island's rollouts are held once. Each member has its features of them, and its own samples with their
        # place in each epoch's shuffle.
        rollouts = new_samples * (2 + reused)
        on_device = rollouts * sample_bytes + samples * (2 * sample_bytes + 24 * epochs)
        on_host = 0.0 if config.env.is_on_device else new_samples * sample_bytes + rollouts * frame_bytes
        if config.env.is_on_device or not (on_cpu or config.train.compression != "none"):
            on_device += 2 * rollouts * pixel_bytes
        batch = min(minibatch_size, config.batch_envs * config.horizons[-1])
        activations = self._activation_bytes(config, spec, members, batch, on_cpu)
        device = (members + magnets + opponents) * weights * _LEARNER_BYTES + on_device + activations
        host = max(size, opponents) * weights * _MEMBER_BYTES * _COPIES_ON_MAIN + device * on_cpu
        host += on_host + 6 * rows * (4 * spec.row_size + pixel_bytes)
        return MemoryNeed(host, device, activations)

    def _cloning_bytes(self, steps: int) -> float:
        """A step's features are held raw, normalized and as the learner lays them out. Images are not compressed."""
        if not steps:
            return 0
        codecs, spec = self._adapter.agent_spec.first_codecs, next(iter(self._specs.values()))
        cloned_bytes = 4 * (4 * codecs.row_size + 3 * codecs.head.action_size + codecs.mask_size + 24)
        network_bytes = spec.parameter_count * (_MEMBER_BYTES + _LEARNER_BYTES)
        return _BASE_BYTES + network_bytes + steps * (cloned_bytes + codecs.observations.pixel_bytes)

    def _activation_bytes(self, config: Config, spec: NetworkSpec, members: int, batch: int, on_cpu: bool) -> float:
        """Count 12 bytes per unit: its activation, its gradient, and a temporary of the same size."""
        units = sum(outputs for part in PARTS for _, outputs in spec.layers(part))
        if trunk := spec.trunk:
            maps = [shape for image in range(len(trunk.convs)) for shape in trunk.feature_map_shapes(image)]
            maps = maps or [image.shape for image in trunk.images]
            units += len(trunk.prefixes) * (sum(map(math.prod, maps)) + trunk.latent + 12 * trunk.lstm)
        at_once = samples_at_once(spec, on_cpu)
        if spec.images and on_cpu:
            members = min(members, self._threads)
        else:
            at_once = max(at_once // members, config.ppo.sequence_length)
        return members * (12 * units * min(batch, at_once) + 2 * spec.pixel_bytes * batch)

    def _sample_frames(self, compression: Compression, timeout: float) -> float:
        """Return the bytes that one step's images take once compressed, measured under random play."""
        observations = self._adapter.agent_spec.first_codecs.observations
        store = FrameStore(observations.images, compression)
        with random_play(self._adapter, 1, timeout, first_index=self._index) as play:
            for _ in range(_SAMPLED_STEPS):
                play.run(1)
                store.add(play.buffers.pixels[:1])
        return min(_SAMPLE_MARGIN * store.nbytes / _SAMPLED_STEPS, observations.pixel_bytes)


def replay_bytes(spec: NetworkSpec, steps: int) -> float:
    return steps * _REPLAY_COPIES * step_bytes(spec)


def replay_steps_that_fit(config: Config, spec: NetworkSpec, need: MemoryNeed, local_processes: int) -> int:
    """Return how many steps of replay fit beside the rest of a run's need."""
    return max(int((_host_limit(config, local_processes) - need.host) / replay_bytes(spec, 1)), _FEWEST_REPLAY_STEPS)


def _host_limit(config: Config, local_processes: int) -> float:
    return config.train.memory_gb * 1e9 if config.train.memory_gb else usable_memory() / local_processes


def _most_reused_rollouts(config: Config, genes: Mapping[str, Gene], spec: NetworkSpec) -> int:
    """Under `auto`, the member with the fewest epochs keeps the most rollouts."""
    extremes = {"epochs": genes["epochs"].nearest(0)} if "epochs" in genes else {}
    extremes |= {"reuse_rollouts": genes["reuse_rollouts"].largest} if "reuse_rollouts" in genes else {}
    candidates = [{}, extremes, *(change.genes for change in config.evolution.schedule)]
    return max(config.ppo.with_genes(values).reused_rollouts(spec.is_mlp) for values in candidates)


def _wide_spaces(agent_spec: AgentSpec) -> list[str]:
    """Name the spaces whose number of categories makes the network so large."""
    causes: list[str] = []
    for codecs in agent_spec.codecs.values():
        wide = [field for field in codecs.observations.fields if field.one_hot and field.size >= _MANY_CATEGORIES]
        causes += map(too_many_inputs, wide)
        if codecs.head.logits >= _MANY_CATEGORIES:
            causes.append(too_many_outputs(codecs.head))
    return list(dict.fromkeys(causes))


def _remedies(config: Config, has_images: bool, cloned_steps: int, fits: Callable[[Changes], bool]) -> list[Changes]:
    """Return the least change of each setting that fits by itself or, if there is none, several changes together."""
    can_compress = has_images and config.train.compression != "zstd" and not config.env.is_on_device
    candidates: dict[str, list[Any]] = {
        "imitation.steps": list(_halves(cloned_steps, _FEWEST_CLONED_STEPS)),
        "train.compression": ["zstd"] if can_compress else [],
        "ppo.reuse_rollouts": [0] if config.ppo.reuse_rollouts else [],
        "evolution.genes.reuse_rollouts": [] if config.evolution.genes.reuse_rollouts.frozen else [FROZEN],
        "env.num_envs": list(_halves(config.env.num_envs, 1)),
        "ppo.horizon": list(_halves(config.ppo.horizon, 16)) if len(config.horizons) == 1 else [],
        "evolution.architecture.rate": [0] if config.evolution.architecture.rate else [],
        "population.size": list(_halves(config.population.size, 1)),
    }
    alone = [next(({key: value} for value in values if fits({key: value})), None) for key, values in candidates.items()]
    if any(alone):
        return [_keeping_envs(changes, config) for changes in alone if changes]
    together: Changes = {}
    for attempt in range(max(map(len, candidates.values()))):
        for key in (key for key, values in candidates.items() if attempt < len(values)):
            together[key] = candidates[key][attempt]
            if fits(together):
                return [_keeping_envs(together, config)]
    return []


def _keeping_envs(changes: Changes, config: Config) -> Changes:
    """By default, the members of a smaller island would each get more envs."""
    is_smaller = changes.get("population.size", math.inf) < config.population.island_size
    return {**changes, "env.num_envs": changes.get("env.num_envs", config.env.num_envs)} if is_smaller else changes


def _halves(start: int, least: int) -> Iterator[int]:
    while start > least:
        start = max(start // 2, least)
        yield start
