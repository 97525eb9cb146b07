"""Action noise: how much of it a policy starts with, and its correlation in time while rewards are sparse."""

import math

import numpy as np
import pytest

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.spaces.actions import Head
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.networks.member import new_network
from evopuffer.networks.spec import NetworkSpec
from evopuffer.ppo.exploration import correlate_noise

from device_envs import devices, on_device
from helpers import small_config
from learning import batches_learned_from, started_training, trajectory


def lag_one_correlations(noise):
    return np.array([np.corrcoef(series[:-1], series[1:])[0, 1] for series in noise.T])


@pytest.mark.parametrize(("dimensions", "deviation"), [(1, 1), (4, 0.6), (36, 0.2)])
def test_the_automatic_noise_is_lower_with_more_actions(dimensions, deviation):
    spec = NetworkSpec(3, Head(dimensions=dimensions), (4,), (4,), "tanh")
    weights = new_network(spec, NetworkConfig(), np.random.default_rng(0)).weights
    np.testing.assert_allclose(np.exp(weights["log_std"]), [deviation] * dimensions, rtol=1e-6)


def test_the_first_actions_have_the_configured_deviation():
    env = {"id": "native/pendulum", "num_envs": 64}
    config = small_config(env=env, population={"size": 1}, network={"log_std_init": -1.5})
    (samples,), _ = batches_learned_from(config, 1)
    assert samples.actions.std() == pytest.approx(math.exp(-1.5), rel=0.06)


def test_only_the_gaussian_noise_of_a_quarter_of_the_envs_is_correlated_and_it_keeps_its_variance():
    head = Head(choices=(3,), dimensions=1)
    independent = head.draw_noise(np.random.default_rng(0), (40_000, 16))
    noise = independent.copy()
    correlate_noise(noise, np.arange(16).reshape(2, 8), head, np.array([0.9, 0]))
    assert np.argwhere((noise != independent).any(axis=0)).tolist() == [[6, 1], [7, 1]]
    np.testing.assert_allclose(lag_one_correlations(noise[:, 6:8, 1]), 0.9, atol=0.01)
    np.testing.assert_allclose(noise[:, 6:8, 1].std(axis=0), 1, atol=0.05)


@pytest.mark.parametrize(("positive", "progress", "expected"), [(0.02, 0.4, 0.95), (0.2, 0.4, 0), (0.02, 0.6, 0)])
def test_noise_is_correlated_while_positive_rewards_are_rare_and_the_run_is_young(positive, progress, expected):
    ppo = {"horizon": 1000, "learning_rate": 1e-9}
    config = load_settings(small_config(env="native/pendulum", population={"size": 1}, ppo=ppo))
    with started_training(config) as training:
        training.collect(progress)
        rollout = training.collector.rollouts[SINGLE_AGENT_GROUP]
        rollout.rewards[: round(1000 * positive)] = 1
        training.update(progress, 1)
        training.collect(progress)
    np.testing.assert_allclose(lag_one_correlations(rollout.actions[..., 0]), [0, 0, 0, expected], atol=0.1)


@devices
def test_the_noise_of_a_device_env_is_correlated_in_the_same_envs(device):
    config = small_config(env=on_device("Faulty"), population={"size": 2}, ppo={"horizon": 1000})
    with started_training(config, device) as training:
        training.collector.noise_correlations[SINGLE_AGENT_GROUP][1] = 0.9
        training.collect(0)
        actions = np.hstack([trajectory(training, p).actions[..., 0] for p in range(2)])
    np.testing.assert_allclose(lag_one_correlations(actions), [0] * 7 + [0.9], atol=0.1)
    np.testing.assert_allclose(actions.std(axis=0), 1, atol=0.2)


def test_one_agent_finds_the_goal_of_the_continuous_mountain_car(tmp_path):
    config = {
        "env": {"id": "MountainCarContinuous-v0", "workers": 0},
        "population": {"size": 1},
        "fitness": {"score_episodes": 4},
        "train": {"total_steps": 60_000, "threads": 1, "run_dir": str(tmp_path)},
    }
    assert evopuffer.train(config, quiet=True).score > 85
