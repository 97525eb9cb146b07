"""Off-policy learning: from a member's own earlier rollouts, and from other members'."""

import re
from unittest.mock import patch

import numpy as np
import pytest

from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import HYPERPARAMETERS, PLAIN_PPO
from evopuffer.envs.spaces.actions import Head
from evopuffer.errors import ConfigError
from evopuffer.learners.fused.samples import compute_gae, explained_variance, log_probabilities
from evopuffer.ppo.objective import Samples

from helpers import ENGINES, MIXED, assert_same_tensors, random_network, small_config, train_small
from learning import (
    batches_learned_from,
    collect_and_update,
    models,
    recorded_batches,
    started_training,
)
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


ENVS = {
    "terminated": {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 17}},
    "squashed": {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 17}, "action_bounds": "tanh"},
    "masked": {"id": "space_envs:Legal", "kwargs": {"origin": "info"}},
    "forced": {"id": "space_envs:Dictating"},
    "idle": {"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}},
}


@pytest.mark.parametrize(("size", "rollouts"), [(1, [1]), (3, [3] * 3), (9, [5] * 5 + [4] * 4)])
def test_a_member_takes_gradient_steps_on_the_rollouts_of_its_island(size, rollouts):
    genes = dict.fromkeys(HYPERPARAMETERS, "frozen")
    ppo = {"epochs": 1, "minibatch_size": 32, **PLAIN_PPO}
    config = small_config(env="probe_envs:Lucky-v0", ppo=ppo, evolution={"genes": genes}, population={"size": size})
    with started_training(config) as training:
        assert [sums[0] for sums in collect_and_update(training)] == [4 * count for count in rollouts]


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
        config = load_settings(small_config(env=env, network=network, evolution=evolution, **sections))
        with started_training(config) as training:
            for seed in range(2):
                noise = np.random.default_rng(seed).standard_normal((32, 8, 1), np.float32)
                parts = iter(np.split(noise, size, axis=1))
                with patch.object(Head, "draw_noise", lambda *_, parts=parts: next(parts)):
                    collect_and_update(training)
            return models(training)[-1]

    alone, pooled = map(model_after_two_updates, (1, 4))
    assert abs(alone.network.weights["log_std"]) > 1e-3
    assert_same_tensors(pooled.network.weights, alone.network.weights, atol=5e-5)
    for name in ("observation_moments", "return_moments"):
        assert getattr(pooled, name).count == getattr(alone, name).count == 512
        np.testing.assert_allclose(getattr(pooled, name).variance, getattr(alone, name).variance, rtol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("env_id", ["native/cartpole", "Pendulum-v1"])
@pytest.mark.filterwarnings("error")
def test_the_steps_of_a_diverging_member_make_no_other_diverge(tmp_path, engine, env_id):
    sections = {"network": {"activation": "relu"}, "train": {"engine": engine, "total_steps": 5000}}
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

    # A rollout's steps derive from the run's counters, so they are the same with and without reuse.
    found, new = tables(2), tables(0)
    for update in range(4):
        np.testing.assert_allclose(
            by_row(found[update]), by_row(np.vstack(new[max(update - 2, 0) : update + 1])), atol=1e-4
        )


def test_a_member_whose_envs_restart_reuses_nothing_from_before():
    ppo = {"reuse_rollouts": 3, "learning_rate": 1e-12}
    config = load_settings(small_config(ppo=ppo, population={"size": 2}, evolution={"strategy": "none"}))
    with started_training(config) as training, recorded_batches() as given:
        for restarted in ([0, 1], [], [1], []):
            training.reset_envs(restarted)
            collect_and_update(training)
    sizes = np.reshape([len(trained.batch.samples.values) for trained in given], (4, 2))
    # A change of the observation normalizer moves the policy a little, so a few steps may be rejected.
    assert np.round(np.divide(sizes, 128)).tolist() == [[1, 1], [2, 2], [3, 1], [4, 2]]


@pytest.mark.parametrize(("epochs", "of_mlp", "with_trunk"), [(1, 7, 5), (2, 3, 2), (4, 1, 0), (10, 0, 0), (30, 0, 0)])
def test_automatic_reuse_bounds_the_passes_over_a_step(epochs, of_mlp, with_trunk):
    ppo = load_settings(small_config(ppo={"epochs": epochs})).ppo
    assert (ppo.reused_rollouts(is_mlp=True), ppo.reused_rollouts(is_mlp=False)) == (of_mlp, with_trunk)


def test_the_memory_estimate_counts_the_rollouts_that_are_kept(tmp_path):
    def need(reuse):
        ppo, env = {"horizon": 100_000, "reuse_rollouts": reuse}, {"id": "native/cartpole", "num_envs": 1000}
        sections = {"population": {"size": 1}, "train": {"total_steps": 1e9, "memory_gb": 1}}
        with pytest.raises(ConfigError, match="can need") as refusal:
            train_small(tmp_path, env, ppo=ppo, **sections)
        return float(re.search(r"can need ([\d.]+) GB", str(refusal.value))[1])

    assert need(7) - need(3) == pytest.approx(2 * (need(3) - need(1)), rel=0.01)
    assert 2 * need(0) < need(3) < 4 * need(0)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_actor_learns_from_advantages_of_the_critic_as_it_is_after_its_own_epochs(engine):
    ppo = RAW | {"critic_epochs": 3, "reuse_rollouts": 1, "gamma": 0, "minibatch_size": 32}
    config = load_settings(
        small_config(env="native/pendulum", ppo=ppo, population={"size": 1}, train={"engine": engine})
    )
    with started_training(config) as training:
        collect_and_update(training)
        before = models(training)[0].network
        with recorded_batches() as given:
            collect_and_update(training)

    samples, fitted = given[0].batch.samples, given[0].network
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
