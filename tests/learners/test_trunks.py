"""CNNs and LSTMs in both learners, against plain PyTorch."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.observations import Image
from evopuffer.envs.vec_env import VecEnv
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.networks.forward import Inputs, trunk_activations
from evopuffer.networks.spec import Conv, TrunkSpec
from evopuffer.ppo.objective import Batch, Samples, Sequences, Settings

import pixel_envs
from device_envs import needs_cuda
from helpers import MIXED, assert_same_tensors, random_network, small_config, train_small
from learning import (
    Networks,
    collect_and_update,
    recorded_batches,
    shuffled_minibatches,
    started_training,
)
from plain_trunk import DeepAgent

SETTINGS = Settings(1e-3, 0.2, np.inf, 0.01, 0.5, 0.5, np.inf, 2.0)
IMAGES = (Image(3, 11, 13, "uint8", 1 / 255), Image(1, 6, 6, "float32", 1.0))
CONVS = [
    ((Conv(4, 3, 2), Conv(5, 3, 1, 1)), (Conv(2, 2),)),
    ((Conv(7, 4, 3),), (Conv(3, 3), Conv(2, 3))),
]
TRUNK_SPECS = {
    "cnn": TrunkSpec(True, IMAGES, CONVS[0], 12),
    "lstm": TrunkSpec(False, lstm=11),
    "shared lstm": TrunkSpec(True, lstm=19),
    "both": TrunkSpec(True, IMAGES, CONVS[1], 8, 5),
    "both, separate": TrunkSpec(False, IMAGES, CONVS[0], 8, 7),
    "shared layer": TrunkSpec(True, latent=10),
}
HIDDEN = {"cnn": (), "lstm": (8, 8), "shared lstm": ()}
WORK = [(48, 2, 16), (37, 3, 12), (300, 1, 300)]
kinds = pytest.mark.parametrize("kind", TRUNK_SPECS)


@pytest.fixture(params=["fused", "cpu", "stacked as on a GPU", pytest.param("cuda", marks=needs_cuda)])
def engine(request, monkeypatch, kind):
    if request.param == "fused" and TRUNK_SPECS[kind].images:
        pytest.skip("the fused learner has no convolutions")
    # With two threads, a fused member that has no shared trunk is trained by both.
    engine = Networks("fused" if request.param == "fused" else "stacked", "cuda" if request.param == "cuda" else "cpu")
    if request.param == "stacked as on a GPU":
        monkeypatch.setattr("evopuffer.learners.torch.learner._needs_own_stack", lambda spec, options: False)
        monkeypatch.setattr(
            DeviceLink,
            "to_device",
            lambda link, *arrays: link._in_one_transfer([torch.tensor(array) for array in arrays]),
        )
    yield engine
    engine.close()


def population(kind, rng):
    return [random_network(rng, MIXED, HIDDEN.get(kind, (5,)), trunk=TRUNK_SPECS[kind]) for _ in WORK]


def random_inputs(rng, trunk, count, units):
    parts = [
        rng.integers(256, size=(count, IMAGES[0].nbytes), dtype=np.uint8),
        rng.random((count, 36), np.float32).view(np.uint8),
    ]
    recurrent_state = np.zeros((count, len(trunk.prefixes), 2, units), np.float32)
    recurrent_state[..., : trunk.lstm] = rng.uniform(-1, 1, (count, *trunk.recurrent_shape))
    pixels = np.hstack(parts) if trunk.images else np.zeros((count, 0), np.uint8)
    return Inputs(rng.standard_normal((count, 5), np.float32), pixels, recurrent_state)


def pixels_at(pixels, indices):
    return pixels[indices.cpu().numpy() if torch.is_tensor(indices) else indices]


def make_batches(rng, networks, agents):
    batches, units = [], max(network.spec.trunk.lstm for network in networks)
    for agent, (count, epochs, size) in zip(agents, WORK, strict=True):
        inputs = random_inputs(rng, agent.spec, count, units)
        uses_stored = rng.random(count) < 0.2
        sequence_length = 4 if units else 1
        uses_stored[0] = True
        masks, noise = np.ones((count, MIXED.logits), bool), rng.standard_normal((3, count), np.float32)
        with torch.no_grad():
            (actor, _), _ = agent.run(*inputs, uses_stored)
            actions = np.column_stack([part.sample().float() for part in agent.distributions(actor)])
            log_probs = agent.log_prob(actor, actions).numpy() + 0.2 * noise[0]
        samples = Samples(
            inputs.features, actions, masks, masks[:, 0], log_probs, noise[1], noise[2], noise[1] + noise[2]
        )
        sequences = Sequences(inputs.recurrent_state, uses_stored, sequence_length) if units else None
        order = shuffled_minibatches(count, epochs, size, rng, sequence_length)
        batches.append(Batch(samples, *order, SETTINGS, sequences, partial(pixels_at, inputs.pixels)))
    return batches


@kinds
def test_outputs_values_and_recurrent_states_match(engine, kind):
    rng = np.random.default_rng(0)
    networks = population(kind, rng)
    # Another island may have a wider LSTM, to which all states are then padded.
    units = TRUNK_SPECS[kind].lstm and TRUNK_SPECS[kind].lstm + 3
    inputs = [random_inputs(rng, network.spec.trunk, 7, units) for network in networks]
    engine.load(networks)
    for network, member_inputs, outputs in zip(
        networks, inputs, engine.infer(*map(np.stack, zip(*inputs, strict=True))), strict=True
    ):
        agent, recurrent_state = DeepAgent(network), np.zeros_like(member_inputs.recurrent_state)
        with torch.no_grad():
            (actor, critic), states = agent.run(*member_inputs, uses_stored=[True] * 7)
            for copy, steps in enumerate(states if units else ()):
                recurrent_state[:, copy, :, : agent.spec.lstm] = torch.stack(steps)
            expected = [
                agent.actor(actor),
                agent.log_std.expand(7, -1),
                agent.critic(critic),
                recurrent_state.reshape(7, -1),
            ]
            np.testing.assert_allclose(
                outputs,
                np.hstack([np.asarray(part.detach() if torch.is_tensor(part) else part) for part in expected]),
                atol=2e-5,
            )
        # NumPy's forward pass, which saved policies and surgery use, has to match too.
        np.testing.assert_allclose(trunk_activations(network, -1, member_inputs, None)["outputs"], critic, atol=2e-5)


@kinds
def test_weights_and_statistics_match_after_several_updates(engine, kind):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    networks = population(kind, rng)
    agents = [DeepAgent(network) for network in networks]
    engine.load(networks)
    for round_number in range(2):
        batches = make_batches(rng, networks, agents)
        for agent, batch, fit in zip(agents, batches, engine.fit_critics(batches), strict=True) if round_number else ():
            assert fit.totals[1] == pytest.approx(sum(agent.fit_critic(batch)), rel=2e-3)
        for agent, batch, update in zip(agents, batches, engine.update(batches), strict=True):
            np.testing.assert_allclose(update.totals, agent.update(batch).sum(axis=0), rtol=2e-3, atol=2e-4)
    for network, agent in zip(engine.unload(), agents, strict=True):
        moments = agent.tensors(lambda parameter, agent=agent: agent.optimizer.state[parameter]["exp_avg"])
        assert_same_tensors(network.optimizer["first_moments"], moments, rtol=2e-3, atol=2e-6)
        assert_same_tensors(network.weights, agent.tensors(), atol=5e-5)


@pytest.mark.parametrize("kind", ["mlp", *TRUNK_SPECS])
def test_gradient_steps_make_no_tensor_on_the_wrong_device_and_do_not_wait_for_it(monkeypatch, kind):
    """The meta device refuses to mix with the CPU, and has no values for the host to wait for."""
    rng, reads = np.random.default_rng(0), []
    networks = population("shared layer" if kind == "mlp" else kind, rng)
    batches = make_batches(rng, networks, [DeepAgent(network) for network in networks])
    if kind == "mlp":
        networks = [random_network(rng, MIXED) for _ in WORK]
    pixels = torch.zeros(300, networks[0].spec.pixel_bytes, dtype=torch.uint8, device="meta")
    monkeypatch.setattr(DeviceLink, "to_host", lambda _, tensor: reads.append(tensor) or np.zeros(tensor.shape))
    with closing(Networks("stacked", "meta")) as engine:
        engine.load(networks)
        engine.update([replace(batch, pixels=pixels.__getitem__) for batch in batches])
    assert [tensor.shape for tensor in reads] == [(3, 8)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_is_close_to_float32_but_not_the_same(device):
    rng = np.random.default_rng(0)
    networks = population("both", rng)
    batches, results = make_batches(rng, networks, [DeepAgent(network) for network in networks]), []
    for bf16 in (False, True):
        engine = Networks("stacked", device, bf16=bf16)
        engine.load(networks)
        results.append(np.array([update.totals[[1, 2, 5]] for update in engine.update(batches)]))
        assert {tensor.dtype for tensor in engine.unload()[0].weights.values()} == {np.dtype(np.float32)}
        engine.close()
    np.testing.assert_allclose(*results, rtol=0.05)
    assert np.abs(results[0] / results[1] - 1).max() > 1e-5


@pytest.mark.parametrize("env", [{}, {"surplus_envs": 2, "workers": 2}], ids=["lockstep", "surplus"])
@pytest.mark.parametrize("shared", [True, False])
def test_a_recurrent_rollout_matches_a_step_by_step_loop_on_the_raw_env(shared, env):
    network = {"recurrent": "lstm", "lstm_size": 6, "latent": 8, "shared": shared}
    ppo = {"normalize_observations": False, "normalize_rewards": False, "gae_lambda": 0, "gamma": 0.5, "horizon": 13}
    sections = {
        "network": network,
        "ppo": ppo | {"sequence_length": 4, **PLAIN_PPO},
        "evolution": {"strategy": "none"},
    }
    config = load_settings(
        small_config(env={"id": pixel_envs.Noise, "num_envs": 2} | env, population={"size": 2}, **sections)
    )
    with started_training(config) as training:
        collector = training.collector
        loops = {row: StepByStep(row) for row in collector.index_map.rows.ravel().tolist()}
        for _ in range(3):
            with recorded_batches() as given:
                collect_and_update(training)
            lengths = collector.rollouts["agent"].lengths
            for rows, (batch, network) in zip(collector.index_map.rows, given, strict=True):
                agent = DeepAgent(network)
                actions = np.split(batch.samples.actions, np.cumsum(lengths[rows])[:-1])
                expected = [
                    loops[row].step(agent, action) for row, taken in zip(rows, actions, strict=True) for action in taken
                ]
                found = np.column_stack([batch.samples.log_probs, batch.samples.values, batch.samples.returns])
                np.testing.assert_allclose(found, expected, atol=1e-5)
                # The update, which runs the LSTM again in short sequences, gets the log-probabilities of the rollout.
                with torch.no_grad():
                    again = agent.log_prob(agent.read(batch, batch.order)[0], batch.samples.actions[batch.order])
                np.testing.assert_allclose(again, batch.samples.log_probs[batch.order], atol=1e-5)
    assert {ending for loop in loops.values() for ending in loop.endings} == {"terminated", "truncated"}


class StepByStep:
    def __init__(self, seed):
        self.env = pixel_envs.Noise()
        self.states = None
        self.endings = set()
        self.observation, _ = self.env.reset(seed=seed)

    def next_states(self, agent, observation):
        features, screen = torch.tensor(observation["gauge"])[None], torch.tensor(observation["screen"])[None, None]
        before = self.states or [None] * len(agent.trunks)
        return [
            trunk.cell(trunk.encode(features, [screen]), state)
            for trunk, state in zip(agent.trunks, before, strict=True)
        ]

    @torch.no_grad()
    def step(self, agent, action):
        """Return the action's log-probability, the value, and the value's one-step target."""
        self.states = self.next_states(agent, self.observation)
        found = agent.log_prob(self.states[0][0], action[None]).item(), agent.value(self.states[-1][0]).item()
        self.observation, reward, terminated, truncated, _ = self.env.step(int(action[0]))
        ahead = 0 if terminated else agent.value(self.next_states(agent, self.observation)[-1][0]).item()
        if terminated or truncated:
            self.endings.add("terminated" if terminated else "truncated")
            self.states, (self.observation, _) = None, self.env.reset()
        return *found, reward + 0.5 * ahead


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_reused_rollout_is_read_by_the_updated_network_as_in_a_step_by_step_loop(compression):
    network = {"recurrent": "lstm", "lstm_size": 6, "latent": 8}
    ppo = {"normalize_observations": False, "normalize_rewards": False, "gae_lambda": 0, "gamma": 0.5, "horizon": 26}
    ppo |= {"sequence_length": 4, "reuse_rollouts": 1, "learning_rate": 0.03}
    sections = {"network": network, "ppo": ppo, "evolution": {"strategy": "none"}, "population": {"size": 2}}
    env = {"id": pixel_envs.Noise, "num_envs": 2}
    config = load_settings(small_config(env=env, train={"compression": compression}, **sections))
    with started_training(config) as training, recorded_batches() as given:
        collect_and_update(training)
        collect_and_update(training)

    endings, rejected = set(), 0
    for rows, (first, _), (second, network) in zip([[0, 1], [2, 3]], given[:2], given[2:], strict=True):
        agent = DeepAgent(network)
        loops, reused = [StepByStep(row) for row in rows], type(second.samples)(*(own[52:] for own in second.samples))
        steps = zip(np.repeat(loops, 26), first.samples.actions, strict=True)
        log_probs, values, returns = np.transpose([loop.step(agent, action) for loop, action in steps])
        assert np.abs(log_probs - first.samples.log_probs).max() > 0.01
        np.testing.assert_allclose(reused.log_probs, log_probs, atol=1e-4)
        np.testing.assert_allclose(reused.returns, np.where(reused.chosen, returns, values), atol=1e-4)
        assert reused.chosen[log_probs >= first.samples.log_probs].all()
        with torch.no_grad():
            again = agent.log_prob(agent.read(second, second.order)[0], second.samples.actions[second.order])
        np.testing.assert_allclose(again, second.samples.log_probs[second.order], atol=1e-4)
        endings, rejected = endings.union(*(loop.endings for loop in loops)), rejected + (~reused.chosen).sum()
    assert endings == {"terminated", "truncated"}
    assert rejected


TRUNKS = {
    "lstm": {"recurrent": "lstm", "lstm_size": 10},
    "shared lstm": {"recurrent": "lstm", "lstm_size": 10, "shared": True},
    "shared layer": {"shared": True, "latent": 10},
}


@pytest.mark.parametrize("network", [{}, *TRUNKS.values()], ids=["mlp", *TRUNKS])
def test_a_fused_run_is_the_same_on_any_threads_and_in_one_kernel_or_step_by_step(tmp_path, monkeypatch, network):
    def run(threads):
        evolution = {"noise_gate": 0, "architecture": {"rate": 1 if network else 0}}
        sections = {"network": network, "population": {"size": 2}, "evolution": evolution, "ppo": {"target_kl": 1e-4}}
        train = {"threads": threads, "total_steps": 3000, "engine": "fused"}
        metrics = train_small(
            tmp_path / str(threads),
            {"id": "native/cartpole", "kwargs": {"max_episode_steps": 17}},
            **sections,
            train=train,
        )[1]
        return metrics, evopuffer.load_policy(tmp_path / str(threads)).act(np.ones(4, np.float32))

    alone, paired = run(1), run(4)
    monkeypatch.setattr(VecEnv, "batch_in_process", lambda vec_env, buffer_group: None)
    assert alone == paired == run(2)
