"""CNNs and LSTMs in the stacked engine, against plain PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.observations import Image
from evopuffer.envs.vec_env import VecEnv
from evopuffer.learners.fused.engine import FusedEngine
from evopuffer.learners.torch.batching import DeviceLink
from evopuffer.learners.torch.engine import StackedEngine
from evopuffer.networks.forward import Inputs, trunk_activations
from evopuffer.networks.spec import Conv, TrunkSpec
from evopuffer.ppo.batches import shuffled_minibatches
from evopuffer.ppo.collect import SingleAgentCollector
from evopuffer.ppo.objective import Batch, Samples, Settings, TrunkInputs

import pixel_envs
from device_envs import needs_cuda
from helpers import ENGINES, MIXED, assert_same_tensors, random_network, small_config, train_small
from learning import collect_and_update, loaded_population
from plain_trunk import DeepAgent

SETTINGS = Settings(1e-3, 0.2, np.inf, 0.01, 0.5, 0.5, np.inf, 2.0)
IMAGES = (Image(3, 11, 13, "uint8", 1 / 255), Image(1, 6, 6, "float32", 1.0))
CONVS = [
    ((Conv(4, 3, 2), Conv(5, 3, 1, 1)), (Conv(2, 2),)),
    ((Conv(7, 4, 3),), (Conv(3, 3), Conv(2, 3))),
]
# In each population the first and the last have convolutions of one shape, and differ in everything else.
POPULATIONS = {
    "cnn": [TrunkSpec(True, IMAGES, CONVS[i], latent) for i, latent in [(0, 12), (1, 9), (0, 12)]],
    "lstm": [TrunkSpec(False, lstm=units) for units in (6, 11, 3)],
    "shared lstm": [TrunkSpec(True, lstm=units) for units in (19, 8, 3)],
    "both": [TrunkSpec(True, IMAGES, CONVS[i], 8, units) for i, units in [(0, 5), (1, 9), (0, 7)]],
    "both, separate": [TrunkSpec(False, IMAGES, CONVS[i], 8, units) for i, units in [(0, 5), (1, 9), (0, 7)]],
    "shared layer": [TrunkSpec(True, latent=latent) for latent in (10, 4, 10)],
}
WORK = [((8, 8), 48, 2, 16), ((), 37, 3, 12), ((5,), 300, 1, 300)]
kinds = pytest.mark.parametrize("kind", POPULATIONS)


@pytest.fixture(params=["fused", "cpu", "grouped as on a GPU", pytest.param("cuda", marks=needs_cuda)])
def engine(request, monkeypatch, kind):
    if request.param == "fused" and POPULATIONS[kind][0].images:
        pytest.skip("the fused engine has no convolutions")
    # With two threads, a member that has no shared trunk is trained by both.
    engine = (
        FusedEngine(2) if request.param == "fused" else StackedEngine("cuda" if request.param == "cuda" else "cpu", 2)
    )
    if request.param == "grouped as on a GPU":
        engine.device = "gpu"
        monkeypatch.setattr(
            DeviceLink,
            "to_device",
            lambda link, *arrays: link._in_one_transfer([torch.tensor(array) for array in arrays]),
        )
    yield engine
    engine.close()


def population(kind, rng):
    return [
        random_network(rng, MIXED, hidden, trunk=trunk)
        for trunk, (hidden, *_) in zip(POPULATIONS[kind], WORK, strict=True)
    ]


def random_inputs(rng, trunk, count, units):
    parts = [
        rng.integers(256, size=(count, IMAGES[0].nbytes), dtype=np.uint8),
        rng.random((count, 36), np.float32).view(np.uint8),
    ]
    recurrent_state = np.zeros((count, len(trunk.prefixes), 2, units), np.float32)
    recurrent_state[..., : trunk.lstm] = rng.uniform(-1, 1, (count, *trunk.recurrent_shape))
    pixels = np.hstack(parts) if trunk.images else np.zeros((count, 0), np.uint8)
    return Inputs(rng.standard_normal((count, 5), np.float32), pixels, recurrent_state)


def make_batches(rng, networks, agents):
    batches, units = [], max(network.spec.trunk.lstm for network in networks)
    for agent, (_, count, epochs, size) in zip(agents, WORK, strict=True):
        inputs = random_inputs(rng, agent.spec, count, units)
        restarts = rng.random(count) < 0.2
        sequence_length = 4 if units else 1
        restarts[0] = True
        masks, noise = np.ones((count, MIXED.logits), bool), rng.standard_normal((3, count), np.float32)
        with torch.no_grad():
            (actor, _), _ = agent.run(*inputs, restarts)
            actions = np.column_stack([part.sample().float() for part in agent.distributions(actor)])
            log_probs = agent.log_prob(actor, actions).numpy() + 0.2 * noise[0]
        samples = Samples(
            inputs.features, actions, masks, masks[:, 0], log_probs, noise[1], noise[2], noise[1] + noise[2]
        )
        trunk_inputs = TrunkInputs(inputs.pixels.__getitem__, inputs.recurrent_state, restarts, sequence_length)
        batches.append(
            Batch(samples, *shuffled_minibatches(count, epochs, size, rng, sequence_length), SETTINGS, trunk_inputs)
        )
    return batches


@kinds
def test_outputs_values_and_recurrent_states_match(engine, kind):
    rng = np.random.default_rng(0)
    networks = population(kind, rng)
    units = max(network.spec.trunk.lstm for network in networks)
    inputs = [random_inputs(rng, network.spec.trunk, 7, units) for network in networks]
    engine.load(networks)
    for network, member_inputs, outputs in zip(
        networks, inputs, engine.infer(*map(np.stack, zip(*inputs, strict=True))), strict=True
    ):
        agent, recurrent_state = DeepAgent(network), np.zeros_like(member_inputs.recurrent_state)
        with torch.no_grad():
            (actor, critic), states = agent.run(*member_inputs, restarts=[True] * 7)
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


@pytest.mark.parametrize("trunk", [None, *(trunks[0] for trunks in POPULATIONS.values())], ids=["mlp", *POPULATIONS])
def test_no_tensor_is_made_on_the_wrong_device_and_nothing_waits_for_it(monkeypatch, trunk):
    """The meta device refuses to mix with the CPU, and has no values for the host to wait for."""
    transfers, to_device = [], DeviceLink.to_device
    monkeypatch.setattr(DeviceLink, "to_device", lambda *arguments: transfers.append("in") or to_device(*arguments))
    monkeypatch.setattr(
        DeviceLink, "to_host", lambda _, tensor: transfers.append("out") or np.zeros(tensor.shape, np.float32)
    )
    rng = np.random.default_rng(0)
    kind = next((name for name, trunks in POPULATIONS.items() if trunks[0] == trunk), "shared layer")
    networks = population(kind, rng)
    batches = make_batches(rng, networks, [DeepAgent(network) for network in networks])
    inputs = [
        random_inputs(rng, network.spec.trunk, 7, max(trunk.lstm for trunk in POPULATIONS[kind]))
        for network in networks
    ]
    arrays = list(map(np.stack, zip(*inputs, strict=True)))
    if trunk is None:
        networks = [random_network(rng, MIXED, hidden or (3,)) for hidden, *_ in WORK]
        batches, arrays = [replace(batch, trunk_inputs=None) for batch in batches], arrays[:1]

    engine = StackedEngine("meta", 2)
    engine.load(networks)
    transfers.clear()
    engine.infer(*arrays)
    assert transfers == ["in", "out"]
    engine.update(batches)
    assert transfers[2:].index("out") == len(transfers) - 3
    engine.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_is_close_to_float32_but_not_the_same(device):
    rng = np.random.default_rng(0)
    networks = population("both", rng)
    batches, results = make_batches(rng, networks, [DeepAgent(network) for network in networks]), []
    for bf16 in (False, True):
        engine = StackedEngine(device, 2, bf16=bf16)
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
    config = load_config(
        small_config(env={"id": pixel_envs.Noise, "num_envs": 2} | env, population={"size": 2}, **sections)
    )
    with loaded_population(config) as (policy, vec_env):
        collector = SingleAgentCollector(vec_env, 2, config)
        rngs = [np.random.default_rng(p) for p in range(2)]
        given = []
        collector.reset_envs(dict(enumerate(collector.index_map.rows)))
        update = policy.engine.update
        policy.engine.update = lambda batches: given.append(batches) or update(batches)
        loops = {row: StepByStep(row) for row in collector.index_map.rows.ravel().tolist()}
        for _ in range(3):
            agents = [DeepAgent(network) for network in policy.engine.unload()]
            lengths = collect_and_update(policy, collector, config, rngs).lengths
            for agent, rows, batch in zip(agents, collector.index_map.rows, given[-1], strict=True):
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
    config = load_config(small_config(env=env, train={"compression": compression}, **sections))
    with loaded_population(config) as (policy, vec_env):
        collector, rngs = SingleAgentCollector(vec_env, 2, config), [np.random.default_rng(p) for p in range(2)]
        collector.reset_envs(dict(enumerate(collector.index_map.rows)))
        given, update = [], policy.engine.update
        policy.engine.update = lambda batches: given.append(batches) or update(batches)
        collect_and_update(policy, collector, config, rngs)
        agents = [DeepAgent(network) for network in policy.engine.unload()]
        collect_and_update(policy, collector, config, rngs)

    endings, rejected = set(), 0
    for agent, rows, first, second in zip(agents, collector.index_map.rows.tolist(), *given, strict=True):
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
ENVS = {
    "native": ({"id": "native/cartpole", "kwargs": {"max_episode_steps": 17}}, {}),
    "masked": ({"id": "space_envs:Legal", "kwargs": {"origin": "info"}}, {}),
    "idle": ({"id": "probe_envs:reporting_vector", "kwargs": {"mode": "NextStep"}}, {}),
    "privileged": ({"id": "probe_envs:Weather-v0"}, {"critic_only": ["luck"]}),
}


@pytest.mark.parametrize(("env", "extra"), ENVS.values(), ids=ENVS)
@pytest.mark.parametrize("network", TRUNKS.values(), ids=TRUNKS)
def test_both_engines_act_reuse_and_learn_alike_with_a_trunk(network, env, extra):
    ppo = {"horizon": 24, "sequence_length": 5, "minibatch_size": 40, "reuse_rollouts": 1, "critic_epochs": 1}
    sections = {"network": network | extra, "ppo": ppo, "population": {"size": 2}, "evolution": {"pooling": False}}
    results = []
    for engine in ENGINES:
        config = load_config(small_config(env=env, **sections, train={"engine": engine}))
        with loaded_population(config) as (policy, vec_env):
            collector, rngs = SingleAgentCollector(vec_env, 2, config), [np.random.default_rng(p) for p in range(2)]
            collector.reset_envs(dict(enumerate(collector.index_map.rows)))
            for _ in range(3):
                collect_and_update(policy, collector, config, rngs)
            results.append(policy.engine.unload())
    for fused, stacked in zip(*results, strict=True):
        for key, tensors in stacked.tensor_sets.items():
            assert_same_tensors(fused.tensor_sets[key], tensors, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("network", [{}, *TRUNKS.values()], ids=["mlp", *TRUNKS])
def test_a_fused_run_is_the_same_on_any_threads_and_in_one_kernel_or_step_by_step(tmp_path, monkeypatch, network):
    def run(threads):
        evolution = {"noise_gate": 0, "architecture": {"rate": 1 if network else 0}}
        sections = {"network": network, "population": {"size": 2}, "evolution": evolution, "ppo": {"target_kl": 1e-4}}
        train = {"threads": threads, "total_steps": 3000, "engine": "fused"}
        metrics = train_small(tmp_path / str(threads), ENVS["native"][0], **sections, train=train)[1]
        return metrics, evopuffer.load_policy(tmp_path / str(threads)).act(np.ones(4, np.float32))

    alone, paired = run(1), run(4)
    monkeypatch.setattr(VecEnv, "batch_in_process", lambda vec_env, buffer_group: None)
    assert alone == paired == run(2)
