"""Changes of shape, and the contract with AgileRL that they rest on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from suite.methods import PLAIN_DEFAULTS

from evopuffer.activations import ACTIVATIONS
from evopuffer.config.evolution import ArchitectureConfig
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_NETWORK
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.networks import evolvable, surgery
from evopuffer.networks.policy import Policy
from evopuffer.pbt.architecture import MLP_OPERATIONS, MutationContext, mutate_architecture
from evopuffer.run.setup import first_state
from evopuffer.storage.policy_file import policy_bytes, read_policy

from helpers import assert_same_tensors, plain_inputs, random_network, small_config
from learning import collect_and_update, models, started_training, trajectory
from plain_ppo import PlainAgent

FEATURES = np.random.default_rng(0).standard_normal((600, 5), dtype=np.float32)


def outputs(network, features=FEATURES):
    agent = PlainAgent(network)
    return torch.cat([agent.actor(torch.tensor(features)), agent.critic(torch.tensor(features))], 1).detach().numpy()


def random_layers(*sizes):
    rng = np.random.default_rng(0)
    shapes = zip(sizes[1:], sizes, strict=False)
    return [(rng.random(shape, np.float32), rng.random(shape[0], np.float32)) for shape in shapes]


def test_agilerl_adds_and_removes_units_at_the_end_of_a_layer():
    layers = random_layers(3, 4, 5, 2)
    wider = evolvable.add_units(layers, 0, 3, 0)
    assert [weight.shape for weight, _ in wider] == [(7, 3), (5, 7), (2, 5)]
    assert wider[0][0][4:].all()
    assert not wider[1][0][:, 4:].any()
    np.testing.assert_equal(evolvable.remove_units(wider, 0, 3), layers)
    assert evolvable.remove_units(layers, 1, 4)[1][0].shape == (1, 4)


def test_agilerl_adds_and_removes_layers_before_the_output():
    layers = random_layers(3, 4, 5, 2)
    deeper = evolvable.add_layer(layers)
    np.testing.assert_equal(deeper, [*layers[:2], (np.eye(5), np.zeros(5)), layers[2]])
    np.testing.assert_equal(evolvable.remove_layer(deeper), layers)


def test_new_units_depend_on_our_generator_and_leave_torchs_alone():
    layers, results = random_layers(3, 4, 2), []
    for torch_seed, our_seed in [(0, 0), (1, 0), (1, 1)]:
        before = torch.manual_seed(torch_seed).get_state()
        results.append(evolvable.add_units(layers, 0, 3, our_seed)[0][0])
        assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(results[0], results[1])
    assert not np.array_equal(results[1], results[2])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("part", "layer"), [("actor", 0), ("actor", 1), ("critic", 1)])
def test_widening_leaves_the_outputs_as_they_were(activation, part, layer):
    rng = np.random.default_rng(0)
    network = random_network(rng, activation=activation)
    wider = surgery.widen_mlp(network, part, layer, 9, rng)
    assert wider.spec.hidden(part)[layer] == 25
    np.testing.assert_allclose(outputs(wider), outputs(network), atol=2e-6)


@pytest.mark.parametrize("activation", [name for name, entry in ACTIVATIONS.items() if entry.is_idempotent])
def test_a_new_layer_is_exact_if_the_activation_is_idempotent(activation):
    network = random_network(np.random.default_rng(0), activation=activation)
    deeper = surgery.deepen_mlp(network, "actor", FEATURES)
    assert deeper.spec.actor == (16, 16, 16)
    np.testing.assert_allclose(outputs(deeper), outputs(network), atol=2e-6)


def test_narrowing_drops_the_units_that_do_nothing():
    network = random_network(np.random.default_rng(0))
    weights = {name: tensor.copy() for name, tensor in network.weights.items()}
    weights["actor.1.weight"][:, [0, 7]] = 0
    # A constant unit still matters, through the bias that has to take its place.
    weights["actor.0.weight"][3], weights["actor.0.bias"][3] = 0, 1
    network = replace(network, weights=weights)
    narrower = surgery.narrow_mlp(network, "actor", 0, 3, FEATURES)
    assert narrower.spec.actor == (13, 16)
    np.testing.assert_allclose(outputs(narrower), outputs(network), atol=1e-4)


@pytest.fixture(scope="module", params=["CartPole-v1", "Pendulum-v1"])
def trained(request):
    """Return a trained network, a calibration batch, and held-out features from later rollouts."""
    ppo = PLAIN_DEFAULTS | {"horizon": 64, "target_kl": None}
    sections = {"population": {"size": 1}, "network": {"hidden": [64, 64], **PLAIN_NETWORK}, "ppo": ppo}
    config = load_settings(small_config(env={"id": request.param, "num_envs": 16}, **sections))
    with started_training(config) as training:
        samples = []
        for _ in range(28):
            collect_and_update(training)
            observations = np.vstack(trajectory(training).observations[:-1])
            samples.append(observations[np.linspace(0, len(observations) - 1, 200).astype(np.int64)])
        (model,) = models(training)
    return (
        model.network,
        model.scaler(np.concatenate(samples[-14:-4])),
        model.scaler(np.concatenate(samples[-4:])),
    )


@pytest.mark.parametrize(("operation", "most"), [("deeper", 1e-3), ("narrower", 1e-3), ("shallower", 1)])
def test_an_inexact_change_moves_a_trained_policy_by_a_bounded_kl(trained, operation, most):
    network, seen, unseen = trained
    child = {
        "deeper": lambda: surgery.deepen_mlp(network, "actor", seen),
        "narrower": lambda: surgery.narrow_mlp(network, "actor", 0, 21, seen),
        "shallower": lambda: surgery.shallow_mlp(network, "actor", seen),
    }[operation]()
    # For scale: the trained policy is far from the one with all outputs zero.
    blank = replace(network, weights=network.weights | {"actor.2.weight": 0 * network.weights["actor.2.weight"]})
    before = PlainAgent(network).distributions(unseen)[0]
    moved, learned = (
        torch.distributions.kl_divergence(before, PlainAgent(other).distributions(unseen)[0]).mean().item()
        for other in (child, blank)
    )
    assert moved < most
    assert moved < learned


def test_adam_state_follows_its_weights():
    rng = np.random.default_rng(0)
    network = random_network(rng, actor=(12, 10))
    steps = {name: 1 + np.arange(tensor.size).reshape(tensor.shape) for name, tensor in network.weights.items()}
    squares = {name: tensor**2 for name, tensor in network.weights.items()}
    network = replace(network, optimizer={"first_moments": network.weights, "second_moments": squares, "steps": steps})

    narrower = surgery.narrow_mlp(network, "actor", 0, 5, FEATURES)
    kept = [network.weights["actor.0.bias"].tolist().index(bias) for bias in narrower.weights["actor.0.bias"]]
    wider = surgery.widen_mlp(network, "actor", 0, 5, rng)
    deeper, shallower = surgery.deepen_mlp(network, "actor", FEATURES), surgery.shallow_mlp(network, "actor", FEATURES)
    for field in ("first_moments", "second_moments", "steps"):
        old = network.tensor_sets[field]
        first, bias, second = (old[f"actor.{name}"] for name in ("0.weight", "0.bias", "1.weight"))
        others = {name: tensor for name, tensor in old.items() if not name.startswith("actor.2")}
        head = {"actor.3.weight": old["actor.2.weight"], "actor.3.bias": old["actor.2.bias"]}
        for child, expected in [
            (
                narrower,
                old | {"actor.0.weight": first[kept], "actor.0.bias": bias[kept], "actor.1.weight": second[:, kept]},
            ),
            (deeper, others | head | {"actor.2.weight": np.zeros((10, 10)), "actor.2.bias": np.zeros(10)}),
            (shallower, others | {"actor.1.weight": np.zeros((3, 12)), "actor.1.bias": np.zeros(3)}),
            (
                wider,
                old
                | {"actor.0.weight": np.pad(first, ((0, 5), (0, 0))), "actor.0.bias": np.pad(bias, (0, 5))}
                | {"actor.1.weight": np.pad(second, ((0, 0), (0, 5)))},
            ),
        ]:
            assert_same_tensors(child.tensor_sets[field], expected)


def test_500_mutations_stay_valid_and_bounded_and_each_saves_and_loads(tmp_path):
    config = load_settings(small_config(env="probe_envs:Board-v0", network={"critic_hidden": [24]}))
    limits = ArchitectureConfig(min_width=4, max_width=40, max_depth=3)
    rng, used = np.random.default_rng(0), set()
    boards = rng.random((64, 7, 7, 3), np.float32)
    features = boards.reshape(64, -1)
    with started_training(config) as training:
        member = training.members[0]
    model = member.models[SINGLE_AGENT_GROUP]
    adapter = find_adapter(config.env)
    network = model.network
    for _ in range(500):
        network, records = mutate_architecture(network, MutationContext(plain_inputs(features), limits, rng))
        used.add(records[0]["operation"])
        assert all(record["from"] != record["to"] == list(network.spec.hidden(record["network"])) for record in records)
        for widths in (network.spec.actor, network.spec.critic):
            assert 1 <= len(widths) <= 3
            assert 4 <= min(widths) <= max(widths) <= 40
        for tensors in network.tensor_sets.values():
            assert {name: tensor.shape for name, tensor in tensors.items()} == network.spec.shapes()
        assert max(np.abs(tensor).max() for tensor in network.weights.values()) < 100

        member = replace(member, models={SINGLE_AGENT_GROUP: replace(model, network=network)})
        (tmp_path / "policy").write_bytes(policy_bytes(member, adapter.agent_spec, config, first_state(config)))
        stored = read_policy(tmp_path / "policy")
        policy = Policy(*stored[:3], stored.templates(None), None)
        assert [policy.act(board) for board in boards[:4]] == outputs(network, features[:4])[:, :2].argmax(1).tolist()
    assert used == set(MLP_OPERATIONS)


def test_limits_that_leave_no_room_leave_the_network_alone():
    network = random_network(np.random.default_rng(0))
    limits = ArchitectureConfig(min_width=16, max_width=16, min_depth=2, max_depth=2)
    context = MutationContext(plain_inputs(FEATURES), limits, np.random.default_rng(0))
    assert mutate_architecture(network, context) == (network, [])
