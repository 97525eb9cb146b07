"""The Q-critic's targets and gradient steps, against hand calculations, plain PyTorch, and a task with known values."""

import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import evopuffer
from evopuffer.envs.spaces.actions import Head
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.q_learning import q_logits, trained
from evopuffer.networks.member import Model
from evopuffer.networks.q_critic import new_q_critic
from evopuffer.networks.spec import NetworkSpec
from evopuffer.ppo.replay import QOptions, Replay, Steps
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.storage.replay_files import read_replay
from evopuffer.storage.store import read_checkpoint

from device_envs import needs_cuda
from helpers import checkpoints, random_network

BINS = torch.linspace(-1.1, 1.1, 51)


def numbered_replay(capacity):
    """Step n has the observation n and the reward 2^n. Step 3 terminates, 5 is truncated, and 7 ends its rollout."""
    replay, numbers = Replay(NetworkSpec(1, Head(dimensions=1), (2,), (2,), "tanh"), capacity), np.arange(8)
    column = numbers[:, None].astype(np.float32)
    ends = numbers == 3, np.isin(numbers, [3, 5]), ~np.isin(numbers, [3, 5, 7])
    steps = Steps(column, column, column + 0.5, 2.0**numbers, *ends)
    for part in (slice(5), slice(5, None)):
        replay.add(Steps._make(field[part] for field in steps))
    return replay


@pytest.mark.parametrize("capacity", [8, 6])
def test_a_target_stops_at_the_end_of_an_episode_or_a_rollout(capacity):
    replay, numbers = numbered_replay(capacity), np.arange(2, 8)
    assert (replay.start, replay.end) == (8 - capacity, 8)
    found = replay.transitions(numbers, 3, 0.5, ReturnRules())
    assert found.observations.ravel().tolist() == found.actions.ravel().tolist() == numbers.tolist()
    assert found.rewards.tolist() == [4 + 4, 8, 16 + 16, 32, 64 + 64, 128]
    assert found.discounts.tolist() == [0, 0, 0.25, 0.5, 0.25, 0.5]
    assert found.next_observations.ravel().tolist() == [3.5, 3.5, 5.5, 5.5, 7.5, 7.5]
    at_real_ends = replay.transitions(numbers, 3, 0.5, ReturnRules(bootstraps_truncation=False))
    assert at_real_ends.discounts.tolist() == [0, 0, 0, 0, 0.25, 0.5]
    assert replay.largest_return(0.5, ReturnRules()) == 128 / 0.5 + 8


def test_a_target_has_at_most_the_rewards_that_were_asked_for():
    found = numbered_replay(8).transitions(np.array([0]), 3, 0.5, ReturnRules())
    assert (found.rewards.item(), found.discounts.item(), found.next_observations.item()) == (3, 0.125, 2.5)


def plain_mlp(arrays, between):
    layers = []
    for weight, bias in zip(arrays[::2], arrays[1::2], strict=True):
        layer = nn.Linear(*weight.shape[::-1])
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        layers += [layer, *between(len(bias))]
    return nn.Sequential(*layers[: -len(between(1))])


def adam_after(steps, module, rate, weight_decay=0):
    """Its moments are 0, but its bias corrections are those of so many steps."""
    optimizer = torch.optim.AdamW(module.parameters(), rate, eps=1e-5, weight_decay=weight_decay)
    for tensor in module.parameters():
        zeros = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[tensor] = {"step": torch.tensor(float(steps)), **zeros}
    return optimizer


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_round_of_updates_is_that_of_plain_pytorch(device):
    rng = np.random.default_rng(0)
    # The bounds are so near that many means lie beyond them. The first two features are the critic's alone.
    low, high = torch.tensor([-0.5, 0.0]), torch.tensor([0.5, 2.0])
    network = random_network(rng, Head(dimensions=2, bounds=((0, -0.5, 0.5), (1, 0.0, 2.0))), inputs=3, state=2)
    critic = replace(new_q_critic(network.spec, rng), updates=256)
    x, u, y = (rng.standard_normal((500, size), np.float32) for size in (5, 2, 5))
    rewards, ended = x[:, 0] * u[:, 0].astype(float), np.arange(500) % 5 == 0
    replay = Replay(network.spec, 500)
    replay.add(Steps(x, u, y, rewards, ended, ended, np.zeros(500, bool)))
    options = QOptions(256 + 16, 0.6, 0.75, ReturnRules(), np.random.default_rng(1))
    with torch.no_grad():
        model, losses = trained(
            Model(network, None, None, critic), replay, options, DeviceLink(torch.device(device)), lambda: False
        )

    rng, unit = np.random.default_rng(1), abs(rewards[~ended]).max() / 0.4 + abs(rewards[ended]).max()
    rows = rng.integers(500, size=(16, 256))
    noises, next_noises = torch.tensor(0.35 * 0.475 * rng.standard_normal((2, 16, 256, 2), np.float32))
    q = plain_mlp(
        list(critic.tensor_sets["weights"].values()), lambda size: [nn.LayerNorm(size, 1e-5, False), nn.ReLU()]
    )
    actor = plain_mlp([array for layer in network.layers("actor") for array in layer], lambda size: [nn.Tanh()])
    target, first_actor = copy.deepcopy(q), copy.deepcopy(actor)
    q_adam, actor_adam = adam_after(256, q, 2.5e-3, 0.1), adam_after(0, actor, 1e-3)
    x, u, y, rewards, ended = map(torch.tensor, (x, u, y, np.float32(rewards / unit), ended))

    def scaled(actions):
        return 2 * (actions - low) / (high - low) - 1

    def value(module, features, actions):
        return (module(torch.cat([features, actions], 1)).softmax(1) * BINS).sum(1)

    expected_losses = []
    for step, (at, noise, next_noise) in enumerate(zip(rows, noises, next_noises, strict=True), 1):
        with torch.no_grad():
            next_actions = (scaled(first_actor(y[at, 2:])) + next_noise).clamp(-1, 1)
            goals = rewards[at] + 0.6 * ~ended[at] * value(target, y[at], next_actions)
            densities = torch.distributions.Normal(goals[:, None], 0.75 * 2.2 / 50).log_prob(BINS).exp()
        logits = q(torch.cat([x[at], scaled(u[at]).clamp(-1, 1)], 1))
        loss = -(densities / densities.sum(1, keepdim=True) * logits.log_softmax(1)).sum(1).mean()
        descend(q_adam, loss)
        expected_losses.append(loss.item())
        if step % 2 == 0:
            means = scaled(actor(x[at, 2:]))
            actions = (means + noise).clamp(-1, 1).detach().requires_grad_()
            (slopes,) = torch.autograd.grad(value(q, x[at], actions).sum(), actions)
            points_outward = (means.abs() > 1) & (slopes.sign() == means.sign())
            gain = torch.where(points_outward, 0, slopes / slopes.square().mean().sqrt()) * means
            descend(actor_adam, ((means.abs() - 1).relu().square() + 0.01 * means.square() - gain).sum(1).mean())

    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    sets, actor_arrays = model.q_critic.tensor_sets, [a for layer in model.network.layers("actor") for a in layer]
    slow = [old.lerp(new, 1 - 0.98**16) for old, new in zip(target.parameters(), q.parameters(), strict=True)]
    found = [*sets["weights"].values(), *sets["target"].values(), *actor_arrays]
    for array, tensor in zip(found, [*q.parameters(), *slow, *actor.parameters()], strict=True):
        # A ReLU at its kink may take either side, so a few weights differ by more.
        assert np.abs(array - tensor.detach().numpy()).mean() < 1e-4
    np.testing.assert_allclose(np.exp(model.network.weights["log_std"]), [0.2375, 0.475], rtol=1e-6)


class TwoEndings(gym.Env):
    """A step pays 1 - (action - 0.2)^2. In state 0 it terminates. In state 1 the second step is truncated."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.integers(2, size=1).astype(np.float32), 0
        return self.state, {}

    def step(self, action):
        self.time += 1
        return self.state, float(1 - (action[0] - 0.2) ** 2), bool(self.state[0] == 0), self.time == 2, {}


def test_the_values_are_the_known_ones_with_termination_and_truncation(tmp_path):
    config = {
        "env": {"id": TwoEndings, "workers": 0},
        "q_critic": {"alone": True, "updates_per_step": 0.4},
        "ppo": {"gamma": 0.3, "bootstrap_truncation": True, "normalize_observations": False, "horizon": 16},
        "train": {"total_steps": 6000, "run_dir": str(tmp_path)},
    }
    evopuffer.train(config, quiet=True)
    model = read_checkpoint(checkpoints(tmp_path)[-1]).members[0].models["agent"]
    tensors = [torch.tensor(array) for array in model.q_critic.tensor_sets["weights"].values()]
    inputs = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.tensor([-0.6, 0.2, 0.8]))
    values = model.return_moments.reward_scale * (q_logits(tensors, inputs).softmax(1) @ BINS)
    # The smoothing noise costs 0.01 a step, so state 1 has 0.3 * 0.99 / 0.7 = 0.42 more to come. Half of its targets
    # have a stored second reward, which exploration has lowered by about 0.3. That leaves 0.37.
    np.testing.assert_allclose(values[:3], [0.36, 1, 0.64], atol=0.04)
    np.testing.assert_allclose(values[3:] - values[:3], 0.37, atol=0.05)
    policy, states = evopuffer.load_policy(tmp_path), np.float32([[0], [1]])
    np.testing.assert_allclose(policy.act_batch(states, deterministic=True), 0.2, atol=0.1)
    np.testing.assert_allclose(policy.values(states), [0.99, 0.99 + 0.37], atol=0.1)


class Counter(gym.Env):
    """It shows the steps of its episode. An action above 0.5 terminates that, and the third step truncates it."""

    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(self.time), bool(action[0] > 0.5), self.time == 3, {}


def test_a_truncated_step_is_stored_with_its_own_final_observation(tmp_path):
    config = {
        "env": {"id": Counter, "workers": 0},
        "q_critic": {"alone": True, "updates_per_step": 0.01},
        "ppo": {"horizon": 16},
        "train": {"total_steps": 600, "run_dir": str(tmp_path)},
    }
    evopuffer.train(config, quiet=True)
    steps = read_replay(tmp_path / "checkpoints/replay", read_checkpoint(checkpoints(tmp_path)[-1]).replay)
    times, goes_on = steps.observations[:, 0] + 1, ~steps.terminated
    assert steps.rewards.tolist() == times.tolist()
    assert steps.terminated.tolist() == (steps.actions[:, 0] > 0.5).tolist()
    assert steps.ended.tolist() == (steps.terminated | (times == 3)).tolist()
    assert set(times[goes_on]) == {1, 2, 3}
    assert steps.next_observations[goes_on, 0].tolist() == times[goes_on].tolist()
