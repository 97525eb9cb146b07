"""Drives learners by hand, for the tests of PPO."""

from contextlib import closing, contextmanager

import numpy as np

from evopuffer.config.loading import load_config
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.learners.engine import choose_engine
from evopuffer.networks.member import Model
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.strategies import strategy_for
from evopuffer.ppo.collect import SingleAgentCollector
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.update import update


@contextmanager
def loaded_population(config):
    """Yield the initial population in an engine, and its envs, as a trainer holds them."""
    adapters, size = find_adapters(config), config.population.size
    templates = templates_for(config.network, adapters.training.agent_spec)
    with (
        closing(choose_engine(config.train, 1, "cpu", templates[SINGLE_AGENT_GROUP])) as engine,
        closing(VecEnv(config, adapters, RankSlice(range(size), size), 2)) as vec_env,
    ):
        yield (
            BatchedPolicy(engine, strategy_for(config).initial_population(adapters.training.agent_spec, templates)),
            vec_env,
        )


def collect_and_update(policy, collector, config, rngs):
    """Take one rollout, train each member on its own steps alone, and return the rollout."""
    collector.collect({SINGLE_AGENT_GROUP: policy}, rngs)
    rollout = collector.latest(config.ppo.horizon)[SINGLE_AGENT_GROUP]
    update(policy, rollout, [config.ppo.with_genes(member.genes) for member in policy.members], 0, rngs)
    return rollout


def trained_models(policy):
    """Return each member's network and normalizers as they now are."""
    fields = policy.engine.unload(), policy.observation_moments, policy.return_moments
    return [Model(*own) for own in zip(*fields, strict=True)]


def batches_learned_from(config, rollouts):
    """What a run of one member hands to its engine."""
    config, batches = load_config(config), []
    with loaded_population(config) as (policy, vec_env):
        collector, rngs = SingleAgentCollector(vec_env, 1, config), [np.random.default_rng(0)]
        collector.reset_envs({0: np.arange(collector.index_map.rows.size)})
        engine_update = policy.engine.update
        policy.engine.update = lambda given: batches.extend(given) or engine_update(given)
        for _ in range(rollouts):
            collect_and_update(policy, collector, config, rngs)
    return [batch.samples for batch in batches], policy
