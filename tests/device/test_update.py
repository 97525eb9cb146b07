"""The update on the device, against plain PyTorch and against the update that the host prepares."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.learners.torch.ppo import GradientSteps
from evopuffer.ppo.device.samples import BucketSamples
from evopuffer.ppo.objective import Batch, Samples
from evopuffer.ppo.update import settings_at

from device_envs import devices, models, started_trainer
from helpers import assert_same_tensors, random_network, small_config
from plain_ppo import PlainAgent

RAW = {"normalize_observations": False, "normalize_rewards": False, **PLAIN_PPO}
SHORT_CARTPOLE = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 17}}
SHAPES = [{"actor": (16, 16)}, {"actor": (21,), "critic": (9, 5, 6)}, {"actor": (5, 3, 8), "activation": "relu"}]
GENES = [
    {"gamma": 0.9, "epochs": 2, "minibatch_size": 32},
    {"gae_lambda": 0.5, "epochs": 3, "minibatch_size": 50, "learning_rate": 3e-3, "clip_range": 0.01},
    {"epochs": 1, "minibatch_size": 1000, "entropy_coef": 0.3},
]


def unlike(genes):
    def change(members):
        rng, spec = np.random.default_rng(0), members[0].first_spec
        networks = [random_network(rng, spec.head, inputs=spec.inputs, **shape) for shape in SHAPES]
        return [
            replace(member.with_network(SINGLE_AGENT_GROUP, network), genes=own)
            for member, network, own in zip(members, networks, genes, strict=True)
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


def standardized(advantages, weights):
    mean = np.average(advantages, weights=weights)
    return ((advantages - mean) / np.sqrt(np.average((advantages - mean) ** 2, weights=weights))).astype(np.float32)


@devices
def test_unlike_members_take_the_steps_of_plain_ppo_on_every_sample_once_an_epoch(device):
    config = small_config(env=SHORT_CARTPOLE, ppo=RAW, population={"size": 3}, evolution={"strategy": "none"})
    drawn, weighted, minibatch, accumulate = [], [], BucketSamples.minibatch, GradientSteps.accumulate
    with (
        mock.patch("evopuffer.learners.torch.graphs.has_graphs", return_value=False),
        mock.patch.object(BucketSamples, "minibatch", lambda *given: drawn.append(given[1].cpu()) or minibatch(*given)),
        mock.patch.object(
            GradientSteps, "accumulate", lambda *given: weighted.append(given[3].cpu()) or accumulate(*given)
        ),
        started_trainer(config, device, change=unlike(GENES)) as trainer,
    ):
        before = models(trainer)
        trainer.collect(0.25)
        statistics, rollout = trainer.update(0.25, 1), trainer.collector.rollouts[SINGLE_AGENT_GROUP]
        after = models(trainer)

    # The members' 8, 9 and 1 gradient steps are taken side by side.
    assert len(drawn) == 9
    for p, genes in enumerate(GENES):
        agent, ppo = PlainAgent(before[p].network), trainer._config.ppo.with_genes(genes)
        minibatches = [
            own[p][used[p] > 0].numpy() % 128 for own, used in zip(drawn, weighted, strict=True) if used[p].any()
        ]
        order = np.concatenate(minibatches)
        assert (np.sort(order.reshape(genes["epochs"], -1)) == np.arange(128)).all()
        features, actions, log_probs, values, advantages, ratios = plain_samples(agent, rollout.trajectory(p), ppo)
        masks, chosen = np.zeros((128, 0), bool), np.ones(128, bool)
        fields = log_probs, values, standardized(advantages, ratios), values + advantages
        bounds = np.cumsum([0, *map(len, minibatches)])
        history = agent.update(
            Batch(Samples(features, actions, masks, chosen, *fields), order, bounds, settings_at(ppo, 0.25))
        )
        assert_same_tensors(after[p].network.weights, agent.tensors(), atol=2e-5)
        np.testing.assert_allclose(statistics[p][0], [len(history), *history.sum(0)], rtol=1e-3, atol=1e-4)


@devices
@pytest.mark.parametrize("pools", [True, False])
def test_shared_and_reused_steps_count_by_their_importance_ratios(device, pools):
    ppo = RAW | {"reuse_rollouts": 1, "epochs": 1, "minibatch_size": 10_000, "max_grad_norm": None, "entropy_coef": 0}
    evolution = {"pooling": True} if pools else {"pooling": False, "shared_rollouts": 1}
    config = small_config(env=SHORT_CARTPOLE, ppo=ppo, population={"size": 3}, evolution=evolution)
    genes = [{"gamma": 0.9}, {"learning_rate": 0.02}, {"reuse_rollouts": 0}]
    with started_trainer(config, device, change=unlike(genes)) as trainer:
        rollouts = []
        for _ in range(3):
            before = models(trainer)
            trainer.collect(0)
            trainer.update(0, 3)
            rollouts.append([trainer.collector.rollouts[SINGLE_AGENT_GROUP].trajectory(p) for p in range(3)])
        after = models(trainer)

    for p in range(3):
        agent, own = PlainAgent(before[p].network), trainer._config.ppo.with_genes(genes[p])
        new, old = (
            (rollouts[2], rollouts[1]) if pools else ([rollouts[2][p], rollouts[2][(p + 1) % 3]], [rollouts[1][p]])
        )
        parts = [plain_samples(agent, steps, own) for steps in new + old * own.reuse_rollouts]
        features, actions, log_probs, values, advantages, ratios = map(np.concatenate, zip(*parts, strict=True))
        assert 0.1 < np.mean(ratios < 0.99) < 0.9
        gains = (agent.log_prob(features, actions) - torch.tensor(log_probs)).exp() * torch.tensor(
            standardized(advantages, ratios)
        )
        errors = agent.value(features) - torch.tensor(values + advantages)
        ((own.value_coef * errors**2 / 2 - gains) @ torch.tensor(ratios / ratios.sum())).backward()
        moments = [model.network.optimizer["first_moments"] for model in (before[p], after[p])]
        gradients = {name: 10 * moments[1][name] - 9 * moments[0][name] for name in moments[0]}
        assert_same_tensors(gradients, agent.tensors(lambda parameter: parameter.grad), rtol=1e-3, atol=5e-5)


LSTM = {"recurrent": "lstm", "lstm_size": 6}
CASES = {
    "truncated": (SHORT_CARTPOLE, {}),
    "squashed": ({"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 17}, "action_bounds": "tanh"}, {}),
    "masked": ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, {}),
    "forced": ({"id": "space_envs:Dictating"}, {}),
    "idle": ({"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}}, {}),
    "lstm": (SHORT_CARTPOLE, LSTM),
    "shared lstm": (SHORT_CARTPOLE, LSTM | {"shared": True}),
    "images": ({"id": "pixel_envs:Catch"}, {"latent": 8}),
}


@devices
@pytest.mark.parametrize(("env", "network"), CASES.values(), ids=CASES)
def test_with_one_minibatch_an_epoch_the_device_computes_what_the_host_does(device, env, network):
    ppo = {"reuse_rollouts": 0, "critic_epochs": 2, "minibatch_size": 10_000, "sequence_length": 8}
    sections = {"population": {"size": 3}, "evolution": {"strategy": "random_search"}}
    sections["evolution"]["genes"] = {"minibatch_size": "frozen", "width": {"min": 4, "max": 20}, "depth": {}}
    results = []
    for on_device in (False, True):
        with started_trainer(small_config(env=env, network=network, ppo=ppo, **sections), device, on_device) as trainer:
            for progress in (0, 0.4):
                trainer.collect(progress)
                statistics = trainer.update(progress, 2)
            results.append((models(trainer), statistics, trainer.training_means()))

    (expected, *logged), (found, statistics, means) = results
    for p, (own, other) in enumerate(zip(found, expected, strict=True)):
        for key, tensors in other.network.tensor_sets.items():
            assert_same_tensors(own.network.tensor_sets[key], tensors, rtol=1e-3, atol=1e-4)
        for name in ("observation_moments", "return_moments"):
            if moments := getattr(other, name):
                assert_same_tensors(vars(getattr(own, name)), vars(moments), rtol=1e-3, atol=1e-5)
        np.testing.assert_allclose(statistics[p][0], logged[0][p][0], rtol=1e-2, atol=1e-4)
        assert means[p] == pytest.approx(logged[1][p], abs=1e-3, nan_ok=True)


@devices
def test_an_actor_whose_finite_weights_overflow_has_diverged(device):
    def overflowing(members):
        first, member, last = unlike([{}] * 3)(members)
        network = member.models[SINGLE_AGENT_GROUP].network
        huge = {name: np.full_like(network.weights[name], 3e38) for name in ("actor.0.bias", "actor.1.weight")}
        return [first, member.with_network(SINGLE_AGENT_GROUP, replace(network, weights=network.weights | huge)), last]

    config = small_config(env="tensor/cartpole", population={"size": 3}, evolution={"strategy": "none"})
    with started_trainer(config, device, change=overflowing) as trainer:
        trainer.collect(0)
        trainer.update(0, 1)
        assert [member.diverged for member in trainer.snapshot()[0]] == [False, True, False]


@devices
def test_a_member_that_diverges_leaves_the_others_as_they_would_have_been(device):
    config = small_config(env="tensor/cartpole", population={"size": 3}, evolution={"strategy": "none"})
    results = []
    for rate in (1e-3, 1e30):
        with started_trainer(config, device, change=unlike([{}, {"learning_rate": rate}, {}])) as trainer:
            for _ in range(3):
                trainer.collect(0)
                trainer.update(0, 3)
            results.append(trainer.snapshot()[0])
    assert [member.diverged for member in results[1]] == [False, True, False]
    for p in (0, 2):
        assert_same_tensors(*(own[p].models[SINGLE_AGENT_GROUP].network.weights for own in results))
