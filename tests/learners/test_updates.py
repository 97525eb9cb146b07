"""Whole updates of an island: against plain PyTorch, and each learner against the other."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP

from device_envs import devices, needs_cuda
from helpers import assert_same_tensors, random_network, small_config
from learning import collect_and_update, models, recorded_batches, started_training, trajectory
from plain_ppo import PlainAgent

RAW = {"normalize_observations": False, "normalize_rewards": False, **PLAIN_PPO}
SHORT_CARTPOLE = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 17}}
learners = pytest.mark.parametrize(
    ("engine", "device"), [("fused", "cpu"), ("stacked", "cpu"), pytest.param("stacked", "cuda", marks=needs_cuda)]
)


def unlike(genes):
    """Give each member its own random weights, and these genes."""

    def change(members):
        rng, spec = np.random.default_rng(0), members[0].first_spec
        return [
            replace(
                member.with_network(SINGLE_AGENT_GROUP, random_network(rng, spec.head, inputs=spec.inputs)), genes=own
            )
            for member, own in zip(members, genes, strict=True)
        ]

    return change


def plain_samples(agent, steps, ppo):
    """Return V-trace samples by a loop over each env, one env after the other, and their importance ratios."""
    horizon, envs = steps.rewards.shape
    finals = dict(
        zip(zip(steps.truncation_times, steps.truncation_columns, strict=True), steps.final_observations, strict=True)
    )
    rows = []
    with torch.no_grad():
        for n in range(envs):
            values = agent.value(steps.observations[:, n]).numpy()
            log_probs = agent.log_prob(steps.observations[:-1, n], steps.actions[:, n]).numpy()
            ratios, advantages, carried = np.minimum(np.exp(log_probs - steps.log_probs[:, n]), 1), np.zeros(horizon), 0
            for t in reversed(range(horizon)):
                after = values[t + 1]
                if steps.ended[t, n]:
                    after, carried = 0 if steps.terminated[t, n] else agent.value(finals[t, n][None]).item(), 0
                advantages[t] = (
                    steps.rewards[t, n] + ppo.gamma * after - values[t] + ppo.gamma * ppo.gae_lambda * carried
                )
                carried = ratios[t] * advantages[t]
            rows.append((steps.observations[:-1, n], steps.actions[:, n], log_probs, values[:-1], advantages, ratios))
    return [np.concatenate(field).astype(np.float32) for field in zip(*rows, strict=True)]


@learners
def test_a_member_keeps_its_islands_and_its_reused_steps_by_their_ratios_and_values_them_itself(engine, device):
    env = {"id": "Pendulum-v1", "num_envs": 16, "kwargs": {"max_episode_steps": 7}}
    config = small_config(env=env, ppo=RAW | {"reuse_rollouts": 1, "epochs": 1}, population={"size": 3})
    genes = [{"gamma": 0.5}, {"gae_lambda": 0.5, "learning_rate": 0.02}, {"reuse_rollouts": 0}]
    with started_training(config, device, unlike(genes), engine) as training:
        rollouts, kept_before = [], np.zeros(3)
        for _ in range(3):
            kept_before = len(rollouts) * np.nan_to_num([training.update_means(p)["kept_fraction"] for p in range(3)])
            with recorded_batches() as given:
                collect_and_update(training)
            rollouts.append([trajectory(training, p) for p in range(3)])
        logged = 3 * np.array([training.update_means(p)["kept_fraction"] for p in range(3)]) - kept_before

    for p, (batch, network) in enumerate(given):
        ppo, samples = training._config.ppo.with_genes(genes[p]), batch.samples
        parts = [
            plain_samples(PlainAgent(network), steps, ppo) for steps in rollouts[2] + rollouts[1] * ppo.reuse_rollouts
        ]
        features, actions, log_probs, values, advantages, ratios = map(np.concatenate, zip(*parts, strict=True))
        places = {row.tobytes(): i for i, row in enumerate(np.hstack([features, actions]))}
        kept = np.array([places[row.tobytes()] for row in np.hstack([samples.features, samples.actions])])
        np.testing.assert_allclose(samples.log_probs, log_probs[kept], atol=1e-4)
        np.testing.assert_allclose(samples.returns, (values + advantages)[kept], atol=1e-3)
        standardized = (advantages[kept] - advantages[kept].mean()) / advantages[kept].std()
        np.testing.assert_allclose(samples.advantages, standardized, atol=1e-3)
        assert logged[p] == pytest.approx(len(kept) / len(ratios))
        is_kept = np.isin(np.arange(len(ratios)), kept)
        for band in (ratios < 0.5, (ratios > 0.5) & (ratios < 0.999)):
            expected, variance = ratios[band].sum(), (ratios * (1 - ratios))[band].sum()
            assert band.sum() > 30
            assert abs(is_kept[band].sum() - expected) < 3.5 * variance**0.5
        assert is_kept[ratios == 1].all()


@learners
def test_the_magnet_is_the_policy_as_its_generation_began_and_lowers_the_advantage_of_what_has_gained_on_it(
    engine, device
):
    ppo = RAW | {"learning_rate": 0.01, "magnet_coef": 0.7}
    config = small_config(env=SHORT_CARTPOLE, ppo=ppo, population={"size": 1})
    with started_training(config, device, engine=engine) as training, recorded_batches() as given:
        for _ in range(3):
            collect_and_update(training)
        steps, magnet, (batch, network) = trajectory(training), PlainAgent(given[0].network), given[-1]
        training.begin_generation(training.snapshot()[0], [[0]])
        collect_and_update(training)

    features, actions, log_probs, values, advantages, _ = plain_samples(
        PlainAgent(network), steps, training._config.ppo
    )
    gains = log_probs - magnet.log_prob(features, actions).detach().numpy()
    assert gains.std() > 0.05
    order, found = np.argsort(features[:, 0]), np.argsort(batch.samples.features[:, 0])
    expected = (advantages - advantages.mean()) / advantages.std() - 0.7 * gains
    np.testing.assert_allclose(batch.samples.advantages[found], expected[order], atol=1e-3)
    np.testing.assert_allclose(batch.samples.returns[found], (values + advantages)[order], atol=1e-3)
    renewed = given[-1].batch.samples.advantages
    assert (renewed.mean(), renewed.std()) == pytest.approx((0, 1), abs=1e-4)


LSTM = {"recurrent": "lstm", "lstm_size": 6}
CASES = {
    "truncated": (SHORT_CARTPOLE, {}),
    "squashed": ({"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 17}, "action_bounds": "tanh"}, {}),
    "masked": ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, {}),
    "forced": ({"id": "space_envs:Dictating"}, {}),
    "idle": ({"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}}, {}),
    "offsets and markers": ({"id": "awkward_envs:Gauge", "kwargs": {"each_step": 50, "reading": "marker"}}, {}),
    "rare loss": ({"id": "awkward_envs:Gamble", "kwargs": {"chance": 0.01, "loss": 500}}, {}),
    "visible end": ({"id": "awkward_envs:Orchard", "kwargs": {"clock": "counter"}}, {}),
    "lstm": ({"id": "native/cartpole", "kwargs": {"max_episode_steps": 17}}, LSTM),
    "shared lstm": ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, LSTM | {"shared": True}),
    "idle lstm": ({"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}}, LSTM),
    "privileged lstm": ({"id": "probe_envs:Weather-v0"}, LSTM | {"critic_only": ["luck"]}),
    "shared layer": (SHORT_CARTPOLE, {"shared": True, "latent": 10}),
}


def assert_learners_agree(config, device, rollouts=3):
    results = []
    for engine, on in (("fused", "cpu"), ("stacked", device)):
        with started_training(config, on, engine=engine) as training:
            for rollout in range(rollouts):
                statistics = collect_and_update(training, rollout / 10)
                training.add_env_statistics(training._state.env_statistics)
            means = [training.update_means(p) for p in range(len(statistics))]
            results.append((models(training), statistics, means))

    (expected, logged, expected_means), (found, statistics, means) = results
    np.testing.assert_allclose(statistics, logged, rtol=1e-2, atol=1e-3)
    assert means == [pytest.approx(own, abs=1e-3, nan_ok=True) for own in expected_means]
    for own, other in zip(found, expected, strict=True):
        for key, tensors in other.network.tensor_sets.items():
            assert_same_tensors(own.network.tensor_sets[key], tensors, rtol=1e-3, atol=1e-4)
        assert own.return_moments.reward_scale == pytest.approx(other.return_moments.reward_scale, rel=1e-4)
    return statistics, means


@devices
@pytest.mark.parametrize("env", ["native/cartpole", "native/pendulum"])
def test_the_learners_agree_on_the_default_settings(device, env):
    statistics, means = assert_learners_agree({"env": {"id": env}, "train": {"total_steps": 100_000}}, device, 4)
    # Four members have learned from four rollouts of 512 steps, in minibatches of 64, and have rejected some.
    assert len(statistics) == 4
    assert 48 < statistics[0][0] <= 64
    assert all(0.8 < own["kept_fraction"] < 1 for own in means)


@devices
@pytest.mark.parametrize(("env", "network"), CASES.values(), ids=CASES)
def test_the_learners_agree_on_pooled_updates_with_reuse_and_several_minibatches(device, env, network):
    ppo = {"horizon": 24, "sequence_length": 5, "minibatch_size": 70, "reuse_rollouts": 1, "critic_epochs": 1}
    statistics, _ = assert_learners_agree(
        small_config(env=env, network=network, ppo=ppo, population={"size": 2}), device
    )
    assert min(sums[0] for sums in statistics) > 5


@devices
@pytest.mark.parametrize("network", [{}, LSTM, {"shared": True, "latent": 10}], ids=["mlp", "lstm", "shared layer"])
def test_the_learners_agree_on_islands_of_one_that_reuse_nothing(device, network):
    sections = {"population": {"size": 2}, "evolution": {"strategy": "none"}, "ppo": {"reuse_rollouts": 0}}
    _, means = assert_learners_agree(small_config(env=SHORT_CARTPOLE, network=network, **sections), device)
    assert {own["kept_fraction"] for own in means} == {1}


@devices
def test_a_large_batch_is_drawn_on_the_device_with_the_same_odds(monkeypatch, device):
    monkeypatch.setattr("evopuffer.learners.torch.samples._MOST_HOST_DRAWS", 0)
    config = small_config(
        env={"id": "native/pendulum", "num_envs": 32}, ppo=RAW | {"epochs": 3}, population={"size": 2}
    )
    with started_training(config, device, unlike([{}, {}]), "stacked") as training, recorded_batches() as given:
        collect_and_update(training)
        steps = [trajectory(training, p) for p in range(2)]
    batch, network = given[0]
    ratios = np.concatenate([plain_samples(PlainAgent(network), own, training._config.ppo)[-1] for own in steps])
    count, epochs = len(batch.samples.values), batch.order.reshape(3, -1)
    assert abs(count - ratios.sum()) < 3.5 * (ratios * (1 - ratios)).sum() ** 0.5 < 0.5 * (len(ratios) - count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert (epochs[0] != epochs[1]).mean() > 0.9


@learners
def test_an_actor_whose_finite_weights_overflow_has_diverged(engine, device):
    def overflowing(members):
        first, member, last = unlike([{}] * 3)(members)
        network = member.models[SINGLE_AGENT_GROUP].network
        huge = {name: np.full_like(network.weights[name], 3e38) for name in ("actor.2.bias", "actor.2.weight")}
        return [first, member.with_network(SINGLE_AGENT_GROUP, replace(network, weights=network.weights | huge)), last]

    with started_training(small_config(population={"size": 3}), device, overflowing, engine) as training:
        collect_and_update(training)
        assert [member.diverged for member in training.snapshot()[0]] == [False, True, False]


@learners
def test_an_island_that_diverges_leaves_the_others_as_they_would_have_been(engine, device):
    config = small_config(population={"size": 3}, evolution={"strategy": "none"})
    results = []
    for rate in (1e-3, 1e30):
        with started_training(config, device, unlike([{}, {"learning_rate": rate}, {}]), engine) as training:
            for _ in range(3):
                collect_and_update(training)
            results.append(training.snapshot()[0])
    assert [member.diverged for member in results[1]] == [False, True, False]
    for p in (0, 2):
        assert_same_tensors(*(own[p].models[SINGLE_AGENT_GROUP].network.weights for own in results))
