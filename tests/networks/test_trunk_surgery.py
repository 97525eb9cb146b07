"""Changes to the shape of a CNN or an LSTM."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from evopuffer.config.evolution import ArchitectureConfig
from evopuffer.config.genes import GenesConfig
from evopuffer.envs.spaces.observations import Image
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Member, Model
from evopuffer.networks.spec import Conv, TrunkSpec
from evopuffer.pbt.architecture import MutationContext, change_trunk, largest_spec, mutate_architecture, trunk_options
from evopuffer.storage.encoding import pack_members, unpack_members

from helpers import DISCRETE, assert_same_tensors, random_network
from plain_trunk import DeepAgent

LIMITS = ArchitectureConfig(min_channels=2, max_channels=12, min_width=4, max_width=24, max_latent=30, max_kernel=7)
BOARD = Image(3, 7, 7, "uint8", 1 / 255)
CONVS = (Conv(6, 3, 1, 1), Conv(6, 3, 1, 1), Conv(6, 3, 2))
GROWTH = ["more_channels", "more_convolutions", "larger_kernel", "wider_latent", "wider_lstm"]
UNDOING = dict(
    zip(
        GROWTH,
        ["fewer_channels", "fewer_convolutions", "smaller_kernel", "narrower_latent", "narrower_lstm"],
        strict=True,
    )
)
sharing = pytest.mark.parametrize("shared", [True, False], ids=["shared", "separate"])


def traceable_network(shared, lstm=8):
    """Return a network and a generator. Adam's first moments equal the weights, which shows where they move."""
    rng = np.random.default_rng(0)
    network = random_network(rng, DISCRETE, (8,), trunk=TrunkSpec(shared, (BOARD, BOARD), (CONVS, CONVS[1:]), 12, lstm))
    steps = {name: np.full(tensor.shape, 9) for name, tensor in network.weights.items()}
    return replace(network, optimizer=network.optimizer | {"first_moments": network.weights, "steps": steps}), rng


def inputs_for(network, rng, count=300):
    recurrent_state = np.zeros((count, len(network.spec.trunk.prefixes), 2, 24), np.float32)
    recurrent_state[..., : min(network.spec.trunk.lstm, 8)] = rng.uniform(-1, 1, recurrent_state.shape)[
        ..., : min(network.spec.trunk.lstm, 8)
    ]
    pixels = rng.integers(256, size=(count, BOARD.nbytes * len(network.spec.trunk.images)), dtype=np.uint8)
    return Inputs(rng.standard_normal((count, 5), np.float32), pixels, recurrent_state)


@torch.no_grad()
def episode_outputs(network, inputs):
    """Return the logits and values over one long episode, in plain PyTorch."""
    agent = DeepAgent(network)
    (actor, critic), _ = agent.run(
        inputs.features, inputs.pixels, 0 * inputs.recurrent_state, np.arange(len(inputs.features)) == 0
    )
    return torch.cat([agent.actor(actor), agent.critic(critic)], 1).numpy()


@sharing
@pytest.mark.parametrize("lstm", [0, 8])
def test_all_growth_is_exact_and_old_weights_keep_their_adam_state(shared, lstm):
    network, rng = traceable_network(shared, lstm)
    inputs, options = inputs_for(network, rng, 20), trunk_options(network.spec.trunk, LIMITS)
    assert [bool(options[operation]) for operation in GROWTH] == [True] * 4 + [bool(lstm)]
    for operation, layer in [(name, option) for name in GROWTH for option in options[name]]:
        child = change_trunk(network, operation, layer, MutationContext(inputs, LIMITS, rng))
        assert child.spec.parameter_count > network.spec.parameter_count
        np.testing.assert_allclose(
            episode_outputs(child, inputs), episode_outputs(network, inputs), atol=1e-5, err_msg=operation
        )
        assert sum((counts == 9).sum() for counts in child.optimizer["steps"].values()) == network.spec.parameter_count
        assert_same_tensors(
            child.optimizer["first_moments"],
            {name: tensor * (child.optimizer["steps"][name] == 9) for name, tensor in child.weights.items()},
        )


@sharing
@pytest.mark.parametrize("operation", GROWTH)
def test_shrinking_finds_and_drops_what_has_no_effect(shared, operation):
    network, rng = traceable_network(shared)
    context = MutationContext(inputs_for(network, rng), LIMITS, rng)
    for layer in trunk_options(network.spec.trunk, LIMITS)[operation]:
        grown = change_trunk(network, operation, layer, context)
        if operation == "more_convolutions":
            layer = layer[:-1] + str(int(layer[-1]) + 1)
        assert layer in trunk_options(grown.spec.trunk, LIMITS)[UNDOING[operation]]
        child = change_trunk(grown, UNDOING[operation], layer, context)
        assert child.spec == network.spec
        assert_same_tensors(child.weights, network.weights, atol=1e-4)
        if operation != "more_convolutions":
            assert_same_tensors(child.optimizer["first_moments"], network.optimizer["first_moments"])


def test_states_from_before_an_lstm_grew_still_serve_to_change_it():
    network, rng = traceable_network(shared=True)
    inputs = inputs_for(network, rng)
    context = MutationContext(inputs._replace(recurrent_state=inputs.recurrent_state[..., :8]), LIMITS, rng)
    child = change_trunk(change_trunk(network, "wider_lstm", "lstm", context), "narrower_lstm", "lstm", context)
    assert_same_tensors(child.weights, network.weights, atol=1e-4)


@pytest.mark.parametrize("operation", UNDOING.values())
def test_no_shrinking_is_exact_in_general_but_each_keeps_most_of_the_function(operation):
    network, rng = traceable_network(shared=True)
    calibration, unseen = inputs_for(network, rng, 1000), inputs_for(network, rng)
    before = episode_outputs(network, unseen)
    for layer in trunk_options(network.spec.trunk, LIMITS)[operation]:
        error = (
            episode_outputs(change_trunk(network, operation, layer, MutationContext(calibration, LIMITS, rng)), unseen)
            - before
        )
        assert 1e-4 < np.sqrt(np.mean(error**2)) < 0.5 * np.sqrt(np.mean(before**2))


def test_500_mutations_on_a_tiny_board_stay_valid_and_bounded_and_each_saves_and_loads():
    rng = np.random.default_rng(0)
    network = random_network(rng, DISCRETE, (8,), trunk=TrunkSpec(True, (BOARD,), (CONVS[1:],), 12, 8))
    largest, used, genes = largest_spec(network.spec, LIMITS), set(), dict.fromkeys(GenesConfig.model_fields, 1)
    inputs = inputs_for(network, rng, 64)
    for _ in range(500):
        network, records = mutate_architecture(network, MutationContext(inputs, LIMITS, rng))
        used.add(records[0]["operation"])
        assert records[0]["from"] != records[0]["to"]
        trunk = network.spec.trunk
        assert all(2 <= conv.channels <= 12 and conv.kernel <= 7 for conv in trunk.convs[0])
        assert (len(trunk.convs[0]) <= 4, 4 <= trunk.latent <= 30, 4 <= trunk.lstm <= 24) == (True, True, True)
        assert network.spec.parameter_count <= largest.parameter_count
        (member,), _ = unpack_members(pack_members([Member(0, genes, {"agent": Model(network, None, None)})]))
        assert member.models["agent"].network.spec == network.spec
    assert np.isfinite(episode_outputs(member.models["agent"].network, inputs)).all()
    assert used == {*GROWTH, *UNDOING.values(), "wider", "narrower", "deeper", "shallower"}
