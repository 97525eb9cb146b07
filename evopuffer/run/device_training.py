"""Connects ppo/device/ to a process's envs and to the other processes. It loads PyTorch."""

from collections.abc import Sequence

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import VecEnv
from evopuffer.learners.torch.engine import StackedEngine
from evopuffer.learners.torch.graphs import engine_settings
from evopuffer.ppo.collect import Collector, SingleAgentCollector
from evopuffer.ppo.device.collect import DeviceCollector
from evopuffer.ppo.device.rollout import DeviceRollout
from evopuffer.ppo.device.update import DevicePPO
from evopuffer.ppo.objective import Engine, Update
from evopuffer.run.distributed import Cluster, exchange_rollouts


class DeviceTraining:
    @engine_settings()
    def __init__(self, config: Config, vec_env: VecEnv, engine: Engine, cluster: Cluster, members: int) -> None:
        """`cluster` holds the processes that share their steps, and `members` counts the members of them all."""
        assert isinstance(engine, StackedEngine)
        self._cluster, own_positions = cluster, cluster.positions(cluster.rank) if cluster.size > 1 else range(members)
        shape, width = vec_env.buffers.shape, vec_env.training.rows.shape[1]
        self._rollout = DeviceRollout(shape, config.ppo.horizon, members, own_positions, width, engine.link)
        self.ppo = DevicePPO(self._rollout, config.pools)
        self.collector: Collector = (
            DeviceCollector(vec_env, config, self.ppo)
            if config.env.is_on_device
            else SingleAgentCollector(vec_env, len(own_positions), config)
        )

    def update(
        self, sources: Sequence[tuple[int, ...]], progress: float, rng: np.random.Generator, freezes_actors: bool
    ) -> list[Update]:
        rollout, on_host = self._rollout, self.collector.rollouts.get(SINGLE_AGENT_GROUP)
        with engine_settings():
            if on_host:
                rollout.shift()
                rollout.upload(on_host)
            if sources and rollout.members > len(rollout.own_positions):
                for positions, arrays in exchange_rollouts(self._cluster, rollout.read(), rollout.members).items():
                    rollout.write(arrays, positions)
        self.ppo.update(progress, rng, freezes_actors)
        # A fault of the env has to be raised before the results of learning from it reach the host.
        self.collector.read_back()
        updates, noise_correlations = self.ppo.read_back()
        if on_host:
            on_host.noise_correlations[:] = noise_correlations
        return updates
