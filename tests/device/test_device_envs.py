"""Whole runs on device envs: our own, those of real packages, and faulty ones."""

import itertools
import json

import gymnasium
import numpy as np
import pytest
import torch

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.loading import load_settings
from evopuffer.envs.device.simulators import build_simulator
from evopuffer.errors import ConfigError, EnvError, EvopufferError
from evopuffer.ppo.rollout import side_by_side
from evopuffer.storage.store import read_checkpoint

from device_envs import Match, devices, on_device
from helpers import checkpoints, play, read_rows, small_config, train_small
from learning import (
    models,
    started_training,
    trajectory,
)
from plain_ppo import PlainAgent

ONE = {"population": {"size": 1}}
QUICK = {"learning_rate": 0.01, "horizon": 8, "gamma": 0.5, "reuse_rollouts": 0, "critic_epochs": 0, "epochs": 4}


@devices
def test_a_rollout_on_the_tensor_cartpole_is_one_that_gymnasiums_would_give(device):
    env = {"id": "tensor/cartpole", "kwargs": {"max_episode_steps": 20}}
    config = small_config(
        env=env,
        population={"size": 2},
        evolution={"strategy": "random_search"},
        ppo={"horizon": 64, "normalize_observations": False},
    )
    with started_training(config, device) as training:
        agents = [PlainAgent(model.network) for model in models(training)]
        training.collect(0)
        recent, steps = training.collector.episodes, side_by_side([trajectory(training, p) for p in range(2)])
    finals = dict(
        zip(zip(steps.truncation_times, steps.truncation_columns, strict=True), steps.final_observations, strict=True)
    )

    raw, lengths = gymnasium.make("CartPole-v1").unwrapped, {0: [], 1: []}
    for column in range(8):
        own, length = {name: getattr(steps, name)[:, column] for name in steps._fields[:8]}, 0
        log_probs = agents[column // 4].log_prob(own["observations"][:-1], own["actions"])
        np.testing.assert_allclose(own["log_probs"], log_probs.detach(), atol=1e-5)
        for t in range(64):
            raw.reset()
            raw.state, length = own["observations"][t].astype(np.float64), length + 1
            observation, reward, terminated, _, _ = raw.step(int(own["actions"][t, 0]))
            ended = terminated or length == 20
            assert (own["rewards"][t], own["terminated"][t], own["ended"][t]) == (reward, terminated, ended)
            if not terminated:
                np.testing.assert_allclose(
                    finals[t, column] if ended else own["observations"][t + 1], observation, atol=1e-5
                )
            if ended:
                assert np.abs(own["observations"][t + 1]).max() <= 0.05
                lengths[column // 4].append(length)
                length = 0
    assert min(lengths[0]) < max(lengths[0]) == 20
    for p, expected in lengths.items():
        assert sorted(recent.for_fitness.just_ended(recent.envs[p])) == [(n, n) for n in sorted(expected)]


@devices
def test_actions_are_drawn_with_the_policys_probabilities(device):
    config = small_config(
        env=on_device("Match", masked=True) | {"num_envs": 2000},
        ppo={"horizon": 4, "normalize_observations": False},
        **ONE,
    )

    def sharpened(members):
        members[0].models["agent"].network.weights["actor.2.bias"][:] = [0, 1, 2]
        return members

    with started_training(config, device, change=sharpened) as training:
        training.collect(0)
        steps = trajectory(training)
    for masked in range(3):
        weights = np.exp([0.0, 1, 2]) * (np.arange(3) != masked)
        drawn = steps.actions[..., 0][~steps.masks[:-1, :, masked]].astype(int)
        np.testing.assert_allclose(np.bincount(drawn, minlength=3) / len(drawn), weights / weights.sum(), atol=0.03)


@devices
@pytest.mark.parametrize("kwargs", [{"masked": True}, {"late": True}], ids=["masked", "late"])
def test_a_population_learns_on_one_instance_and_leaves_a_policy_that_plays(tmp_path, device, kwargs):
    sections = {"ppo": QUICK, "log": {"info_keys": ["right"]}, "train": {"device": device, "total_steps": 4000}}
    result, metrics = train_small(tmp_path, on_device("Match", **kwargs), **sections)
    assert (result.score, Match.live) == (4, 0)
    assert {row["episode_length"] for row in metrics} == {4}
    assert metrics[0]["fitness"] < 3.5 < metrics[-1]["fitness"] <= 4
    assert metrics[0]["info"]["right"] < metrics[-1]["info"]["right"]
    assert play(evopuffer.load_policy(tmp_path), 3).tolist() == [4] * 3
    assert (evopuffer.evaluate(tmp_path, episodes=7).returns, Match.live) == ([4] * 7, 0)


@devices
def test_images_are_learned_from(tmp_path, device):
    sections = {"ppo": QUICK | {"learning_rate": 3e-3}, "network": {"latent": 8}, "fitness": {"score_episodes": 32}}
    train = {"device": device, "total_steps": 2000}
    assert train_small(tmp_path, on_device("Spot") | {"num_envs": 16}, **sections, **ONE, train=train)[0].score == 1


@devices
def test_a_curriculum_sets_the_instances_parameters(tmp_path, device):
    stages = [{"parameters": {"pay": 0.5}, "threshold": 1.5}, {"parameters": {"pay": 3}}]
    sections = {"curriculum": {"stages": stages, "patience": 1}, "evolution": {"generations": 12}, "ppo": QUICK}
    result, metrics = train_small(
        tmp_path, on_device("Match"), **sections, train={"device": device, "total_steps": 5000}
    )
    best = {stage: max(row["fitness"] for row in metrics if row["stage"] == stage) for stage in (0, 1)}
    assert 1.5 < best[0] <= 2 < 9 < best[1] <= result.score == 12


@devices
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, device):
    def config(name):
        env = {"id": "tensor/cartpole", "reset_each_generation": True}
        sections = {"evolution": {"noise_gate": 0}, "ppo": {"critic_epochs": 1, "reuse_rollouts": 1}}
        return small_config(tmp_path / name, env, **sections, train={"device": device, "total_steps": 6000})

    evopuffer.train(config("whole"), quiet=True)
    with evopuffer.Trainer(config("broken"), quiet=True) as trainer:
        assert len(list(itertools.islice(trainer.generations(), 2))) == 2
    evopuffer.resume(tmp_path / "broken", quiet=True)
    for name in ("metrics.jsonl", "best/policy.safetensors"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "broken" / name).read_bytes()


@devices
def test_an_env_with_isaac_labs_interface_is_learned(tmp_path, device):
    sections = {"ppo": QUICK, "network": {"critic_only": ["critic"]}, "train": {"device": device, "total_steps": 8000}}
    result, metrics = train_small(tmp_path, on_device("isaac_like") | {"num_envs": 32}, **sections, **ONE)
    # An agent that always answers 0 gets -2/3 a step.
    assert result.score > -0.5
    assert {row["episode_length"] for row in metrics} == {5}


def test_gymnaxs_cartpole_is_learned(tmp_path):
    env = {"id": "gymnax/CartPole-v1", "num_envs": 32, "kwargs": {"max_steps_in_episode": 100}}
    ppo = {"learning_rate": 5e-3, "minibatch_size": 256, "reuse_rollouts": 0, "critic_epochs": 0, "epochs": 4}
    result, metrics = train_small(tmp_path, env, ppo=ppo, **ONE, train={"device": "cpu", "total_steps": 25_000})
    assert metrics[0]["fitness"] < 80 < 90 < result.score <= 100


def test_a_gymnax_step_is_the_raw_envs():
    import gymnax
    import jax

    env = build_simulator(load_settings({"env": {"id": "gymnax/Breakout-MinAtar"}}).env, 3, torch.device("cpu"))
    raw, params = gymnax.make("Breakout-MinAtar")
    env.reset(seed=0)
    state, ends = jax.tree.map(lambda leaf: leaf[1], env.unwrapped._state), False
    while not ends:
        observations, rewards, terminated, _, info = env.step(torch.tensor([0, 1, 2]))
        observation, state, reward, ends, _ = raw.step_env(jax.random.key(0), state, 1, params)
        np.testing.assert_array_equal((info["final_observation"] if ends else observations)[1], observation)
        assert (rewards[1].item(), terminated[1].item()) == (reward, ends)


def test_each_row_of_a_vmas_scenario_is_one_agent_of_the_raw_env():
    import vmas

    config = load_settings({"env": {"id": "vmas/navigation", "kwargs": {"n_agents": 2, "max_steps": 3}}})
    env, raw = build_simulator(config.env, 4, torch.device("cpu")), vmas.make_env("navigation", 4, n_agents=2)
    env.reset(seed=5)
    raw.reset(seed=5)
    for step in range(3):
        actions = torch.linspace(-1, 1, 16).reshape(8, 2)
        observations, rewards, _, truncated, info = env.step(actions)
        expected, expected_rewards, _, _ = raw.step([actions[0::2], actions[1::2]])
        for agent in range(2):
            assert torch.equal(info["final_obs"][agent::2], expected[agent])
            assert torch.equal(rewards[agent::2], expected_rewards[agent])
        assert truncated.tolist() == [step == 2] * 8
        assert torch.equal(observations, info["final_obs"]) == (step < 2)


def test_a_vmas_scenario_is_learned(tmp_path):
    env = {"id": "vmas/navigation", "num_envs": 127, "kwargs": {"n_agents": 2, "max_steps": 16, "collisions": False}}
    ppo = QUICK | {"gamma": 0.9, "minibatch_size": 256}
    sections = {"fitness": {"score_episodes": 64}, "train": {"device": "cpu", "total_steps": 20_000}}
    result, metrics = train_small(tmp_path, env, ppo=ppo, **ONE, **sections)
    assert result.score > metrics[0]["fitness"] + 0.2


def test_the_commands_check_and_train_a_device_env(tmp_path, capsys):
    assert main(["check", "tensor/cartpole"]) == 0
    checked = capsys.readouterr()
    assert checked.err == ""
    assert "warning" not in checked.out
    assert "workers" not in checked.out
    flags = ["--train.total_steps=5000", "--train.device=cpu", "--fitness.score_episodes=2"]
    assert main(["train", "tensor/cartpole", *flags, f"--train.run_dir={tmp_path}"]) == 0
    assert "\nwhy cpu: set by train.device\n" in capsys.readouterr().out
    steps = json.loads((tmp_path / "summary.json").read_text())["steps"]
    assert steps == read_rows(tmp_path / "generations.jsonl")[-1]["steps"]


FAULTS = {
    "device": "observation is on meta, and the run is on .*set train.device",
    "shape": r"observation has the shape \(2, 16\), and should have \(16, 2\)",
    "array": "observation should be a tensor.*check env.backend",
    "nan observation": "env 3 returned NaN or inf in its observation",
    "nan reward": "env 3 returned NaN or inf in its reward",
    "memory": "the GPU ran out of memory; lower env.num_envs",
}


@devices
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_mid_run_is_named_and_leaves_a_whole_checkpoint(tmp_path, device, fault):
    ppo = QUICK | {"horizon": 100, "minibatch_size": 1000}
    with pytest.raises(EvopufferError, match=FAULTS[fault]):
        train_small(tmp_path, on_device("Faulty", fault=fault, after=450), ppo=ppo, train={"device": device})
    checkpoint = read_checkpoint(checkpoints(tmp_path)[-1])
    assert checkpoint.run_state.generation >= 2
    for member in checkpoint.members:
        assert all(np.isfinite(own).all() for own in member.models["agent"].network.weights.values())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "tensor/cartpol"}, "unknown device env 'tensor/cartpol'.*tensor/cartpole"),
        ({"id": "CartPole-v1", "backend": "torch"}, "unknown device env"),
        ({"id": "builtins:dict", "backend": "torch"}, "gave a dict, which has no num_envs"),
        ({"id": "tensor/cartpole", "kwargs": {"num_envs": 3}}, "set env.num_envs"),
        ({"id": "tensor/cartpole", "kwargs": {"max_episode_step": 3}}, "max_episode_step"),
        ({"id": "tensor/cartpole", "workers": 2}, "remove env.workers"),
        ({"id": "tensor/cartpole", "wrappers": ["flatten"]}, "remove env.wrappers"),
        ({"id": "device_envs:Faulty"}, "env.backend"),
    ],
)
def test_a_wrong_env_is_refused_before_anything_is_written(tmp_path, env, message):
    with pytest.raises((ConfigError, EnvError), match=message):
        train_small(tmp_path / "run", env)
    assert not (tmp_path / "run").exists()
