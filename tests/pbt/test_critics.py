"""Whatever the search does to a member, its critic goes on giving values under the member's own discount."""

from dataclasses import replace

import numpy as np
import pytest
from searching import Search, actor_of, random_inputs, weights_of

from evopuffer.networks.forward import layer_outputs, mlp_inputs
from evopuffer.networks.normalizer import Moments
from evopuffer.pbt.initial import warm_started
from evopuffer.pbt.recombination import recombined

from helpers import FIXED_SHAPES, NO_RECIPES, assert_same_tensors

SHAPES_ONLY = NO_RECIPES | {"architecture": {"rate": 1}}


def values_of(member, inputs):
    model = member.models["agent"]
    features = mlp_inputs(model.network, "critic", inputs._replace(features=model.scaler(inputs.features)), None)
    return layer_outputs(model.network.spec, model.network.weights, "critic", features)[-1][:, 0]


def returns_of(member):
    return member.models["agent"].return_moments


def as_if_trained(search):
    """Give all members one critic, but each with its own offset, its own factor and its own reward scale."""
    shared = weights_of(search.members[0])
    for number, member in search.members.items():
        model = member.models["agent"]
        last = {"critic.2.weight": (1 + number) * shared["critic.2.weight"], "critic.2.bias": np.float32([10 * number])}
        returns = Moments(np.zeros(1), np.full(1, 4.0**number), 100_000, reward_scale=2.0**number)
        model = replace(model, network=replace(model.network, weights=shared | last), return_moments=returns)
        search.members[number] = replace(member, models={"agent": model})
    return search


@pytest.mark.parametrize("lead", [-5, 5], ids=["lost", "won"])
def test_through_a_contest_of_shapes_each_member_keeps_its_values_and_their_scale(lead):
    search = as_if_trained(Search(evolution=SHAPES_ONLY))
    before, inputs = search.members, random_inputs(search.members[0].first_spec, 500, np.random.default_rng(1))
    search.stall()
    challengers = search.islands[1]
    while True:
        for number, member in search.members.items():
            old, new = values_of(before[number], inputs), values_of(member, inputs)
            assert np.std(new - old) < 0.3 * old.std()
            assert new.mean() == pytest.approx(old.mean(), abs=0.2)
            assert (member.genes, returns_of(member)) == (before[number].genes, returns_of(before[number]))
        if len(search.islands) == 1:
            break
        search.step([lead * (number in challengers) for number in range(4)], 0.2)
    assert (search.members[0].specs != before[0].specs) == (lead > 0)


def test_a_restart_gives_its_members_one_new_actor_and_each_a_new_critic():
    search = as_if_trained(Search(evolution=FIXED_SHAPES))
    search.stall()
    first, second = (search.members[number] for number in search.islands[1])
    assert_same_tensors(actor_of(first), actor_of(second))
    critics = [weights_of(member)["critic.1.weight"].tobytes() for member in (first, second, search.members[0])]
    assert len(set(critics)) == 3
    assert returns_of(first).count == returns_of(second).count == 0


def test_the_members_of_a_lost_restart_take_the_critic_with_the_nearest_discount():
    search = as_if_trained(Search(evolution=FIXED_SHAPES))
    search.members[3] = replace(search.members[3], genes={**search.members[3].genes, "gamma": 0.997})
    search.stall()
    assert search.islands == [[0, 3], [1, 2]]
    search.step([10, 0, 0, 10], 0.8)
    # Member 1 is nearer to member 3 than to its parent, which has 0.99.
    assert [search.members[number].genes["gamma"] for number in (1, 2)] == pytest.approx([0.998, 0.97])
    assert [weights_of(search.members[number])["critic.2.bias"] for number in (1, 2)] == [30, 0]
    assert returns_of(search.members[1]).reward_scale == 8


def test_a_copy_of_an_island_takes_its_critics_member_for_member():
    search = as_if_trained(Search(population={"size": 8}, evolution=FIXED_SHAPES | {"gene_rate": 0}))
    search.step([9] * 4 + [0] * 4)
    for number in range(4):
        copy, source = search.members[4 + number], search.members[number]
        assert_same_tensors(weights_of(copy), weights_of(source))
        assert (copy.genes, returns_of(copy)) == (source.genes, returns_of(source))


def test_the_reward_scale_is_measured_anew_only_for_a_new_discount():
    search = as_if_trained(Search(evolution=FIXED_SHAPES))
    search.step([0] * 4, overrides={0: {"gamma": 0.9}, 1: {"epochs": 1}})
    assert [returns_of(search.members[number]).count for number in (0, 1)] == [2048, 100_000]


def test_a_warm_start_gives_each_member_the_winners_actor_and_the_critic_with_the_nearest_discount():
    old, new = as_if_trained(Search()), Search()
    winner = old.members[3].with_network("agent", Search(train={"seed": 1}).members[3].models["agent"].network)
    donors = [[winner, old.members[2], old.members[1]]]
    members = warm_started(list(new.members.values()), donors, old.config.ppo, new.config)
    assert [member.genes["gamma"] for member in members] == pytest.approx([0.99, 0.998, 0.97, 0.99])
    for member, critic in zip(members, (winner, old.members[1], old.members[2], winner), strict=True):
        assert_same_tensors(weights_of(member), weights_of(critic) | actor_of(winner))
        assert returns_of(member) == returns_of(critic)


def test_critics_keep_their_values_when_the_trunk_below_them_is_averaged():
    network = {"latent": 16, "convolutions": [[4, 3, 2]]}
    search, rng = Search(env="pixel_envs:Catch", network=network, evolution=FIXED_SHAPES), np.random.default_rng(1)
    for number, member in search.members.items():
        network = member.models["agent"].network
        mixing = np.eye(16) + 0.1 * rng.standard_normal((16, 16))
        moved = {
            "trunk.latent.0.weight": np.tensordot(mixing, network.weights["trunk.latent.0.weight"], 1).astype("f"),
            "trunk.latent.bias": rng.normal(3, 0.3, 16).astype("f"),
        }
        search.members[number] = member.with_network("agent", replace(network, weights=network.weights | moved))
    before, inputs = search.members, random_inputs(search.members[0].first_spec, 200, rng)
    search.step([0] * 4)
    only_averaged = recombined(list(before.values()))
    for number, member in search.members.items():
        assert_same_tensors(actor_of(member), actor_of(only_averaged[number]))
        old = values_of(before[number], inputs)
        errors = [np.abs(values_of(one, inputs) - old).mean() for one in (member, only_averaged[number])]
        assert errors[0] < 0.1 * errors[1]
