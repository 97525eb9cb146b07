"""A policy's batches of actions, probabilities and values, and observations that only its critic reads."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import evopuffer
from evopuffer.cli.main import main
from evopuffer.errors import ConfigError

from helpers import probe, train_small
from space_envs import CASES

ALONE = {"population": {"size": 1}}
BRIEF = {"total_steps": 1000}


def trained(folder, env, **sections):
    return evopuffer.load_policy(train_small(folder, env, **ALONE | {"train": BRIEF} | sections)[0].run_dir)


@pytest.mark.parametrize("case", CASES)
def test_a_batch_of_actions_is_the_single_actions_in_a_vector_envs_layout(tmp_path, case):
    policy = trained(tmp_path, {"id": "space_envs:Echo", "kwargs": {"case": case}})
    observation_batch, action_batch = (batch_space(space, 7) for space, _ in CASES[case])
    observation_batch.seed(0)
    actions = policy.act_batch(observations := observation_batch.sample())
    assert action_batch.contains(actions)
    for observation, action in zip(
        iterate(observation_batch, observations), iterate(action_batch, actions), strict=True
    ):
        flat = (spaces.flatten(CASES[case][1][0], own) for own in (action, policy.act(observation)))
        np.testing.assert_allclose(*flat, atol=1e-5)


def test_probabilities_are_the_frequencies_of_sampled_actions_under_a_mask(tmp_path):
    policy = trained(tmp_path, probe("Weather"), ppo={"learning_rate": 1e-2})
    observations = {"luck": np.zeros((20_000, 1), np.float32), "sign": np.full(20_000, 2)}
    masks = np.tile([1, 0, 1, 1, 0, 1], (20_000, 1))
    policy.reset(0)
    actions = policy.act_batch(observations, masks, deterministic=False)
    probabilities = policy.probabilities(observations, masks=masks)
    assert probabilities[0] == pytest.approx(np.bincount(actions, minlength=6) / 20_000, abs=0.015)
    assert probabilities[0, [1, 4]].tolist() == [0, 0]
    assert policy.probabilities(observations, actions, masks) == pytest.approx(probabilities[0, actions])
    with pytest.raises(ValueError, match="is no batch"):
        policy.act_batch({"luck": np.zeros(1), "sign": 2})


@pytest.mark.parametrize("bounds", ["rescale", "clip", "tanh"])
def test_a_density_is_that_of_sampled_actions_in_the_envs_units(tmp_path, bounds):
    policy = trained(tmp_path, {"id": "Pendulum-v1", "action_bounds": bounds})
    observations = np.tile(np.float32([1, 0, 0]), (40_000, 1))
    policy.reset(0)
    counts, edges = np.histogram(policy.act_batch(observations, deterministic=False), 6, (-1.2, 1.2))
    densities = policy.probabilities(observations[:6], (edges[:-1] + 0.2)[:, None])
    assert densities == pytest.approx(counts / 40_000 / 0.4, abs=0.02)


def test_values_are_discounted_returns_in_the_envs_units(tmp_path):
    env = probe("Constant", reward=30.0, max_episode_steps=20)
    policy = trained(tmp_path, env, ppo={"gamma": 0.8}, train={"total_steps": 20_000})
    assert policy.values(np.zeros((2, 1), np.float32)) == pytest.approx([30 / (1 - 0.8)] * 2, rel=0.02)


def test_an_lstm_keeps_a_state_for_each_row_until_its_episode_starts_again(tmp_path):
    policy = trained(tmp_path, "Pendulum-v1", network={"recurrent": "lstm", "lstm_size": 8})
    observations, starts = np.random.default_rng(0).uniform(-1, 1, (5, 2, 3)).astype(np.float32), np.zeros((5, 2), bool)
    starts[3, 1] = True
    batches = [policy.act_batch(observations[t], deterministic=True, episode_starts=starts[t]) for t in range(5)]
    for row in range(2):
        policy.reset()
        for t in range(5):
            if starts[t, row]:
                policy.reset()
            assert policy.act(observations[t, row], deterministic=True) == pytest.approx(batches[t][row], rel=1e-3)


@pytest.mark.parametrize("engine", ["fused", "stacked"])
def test_a_privileged_key_helps_and_reaches_only_the_critic(tmp_path, engine):
    train, signs = {"total_steps": 6000, "engine": engine}, np.arange(6)
    settings = {"train": train, "ppo": {"learning_rate": 3e-3}}
    helped = trained(tmp_path / "helped", probe("Weather"), network={"critic_only": ["luck"]}, **settings)
    blind = trained(tmp_path / "blind", probe("Weather") | {"wrappers": [{"filter_keys": ["sign"]}]}, **settings)
    right = [policy.probabilities({"sign": signs}, signs).mean() for policy in (helped, blind)]
    assert right[0] > 0.8 > 0.5 > right[1]
    lucky = helped.values({"luck": np.float32([[-1], [1]]), "sign": signs[:2]})
    assert lucky[1] - lucky[0] == pytest.approx(60, rel=0.15)

    assert main(["export", str(tmp_path / "helped"), "--format", "onnx", "--out", str(tmp_path / "actor.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    assert [own.name for own in session.get_inputs()] == ["observation.sign"]
    assert session.run(None, {"observation.sign": signs})[0].tolist() == signs.tolist()
    assert evopuffer.resume(tmp_path / "helped", {"train.total_steps": 7000}, quiet=True).steps > 6000
    assert evopuffer.evaluate(tmp_path / "helped", 3, baseline="random").difference.mean >= 0


def test_an_lstm_never_reads_a_privileged_key(tmp_path):
    policy = trained(tmp_path, probe("Weather"), network={"critic_only": ["luck"], "recurrent": "lstm"})
    observations = {"luck": np.float32([[-2], [2]]), "sign": np.zeros(2, int)}
    (one, other), values = policy.probabilities(observations), policy.values(observations)
    assert one == pytest.approx(other)
    assert values[0] < values[1]


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (probe("Weather"), ["lucky"], "has only the keys luck, sign.*luck"),
        (probe("Weather"), ["luck", "sign"], "leaves the actor nothing"),
        ("CartPole-v1", ["luck"], "is no Dict"),
    ],
)
def test_a_privileged_key_has_to_be_one_key_among_others(tmp_path, env, keys, message):
    with pytest.raises(ConfigError, match=message):
        trained(tmp_path, env, network={"critic_only": keys})
