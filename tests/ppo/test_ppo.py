"""The parts of PPO around the gradient steps: returns, normalizers, sampling, schedules and whole rollouts."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.buffers import CHOSEN, DROPPED
from evopuffer.envs.spaces.actions import Head
from evopuffer.learners.fused.samples import compute_gae
from evopuffer.networks.forward import layer_outputs
from evopuffer.networks.member import new_network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkSpec
from evopuffer.pbt.genes import configured_genes
from evopuffer.ppo.batches import moments_of
from evopuffer.ppo.objective import settings_at
from evopuffer.ppo.policy import sample_actions

from helpers import CONTINUOUS, DISCRETE, ENGINES, probe, read_rows, small_config, train_small
from learning import (
    collect_and_update,
    recorded_batches,
    shuffled_minibatches,
    started_training,
)
from plain_ppo import PlainAgent

engines = pytest.mark.parametrize("engine", ENGINES)
ALONE = {"population": {"size": 1}}


def column(values, dtype):
    return np.array(values, dtype)[:, None]


def advantages(rewards, values, next_values, ended, gamma, gae_lambda, kinds=None):
    floats = column(values, np.float32), column(next_values, np.float32)
    flags = column(ended, bool), column(kinds or [CHOSEN] * len(ended), np.uint8)
    ratios = np.ones((len(rewards), 1), np.float32)
    return compute_gae(column(rewards, float), *floats, *flags, gamma, gae_lambda, ratios)[:, 0].tolist()


def test_returns_stop_at_the_end_of_an_episode():
    assert advantages([1, 1, 10, 100], [0] * 4, [0] * 4, [0, 0, 1, 0], 1.0, 1.0) == [12, 11, 10, 100]


def test_a_dropped_step_cuts_the_trace():
    assert advantages([1, 1, 50, 10], [0] * 4, [0] * 4, [0] * 4, 1.0, 1.0, [0, 0, DROPPED, 0]) == [2, 1, 0, 10]


def test_advantages_worked_by_hand():
    # The TD errors are 1 + 2 - 2 = 1, 2 + 4 - 4 = 2 and 3 + 1 - 1 = 3; the trace is cut after the second.
    assert advantages([1, 2, 3], [2, 4, 1], [4, 8, 2], [0, 1, 0], 0.5, 0.5) == [1.5, 2, 3]


@engines
@pytest.mark.parametrize(
    ("length", "expected"),
    # A critic that cannot see the time learns the mean of the five steps' discounted returns.
    [(None, 10), (5, np.mean([(1 - 0.9**left) / 0.1 for left in range(1, 6)]))],
    ids=["truncated", "both flags"],
)
def test_the_value_bootstraps_through_a_time_limit_but_not_a_termination(tmp_path, engine, length, expected):
    ppo = {"gamma": 0.9, "gae_lambda": 1, "normalize_rewards": False, "learning_rate": [0.02, 0], "horizon": 20}
    env = probe("Constant", length=length, max_episode_steps=5)
    train_small(tmp_path, env, ppo=ppo, train={"engine": engine, "total_steps": 8000}, **ALONE)

    weights = {name.removeprefix("agent/"): a for name, a in load_file(tmp_path / "best/policy.safetensors").items()}
    spec = NetworkSpec(1, DISCRETE, (16, 16), (16, 16), "tanh")
    assert layer_outputs(spec, weights, "critic", np.zeros(1, np.float32))[-1] == pytest.approx(expected, rel=0.02)


class Replay:
    """Repeats one member's env steps and normalization in plain Gymnasium, NumPy and PyTorch."""

    def __init__(self, env_id, time_limit, seeds, genes):
        self.envs = [gymnasium.make(env_id, max_episode_steps=time_limit) for _ in seeds]
        self.latest = [env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.gamma, self.gae_lambda = genes["gamma"], genes["gae_lambda"]
        self.seen = []
        self.discounted = []
        self.running = np.zeros(len(seeds))

    def rollout(self, agent, actions):
        """Return the features, values and advantages that these actions, in [T, N] order, should have led to."""
        mean, variance = (np.mean(self.seen, 0), np.var(self.seen, 0)) if self.seen else (0, 1)

        def features(observation):
            z = (observation - mean) / np.sqrt(variance + 1e-8)
            size = np.interp(np.abs(z), [0, 5, 50, 1000], [0, 5, 5 + 45 / 16, 5 + 45 / 16 + 950 / 256])
            return (np.sign(z) * size).astype(np.float32)

        def value(observation):
            return agent.value(features(observation)[None]).item()

        steps = []
        count = len(self.envs)
        for index, raw in enumerate(actions):
            env, before = self.envs[index % count], self.latest[index % count]
            action = int(raw[0]) if agent.log_std is None else 2 * np.clip(raw, -1, 1)
            after, reward, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
            steps.append((features(before), value(before), reward, 0 if terminated else value(after), ended))
            self.seen.append(before)
            self.discounted.append(reward + self.gamma * self.running[index % count])
            self.running[index % count] = 0 if ended else self.discounted[-1]
            self.latest[index % count] = env.reset()[0] if ended else after

        inputs, values, rewards, next_values, ended = map(np.array, zip(*steps, strict=True))
        td_errors = rewards / np.std(self.discounted) + self.gamma * next_values - values
        gae = np.zeros(len(steps))
        for start in range(len(steps)):
            for ahead, index in enumerate(range(start, len(steps), count)):
                gae[start] += (self.gamma * self.gae_lambda) ** ahead * td_errors[index]
                if ended[index]:
                    break
        return inputs, values, gae


@engines
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_what_each_member_learns_from_matches_a_replay_on_the_raw_env(engine, env_id):
    env = {"id": env_id, "kwargs": {"max_episode_steps": 17}, "num_envs": 3}
    sections = {"population": {"size": 3}, "evolution": {"pooling": False}, "ppo": PLAIN_PPO}
    sections["evolution"]["genes"] = dict.fromkeys(["reuse_rollouts", "critic_epochs"], "frozen")
    with started_training(small_config(env=env, **sections), engine=engine) as training:
        seeds = np.arange(9).reshape(3, 3)
        replays = [Replay(env_id, 17, seeds[p], member.genes) for p, member in enumerate(training.members)]
        for _ in range(3):
            with recorded_batches() as given:
                collect_and_update(training)
            for replay, (batch, network) in zip(replays, given, strict=True):
                agent = PlainAgent(network)
                samples = batch.samples
                features, values, gae = replay.rollout(agent, samples.actions)
                log_probs = agent.log_prob(features, samples.actions).detach()
                np.testing.assert_allclose(samples.features, features, atol=1e-4)
                np.testing.assert_allclose(samples.log_probs, log_probs, atol=1e-4)
                np.testing.assert_allclose(samples.values, values, atol=1e-4)
                np.testing.assert_allclose(samples.returns, values + gae, atol=1e-3)
                np.testing.assert_allclose(samples.advantages, (gae - gae.mean()) / gae.std(), atol=1e-3)


FIRST_MINIBATCH = {
    "clipped": "Pendulum-v1",
    "squashed": {"id": "Pendulum-v1", "action_bounds": "tanh"},
    "discrete": "CartPole-v1",
    "far": probe("FarSign"),
    "nested": {"id": "space_envs:Echo", "kwargs": {"case": "nested"}},
    "masked": {"id": "space_envs:Legal", "kwargs": {"origin": "info"}},
    "forced": {"id": "space_envs:Dictating"},
}


@engines
@pytest.mark.parametrize("env", FIRST_MINIBATCH.values(), ids=FIRST_MINIBATCH)
def test_the_ratio_is_one_on_the_first_minibatch(tmp_path, engine, env):
    ppo = {"epochs": 1, "minibatch_size": 10_000, "clip_range": 1e-4, "learning_rate": 0.01} | PLAIN_PPO
    train = {"engine": engine, "total_steps": 4000}
    _, metrics = train_small(tmp_path, env, ppo=ppo, evolution={"strategy": "none"}, train=train)
    assert {row["clip_fraction"] for row in metrics} == {0}
    assert max(abs(row["approx_kl"]) for row in metrics) < 1e-6


@pytest.mark.parametrize(
    ("samples", "size", "expected"),
    [(65, 64, [65]), (128, 64, [64, 64]), (100, 64, [64, 36]), (10, 64, [10]), (1, 1, [1]), (140, 64, [64, 76])],
)
def test_minibatches_use_every_sample_once_an_epoch(samples, size, expected):
    order, bounds = shuffled_minibatches(samples, 3, size, np.random.default_rng(0))
    assert np.diff(bounds).tolist() == 3 * expected
    assert (np.sort(order.reshape(3, samples)) == np.arange(samples)).all()


@engines
@pytest.mark.parametrize(("horizon", "size"), [(65, 64), (8, 4096), (1, 1)])
def test_awkward_rollout_sizes_train_without_nan(tmp_path, engine, horizon, size):
    ppo = {"horizon": horizon, "minibatch_size": size, "epochs": 2} | PLAIN_PPO
    env, train = {"id": "native/cartpole", "num_envs": 1}, {"engine": engine, "total_steps": 300}
    _, metrics = train_small(tmp_path, env, ppo=ppo, train=train, evolution={"generations": 1000}, **ALONE)
    assert all(np.isfinite(row["value_loss"]) for row in metrics)
    last = read_rows(tmp_path / "generations.jsonl")[-1]
    assert sum(row["gradient_steps"] for row in metrics) == 2 * (last["steps"] - last["evaluation_steps"]) / horizon


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_running_moments_equal_those_of_all_the_data(sizes):
    rng = np.random.default_rng(0)
    batches = [(1000 + rng.standard_normal((size, 3))).astype(np.float32) for size in sizes]
    moments = Moments.empty(3)
    for batch in batches:
        padded = np.vstack([batch, np.full((2, batch.shape[1]), np.nan)])
        moments = moments.joined(moments_of(padded, np.arange(len(padded)) < len(batch)))
    everything = np.concatenate(batches, dtype=float)
    np.testing.assert_allclose(moments.mean, everything.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, everything.var(axis=0), atol=1e-9)


def draw(head, outputs, greedy=False, count=40_000, mask=()):
    actions, log_probs = np.empty((count, head.action_size), np.float32), np.empty(count, np.float32)
    noise = head.draw_noise(np.random.default_rng(0), (count,))
    outputs, masks = np.tile(np.float32(outputs), (1, count, 1)), np.tile(np.array(mask, bool), (count, 1))
    layout = head.starts, head.is_squashed
    sample_actions(np.arange(count)[None], outputs, *layout, masks, noise, greedy, actions, log_probs)
    return actions, log_probs


def test_categorical_draws_follow_the_softmax():
    logits = 500 + np.log([0.1, 0.6, 0.3])
    actions, _ = draw(DISCRETE, logits)
    np.testing.assert_allclose(np.bincount(actions[:, 0].astype(int)) / len(actions), [0.1, 0.6, 0.3], atol=0.01)
    assert (draw(DISCRETE, logits, greedy=True)[0] == 1).all()


def test_gaussian_draws_follow_the_mean_and_deviation():
    outputs = [3, -1, np.log(0.5), np.log(2)]
    actions, log_probs = draw(CONTINUOUS, outputs)
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [[3, -1], [0.5, 2]], atol=0.03)
    normal = torch.distributions.Normal(torch.tensor([3.0, -1]), torch.tensor([0.5, 2]))
    np.testing.assert_allclose(log_probs, normal.log_prob(torch.tensor(actions)).sum(1), atol=1e-4)
    assert (draw(CONTINUOUS, outputs, greedy=True)[0] == [3, -1]).all()


def test_a_mixed_draw_has_the_density_of_what_the_env_gets():
    head = Head((3, 2), 1, squashed=(0,))
    logits = np.log([0.1, 0.6, 0.3, 0.8, 0.2])
    actions, log_probs = draw(head, [*logits, 0.5, np.log(0.7)], mask=[1, 0, 1, 1, 1])
    first, second = actions[:, 0].astype(int), actions[:, 1].astype(int)
    expected = np.outer([0.25, 0, 0.75], [0.8, 0.2])
    np.testing.assert_allclose(np.bincount(2 * first + second) / len(actions), expected.ravel(), atol=0.01)

    normal = torch.distributions.Normal(torch.tensor(0.5, dtype=float), 0.7)
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    densities = squashed.log_prob(torch.tensor(actions[:, 2], dtype=float).tanh()).numpy()
    np.testing.assert_allclose(log_probs, np.log(expected[first, second]) + densities, atol=1e-4)
    assert (draw(head, [*logits, 0.5, 0], greedy=True, mask=[1, 0, 1, 0, 1])[0] == [2, 1, 0.5]).all()


def test_a_diverged_network_still_gives_its_env_a_valid_action():
    assert (draw(DISCRETE, [np.nan] * 3, count=5)[0] == 0).all()
    assert (draw(DISCRETE, [np.nan] * 3, count=5, mask=[0, 1, 0])[0] == 1).all()
    actions, log_probs = draw(CONTINUOUS, [np.nan, 0, 0, 1000], count=5)
    assert np.isfinite(actions).all()
    assert np.isnan(log_probs).all()


def test_schedules_are_linear_and_a_gene_scales_the_whole_schedule():
    ppo = {"learning_rate": [1e-3, 2e-4], "clip_range": [0.2, 0], "value_clip_range": [1, 3]}
    config = load_settings(small_config(ppo=ppo))
    genes = {**configured_genes(config), "learning_rate": 2e-3}
    for progress, expected in [(0, (2e-3, 0.2, 1)), (0.25, (1.6e-3, 0.15, 1.5)), (1, (4e-4, 0, 3))]:
        assert settings_at(config.ppo.with_genes(genes), progress)[:3] == pytest.approx(expected)


def test_the_logged_rate_follows_the_schedule_over_the_budget(tmp_path):
    env = probe("Constant", length=20, max_episode_steps=20)
    _, metrics = train_small(tmp_path, env, ppo={"learning_rate": [1e-3, 0]}, fitness={"min_episodes": 1}, **ALONE)
    # One episode of 20 steps is held back from the budget, in case fitness needs an evaluation episode.
    for row in (row for row in metrics if not row["evaluation_episodes"]):
        before_last_rollout = row["steps"] - 4 * 32
        assert row["learning_rate"] == pytest.approx(1e-3 * (1 - before_last_rollout / 9980))
    assert metrics[-1]["learning_rate"] < 1e-4


def test_new_weights_are_orthogonal_with_each_layers_gain():
    config = NetworkConfig(first_layer_init="orthogonal")
    network = new_network(NetworkSpec(5, CONTINUOUS, (32, 8), (12,), "tanh"), config, np.random.default_rng(0))
    gains = {"actor.0": 2**0.5, "actor.1": 2**0.5, "actor.2": 0.01, "critic.0": 2**0.5, "critic.1": 1}
    for layer, gain in gains.items():
        np.testing.assert_allclose(np.linalg.svdvals(network.weights[f"{layer}.weight"]), gain, rtol=1e-5)
        assert not network.weights[f"{layer}.bias"].any()


@pytest.mark.parametrize("inputs", [3, 900])
def test_a_fan_in_first_layer_has_the_same_spread_for_any_number_of_inputs(inputs):
    rng = np.random.default_rng(0)
    weights = new_network(NetworkSpec(inputs, CONTINUOUS, (400,), (400,), "tanh"), NetworkConfig(), rng).weights
    observations = rng.standard_normal((2000, inputs))
    for part, deviation in {"actor": 0.7, "critic": 1}.items():
        assert (observations @ weights[f"{part}.0.weight"].T).std() == pytest.approx(deviation, rel=0.05)
        assert weights[f"{part}.0.bias"].std() == pytest.approx(0.7 * deviation, rel=0.1)


def test_every_order_of_the_samples_is_equally_likely():
    order, _ = shuffled_minibatches(4, 24_000, 4, np.random.default_rng(0))
    orders, counts = np.unique(order.reshape(-1, 4), axis=0, return_counts=True)
    assert orders.tolist() == sorted(map(list, itertools.permutations(range(4))))
    # A count's standard deviation is 31.
    assert abs(counts - 1000).max() < 120
