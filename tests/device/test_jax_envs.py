"""JAX envs: their device and precision, and MuJoCo Playground's conventions on a stand-in for that package."""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import pytest
import torch
from jax import numpy as jnp

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.envs.device.jax_envs import ThroughDLPack
from evopuffer.envs.device.simulators import build_simulator

from device_envs import devices
from helpers import train_small


class Data(NamedTuple):
    position: Any

    def where(self, is_ended, other):
        return Data(jnp.where(is_ended, other.position, self.position))


class State(NamedTuple):
    data: Any
    obs: Any
    reward: Any
    done: Any
    metrics: Any

    def replace(self, **changes):
        return self._replace(**changes)


class Walk:
    """Starts between 0 and 1, moves by 1 in a step, and pays 1 for it. An action above 0.9 makes it diverge."""

    observation_size = action_size = 1

    def __init__(self):
        self.resets = []

    def reset(self, key):
        position = jax.random.uniform(key, (1,))
        jax.debug.callback(self.resets.append, position)
        return State(Data(position), position, jnp.zeros(()), jnp.zeros(()), {})

    def step(self, state, action):
        position = jnp.where(action > 0.9, jnp.nan, state.data.position + 1)
        return State(Data(position), position, 1 + 0 * position[0], jnp.isnan(position[0]).astype(float), {})


@pytest.fixture
def walk(monkeypatch):
    task = Walk()
    registry = SimpleNamespace(
        load=lambda name, config_overrides: task,
        get_default_config=lambda name: {"episode_length": 12, "action_repeat": 3},
    )
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry))
    return task


def two_walks():
    env = build_simulator(load_settings({"env": {"id": "playground/Walk"}}).env, 2, torch.device("cpu"))
    return env, env.reset(seed=0)[0].clone()


def test_a_playground_step_repeats_its_action_and_seldom_pays_for_a_reset(walk):
    env, start = two_walks()
    starts = [start]
    for step in range(12):
        observations, rewards, terminated, truncated, info = env.step(torch.zeros(2, 1))
        torch.testing.assert_close(info["final_obs"], starts[-1] + 3 * (step % 4 + 1))
        assert (rewards.tolist(), terminated.any(), truncated.all()) == ([3, 3], False, step % 4 == 3)
        if truncated.all():
            starts.append(observations.clone())
    assert len(torch.cat(starts).unique()) == len(walk.resets) == 2 * 4
    assert torch.cat(starts).max() < 1


def test_a_playground_env_whose_physics_diverges_starts_a_new_episode(walk):
    env, start = two_walks()
    observations, rewards, terminated, _, info = env.step(torch.tensor([[1.0], [0.0]]))
    assert (rewards.tolist(), terminated.tolist()) == ([0, 3], [True, False])
    assert 0 <= observations[0] < 1
    assert observations[1] == pytest.approx(start[1] + 3)
    assert info["final_obs"].isfinite().all()


@devices
def test_a_run_on_such_an_env_learns_to_avoid_that(tmp_path, walk, device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA build")
    sections = {"population": {"size": 1}, "train": {"device": device, "total_steps": 2000}}
    result, metrics = train_small(tmp_path, {"id": "playground/Walk"}, network={"log_std_init": 0}, **sections)
    assert metrics[0]["fitness"] < result.score == 12


def test_with_jax_for_the_cpu_a_machine_with_a_gpu_trains_and_evaluates_on_the_cpu(tmp_path, walk):
    with (
        mock.patch("jax.default_backend", return_value="cpu"),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("evopuffer.run.devices._gpu_count", return_value=1),
    ):
        train_small(tmp_path, {"id": "playground/Walk"}, train={"device": "auto", "total_steps": 1000})
        assert evopuffer.evaluate(tmp_path, episodes=2).returns == [12, 12]


def test_a_jax_env_steps_on_its_own_gpu_and_without_tf32():
    probe = SimpleNamespace(reset=lambda seed: jax.config.jax_default_matmul_precision)
    with mock.patch("jax.devices", return_value=jax.devices() * 2), mock.patch("torch.cuda.device") as make_current:
        assert ThroughDLPack(lambda device: probe, torch.device("cuda:1")).reset(seed=0) == "highest"
    make_current.assert_called_once_with(1)
