"""Off-policy learning: from a member's own earlier rollouts, and from other members'."""

import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from evopuffer.config.loading import load_config
from evopuffer.config.ppo import HYPERPARAMETERS, PLAIN_PPO
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.errors import ConfigError
from evopuffer.ppo.advantages import compute_gae, to_samples
from evopuffer.ppo.batches import explained_variance
from evopuffer.ppo.collect import SingleAgentCollector
from evopuffer.ppo.objective import Samples
from evopuffer.ppo.off_policy import log_probabilities, off_policy_experience, side_by_side
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.update import update

from helpers import ENGINES, MIXED, assert_same_tensors, random_network, small_config, train_small
from learning import batches_learned_from, collect_and_update, loaded_population, trained_models
from plain_ppo import PlainAgent

RAW = {"normalize_observations": False, "normalize_rewards": False, **PLAIN_PPO}


def test_a_trace_is_weakened_by_the_ratios_of_the_steps_after_it():
    rewards = np.array([[1.0], [2], [8]])
    zeros = np.zeros((3, 1), np.float32)
    ended = np.array([[False], [False], [True]])
    ratios = np.float32([[0.1], [0.5], [0.25]])
    found = compute_gae(rewards, zeros, zeros, ended, zeros.astype(np.uint8), 1.0, 1.0, ratios)
    assert found.ravel().tolist() == [1 + 0.5 * (2 + 0.25 * 8), 2 + 0.25 * 8, 8]


def test_log_probabilities_of_given_actions_match_pytorch():
    rng = np.random.default_rng(0)
    agent, features = PlainAgent(random_network(rng, MIXED)), rng.standard_normal((50, 5), np.float32)
    actions = np.float32(
        np.column_stack([*(rng.integers(n, size=50) for n in MIXED.choices), rng.normal(size=(50, 3))])
    )
    masks = rng.random((50, MIXED.logits)) < 0.5
    masks[np.arange(50)[:, None], MIXED.starts[:-1] + actions[:, :3].astype(int)] = True
    outputs = agent.actor(agent.log_std.new_tensor(features)).detach().numpy()
    outputs = np.hstack([outputs, np.tile(agent.log_std.detach(), (50, 1))])
    found = log_probabilities(outputs, MIXED.starts, MIXED.is_squashed, masks, actions)
    np.testing.assert_allclose(found, agent.log_prob(features, actions, masks).detach(), atol=1e-4)


def collected(policy, vec_env, config):
    collector = SingleAgentCollector(vec_env, len(policy), config)
    collector.reset_envs(dict(enumerate(collector.index_map.rows)))
    collector.collect({SINGLE_AGENT_GROUP: policy}, [np.random.default_rng(p) for p in range(len(policy))])
    rollout = collector.latest(config.ppo.horizon)[SINGLE_AGENT_GROUP]
    return rollout, [rollout.trajectory(p) for p in range(len(policy))]


ENVS = {
    "terminated": {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 17}},
    "squashed": {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 17}, "action_bounds": "tanh"},
    "masked": {"id": "space_envs:Legal", "kwargs": {"origin": "info"}},
    "forced": {"id": "space_envs:Dictating"},
    "idle": {"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}},
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)
def test_shared_steps_of_an_equal_policy_give_the_same_samples_as_its_own_update(engine, env):
    sections = {"population": {"size": 3}, "evolution": {"pooling": False}, "train": {"engine": engine}}
    config = load_config(small_config(env=env, ppo=RAW, **sections))
    with loaded_population(config) as (policy, vec_env):
        rollout, trajectories = collected(policy, vec_env, config)
        given = []
        policy.engine.update = lambda batches: given.append(batches) or [type("Update", (), {"diverged": False})] * 3
        shared = [side_by_side([trajectories[(p + 1) % 3], trajectories[(p + 2) % 3]]) for p in range(3)]
        for others in ((), shared):
            update(policy, rollout, [config.ppo] * 3, 0, [np.random.default_rng(0)] * 3, others)

    def table(samples):
        return np.column_stack([samples.features, samples.actions, samples.chosen, samples.returns, samples.values])

    all_members, found = np.vstack([table(batch.samples) for batch in given[0]]), table(given[1][0].samples)
    assert found.shape == all_members.shape
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(all_members, axis=0), atol=1e-4)
    assert given[1][0].samples.advantages[given[1][0].samples.chosen].std() == pytest.approx(1, abs=1e-3)


def test_a_different_policys_steps_are_kept_by_their_importance_ratio_and_valued_by_the_learning_member():
    env = {"id": "Pendulum-v1", "num_envs": 64, "kwargs": {"max_episode_steps": 7}}
    config = load_config(small_config(env=env, ppo=RAW | {"gamma": 0.5, "gae_lambda": 1}, population={"size": 2}))
    with loaded_population(config) as (policy, vec_env):
        networks = [random_network(np.random.default_rng(p), policy.head, inputs=3) for p in range(2)]
        members = [
            replace(member, models={SINGLE_AGENT_GROUP: replace(member.models[SINGLE_AGENT_GROUP], network=network)})
            for member, network in zip(policy.members, networks, strict=True)
        ]
        policy = BatchedPolicy(policy.engine, members)
        rollout, trajectories = collected(policy, vec_env, config)
        experience = off_policy_experience(policy, rollout.frames, {0: trajectories[1:]}, [np.random.default_rng(0)])[0]
    kept = experience.accepted
    samples = to_samples(experience._replace(accepted=np.ones_like(kept)), ReturnRules(), 1.0, config.ppo)

    model, behaviour = map(PlainAgent, networks)
    trajectory = trajectories[1]
    features, actions = trajectory.observations[:-1].reshape(-1, 3), trajectory.actions.reshape(-1, 1)
    own, theirs = (agent.log_prob(features, actions).detach().numpy() for agent in (model, behaviour))
    ratios = np.minimum(np.exp(own - theirs), 1).reshape(32, 64)
    values = model.value(trajectory.observations.reshape(-1, 3)).detach().numpy().reshape(33, 64)
    finals = model.value(trajectory.final_observations).detach().numpy().reshape(4, 64)
    targets = np.zeros((32, 64))
    for t in reversed(range(32)):
        later = values[t + 1] + (ratios[t + 1] * (targets[t + 1] - values[t + 1]) if t < 31 else 0)
        targets[t] = trajectory.rewards[t] + 0.5 * (finals[t // 7] if t % 7 == 6 else later)

    kept = kept.ravel()
    np.testing.assert_allclose(samples.log_probs, own, atol=1e-4)
    np.testing.assert_allclose(samples.returns, targets.ravel(), atol=1e-3)
    for chosen in (ratios.ravel() < 0.3, (ratios.ravel() > 0.3) & (ratios.ravel() < 1), ratios.ravel() == 1):
        probabilities = ratios.ravel()[chosen]
        assert abs(kept[chosen].sum() - probabilities.sum()) <= 3 * np.sqrt((probabilities * (1 - probabilities)).sum())


@pytest.mark.parametrize(("shared", "rollouts"), [(0, 1), (2, 3), (9, 4)])
def test_a_member_takes_gradient_steps_on_as_many_rollouts_as_are_shared_with_it(tmp_path, shared, rollouts):
    genes = dict.fromkeys(("learning_rate", "epochs", "minibatch_size"), "frozen")
    evolution = {"shared_rollouts": shared, "genes": genes, "generations": 1000}
    ppo = {"learning_rate": 1e-9, "epochs": 1, "minibatch_size": 32, **PLAIN_PPO}
    _, metrics = train_small(tmp_path, "probe_envs:Lucky-v0", ppo=ppo, evolution=evolution, train={"total_steps": 3000})
    assert [row["gradient_steps"] for row in metrics[:4]] == [4 * rollouts] * 4


@pytest.mark.parametrize("network", [{}, {"recurrent": "lstm", "lstm_size": 16}], ids=["mlp", "lstm"])
def test_a_pooled_member_learns_what_one_agent_with_all_of_the_envs_would(network):
    """One minibatch holds every step, so the order of the shuffles does not matter."""

    def model_after_two_updates(size):
        env = {"id": "native/pendulum", "num_envs": 8 // size, "kwargs": {"max_episode_steps": 20}}
        evolution = {"genes": dict.fromkeys(HYPERPARAMETERS, "frozen")}
        sections = {
            "population": {"size": size},
            "ppo": {"minibatch_size": 256, "reuse_rollouts": 0, "noise_correlation": 0},
        }
        config = load_config(small_config(env=env, network=network, evolution=evolution, **sections))
        with loaded_population(config) as (policy, vec_env):
            collector = SingleAgentCollector(vec_env, size, config)
            collector.reset_envs(dict(enumerate(np.arange(8).reshape(size, -1))))
            for seed in range(2):
                noise = np.random.default_rng(seed).standard_normal((32, 8, 1), np.float32)
                parts = iter(np.split(noise, size, axis=1))
                with patch.object(type(policy.head), "draw_noise", lambda *_, parts=parts: next(parts)):
                    collector.collect({SINGLE_AGENT_GROUP: policy}, [None] * size)
                rollout = collector.rollouts[SINGLE_AGENT_GROUP]
                pooled = [side_by_side([rollout.trajectory(p) for p in range(size)])] * size if size > 1 else ()
                rngs = [np.random.default_rng(seed) for _ in range(size)]
                update(policy, rollout, [config.ppo] * size, 0, rngs, pooled=pooled)
            return trained_models(policy)[-1]

    alone, pooled = map(model_after_two_updates, (1, 4))
    assert abs(alone.network.weights["log_std"]) > 1e-3
    assert_same_tensors(pooled.network.weights, alone.network.weights, atol=5e-5)
    for name in ("observation_moments", "return_moments"):
        assert getattr(pooled, name).count == getattr(alone, name).count == 512
        np.testing.assert_allclose(getattr(pooled, name).variance, getattr(alone, name).variance, rtol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("env_id", "pooling"), [("native/cartpole", False), ("Pendulum-v1", False), ("Pendulum-v1", True)]
)
@pytest.mark.filterwarnings("error")
def test_the_shared_rollouts_of_a_diverging_member_make_no_other_diverge(tmp_path, engine, env_id, pooling):
    sections = {
        "network": {"activation": "relu"},
        "population": {"final_size": 4},
        "train": {"engine": engine, "total_steps": 5000},
    }
    sections["evolution"] = {"pooling": pooling}
    _, metrics = train_small(tmp_path, env_id, ppo={"learning_rate": 1e30}, **sections)
    assert [row["diverged"] for row in metrics] == [True] + [False] * (len(metrics) - 1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)
def test_an_unchanged_policy_learns_from_its_latest_rollouts_as_it_did_when_they_were_new(engine, env):
    def tables(reuse):
        ppo = RAW | {"reuse_rollouts": reuse, "learning_rate": 1e-12}
        config = small_config(env=env, ppo=ppo, population={"size": 1}, train={"engine": engine})
        return [np.column_stack([own.features, own.actions, own.returns]) for own in batches_learned_from(config, 4)[0]]

    def by_row(table):
        return table[np.lexsort(table.round(3).T[::-1])]

    found = tables(2)
    # Reuse changes later random draws, so each rollout is taken from the start of the batch in which it was new.
    sizes = np.diff([0, *map(len, found[:3])]).tolist()
    new = [table[:size] for table, size in zip(found, sizes, strict=False)]
    np.testing.assert_allclose(new[0], tables(0)[0])
    np.testing.assert_allclose(by_row(found[2][sizes[2] :]), by_row(np.vstack(new[:2])), atol=1e-4)
    np.testing.assert_allclose(by_row(found[3][-sum(sizes[1:]) :]), by_row(np.vstack(new[1:])), atol=1e-4)


def test_a_member_whose_envs_restart_reuses_nothing_from_before():
    ppo = {"reuse_rollouts": 3, "learning_rate": 1e-12}
    config = load_config(small_config(ppo=ppo, population={"size": 2}, evolution={"strategy": "none"}))
    with loaded_population(config) as (policy, vec_env):
        collector, rngs = SingleAgentCollector(vec_env, 2, config), [np.random.default_rng(p) for p in range(2)]
        sizes, engine_update = [], policy.engine.update
        policy.engine.update = lambda batches: (
            sizes.append([len(b.samples.values) for b in batches]) or engine_update(batches)
        )
        for restarted in ([0, 1], [], [1], []):
            collector.reset_envs({p: collector.index_map.rows[p] for p in restarted})
            collect_and_update(policy, collector, config, rngs)
    # A change of the observation normalizer moves the policy a little, so a few steps may be rejected.
    assert np.round(np.divide(sizes, 128)).tolist() == [[1, 1], [2, 2], [3, 1], [4, 2]]


@pytest.mark.parametrize(("epochs", "of_mlp", "with_trunk"), [(1, 7, 5), (2, 3, 2), (4, 1, 0), (10, 0, 0), (30, 0, 0)])
def test_automatic_reuse_bounds_the_passes_over_a_step(epochs, of_mlp, with_trunk):
    ppo = load_config(small_config(ppo={"epochs": epochs})).ppo
    assert (ppo.reused_rollouts(is_mlp=True), ppo.reused_rollouts(is_mlp=False)) == (of_mlp, with_trunk)


def test_the_memory_estimate_counts_the_rollouts_that_are_kept(tmp_path):
    def need(reuse):
        ppo, env = {"horizon": 100_000, "reuse_rollouts": reuse}, {"id": "native/cartpole", "num_envs": 1000}
        sections = {"population": {"size": 1}, "train": {"total_steps": 1e9, "memory_gb": 1}}
        with pytest.raises(ConfigError, match="can need") as refusal:
            train_small(tmp_path, env, ppo=ppo, **sections)
        return float(re.search(r"can need ([\d.]+) GB", str(refusal.value))[1])

    assert need(3) == pytest.approx(4 * need(0), rel=0.05)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_actor_learns_from_advantages_of_the_critic_as_it_is_after_its_own_epochs(engine):
    ppo = RAW | {"critic_epochs": 3, "reuse_rollouts": 1, "gamma": 0, "minibatch_size": 32}
    config = load_config(small_config(env="native/pendulum", ppo=ppo, population={"size": 1}, train={"engine": engine}))
    with loaded_population(config) as (policy, vec_env):
        collector, rngs = SingleAgentCollector(vec_env, 1, config), [np.random.default_rng(0)]
        collector.reset_envs({0: collector.index_map.rows[0]})
        collect_and_update(policy, collector, config, rngs)
        before, engine_update, seen = policy.engine.unload()[0], policy.engine.update, []
        policy.engine.update = lambda batches: (
            seen.extend([*batches, *policy.engine.unload()]) or engine_update(batches)
        )
        collect_and_update(policy, collector, config, rngs)

    samples, fitted = seen[0].samples, seen[1]
    old_values, values = (PlainAgent(own).value(samples.features).detach().numpy() for own in (before, fitted))
    assert len(values) > 128
    assert np.abs(values - old_values).mean() > 0.1
    # With a discount of 0, a return is the step's reward, which Pendulum computes from its observation and action.
    cos, sin, speed = samples.features.T
    torque = 2 * np.clip(samples.actions[:, 0], -1, 1)
    errors = -(np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2) - values
    np.testing.assert_allclose(samples.advantages, (errors - errors.mean()) / errors.std(), atol=1e-3)
    new_steps = {name: (fitted.optimizer["steps"][name] - old).max() for name, old in before.optimizer["steps"].items()}
    assert (new_steps["actor.0.bias"], new_steps["critic.0.bias"]) == (0, 3 * round(len(values) / 32))


def test_the_explained_variance_leaves_out_the_rejected_steps_of_a_sequence():
    values, returns = np.float32([0, 1, 50]), np.float32([0, 2, 50])
    samples = Samples._make([None] * len(Samples._fields))
    samples = samples._replace(chosen=np.array([True, True, False]), values=values, returns=returns)
    assert explained_variance(samples) == pytest.approx(1 - 0.25 / 1)
