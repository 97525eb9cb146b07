"""Tournament selection and the mutation of children, as pure functions."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from searching import Search

from evopuffer.config.evolution import EvolutionConfig
from evopuffer.config.loading import load_settings
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.networks.spec import NetworkTemplate
from evopuffer.pbt.fitness import Fitness, ranking
from evopuffer.pbt.mutation import add_noise, relative_cost, reset_dormant
from evopuffer.pbt.selection import SelectionState, run_tournament

from helpers import FIXED_SHAPES, assert_same_tensors, first_generation, random_network, small_config
from learning import collect_and_update, started_training
from plain_ppo import PlainAgent

NAN = math.nan


def plan(means, error=1.0, seed=0, leader=0, since_birth=0, progress=0.5, **settings):
    fitness = {number: Fitness(mean, error, 16) for number, mean in enumerate(means)}
    selection_state = SelectionState(leader, since_birth, progress)
    rng = np.random.default_rng(seed)
    return run_tournament(fitness, selection_state, EvolutionConfig(**settings), rng)


def test_fitness_is_a_mean_with_its_standard_error():
    assert Fitness.of([1, 2, 3, 6]) == Fitness(3, pytest.approx(math.sqrt(14 / 3 / 4)), 4)
    assert Fitness.of([5]).standard_error == math.inf
    assert not Fitness.of([]).known


def test_nan_ranks_last_and_ties_go_to_the_lower_number():
    assert ranking({n: Fitness(mean, 1, 4) for n, mean in enumerate([NAN, -5, -9, -5, math.inf])}) == [1, 3, 2, 0, 4]


def test_only_the_worst_are_replaced_and_by_tournament_winners_from_the_top_half():
    plans = [plan([10, 80, 30, 60, 20, 70, 50, 40], seed=seed) for seed in range(2000)]
    assert {tuple(outcome.parents) for outcome in plans} == {(0, 4)}
    fractions = {parent: count / 2000 for parent, count in Counter(outcome.parents[0] for outcome in plans).items()}
    # The better of two draws from four has rank r with probability (7 - 2r) / 16.
    assert fractions == pytest.approx({1: 7 / 16, 5: 5 / 16, 3: 3 / 16, 6: 1 / 16}, abs=0.03)


def test_a_gap_within_the_noise_replaces_nobody():
    # Two standard errors of the difference are 2 * sqrt(2) = 2.83.
    assert plan([-100, -102.8]).parents == {}
    assert plan([-100, -102.9]).parents == {1: 0}
    assert plan([5, 5, 5, 5], error=0).parents == {}
    assert plan([9, 1], error=math.inf).parents == {}
    assert plan([9, 1], error=math.inf, noise_gate=0).parents == {1: 0}


def test_the_leader_stays_until_another_is_clearly_better():
    # The tail probability of 2 standard errors is split between 3 rivals, and each error comes from 16 episodes.
    gap = math.sqrt(2) * stats.t.isf(stats.norm.sf(2) / 3, 15)
    doubtful, clear = (plan([10, 11, 10 + factor * gap, 12]) for factor in (0.99, 1.01))
    assert (doubtful.leader, clear.leader) == (0, 2)
    assert plan([NAN, 1, 2]).leader == 2


def test_a_stalemate_is_settled_by_the_means_once_patience_runs_out():
    assert (
        plan([10, 11], since_birth=2, patience=3).parents == plan([10, 11], since_birth=99, patience=None).parents == {}
    )
    settled = plan([10, 11], since_birth=3, patience=3)
    assert (settled.leader, settled.parents) == (1, {0: 1})
    assert plan([10, 11], since_birth=3, patience=3, replace_share=0).parents == {}


def test_near_the_end_only_the_diverged_are_replaced():
    assert set(plan([90, 80, 1, NAN], progress=0.8, replace_share=0.5).parents) == {2, 3}
    assert set(plan([90, 80, 1, NAN], progress=0.9, replace_share=0.5).parents) == {3}


def test_elites_are_never_replaced():
    assert set(plan([40, 30, 20, 10], replace_share=1, elites=3).parents) == {3}


@given(
    means=st.lists(st.sampled_from([NAN, -3.0, 0.0, 0.0, 50.0]), max_size=8),
    since_birth=st.sampled_from([0, 9]),
    progress=st.sampled_from([0, 0.5, 1]),
    elites=st.integers(0, 9),
    tournament_size=st.sampled_from([1, 2, 100]),
    replace_share=st.sampled_from([0, 0.25, 1]),
)
def test_any_plan_keeps_a_leader_within_noise_of_the_best_and_replaces_the_diverged(means, **settings):
    means = [*means, -1.0]
    result = plan(means, **settings)
    assert result.leader not in result.parents
    assert means[result.leader] > np.nanmax(means) - 6
    assert all(number in result.parents for number in range(len(means)) if math.isnan(means[number]))
    assert all(not means[parent] <= means[number] for number, parent in result.parents.items())
    assert not any(math.isnan(means[parent]) for parent in result.parents.values())


def two_agents(evolution, **sections):
    return Search(population={"size": 2, "island_size": 1}, evolution=evolution, **sections)


def child_in(search):
    """Return the copy of member 0 that replaces a diverged member 1, and the records of its mutations."""
    (birth,) = search.step([1, NAN])
    return search.members[1], birth.mutations


def trained_once(member=None):
    """Return a lone member after one update, and a calibration batch from its rollout."""
    config = small_config(population={"size": 1})
    with started_training(config, change=lambda new: [replace(member or new[0], number=0)]) as training:
        collect_and_update(training)
        (trained,), calibration = training.snapshot()
    return trained, calibration[0]


def test_a_child_inherits_everything_and_its_training_leaves_the_parent_alone():
    def state(member):
        model = member.models[SINGLE_AGENT_GROUP]
        arrays = {"mean": model.observation_moments.mean, "returns": model.return_moments.variance}
        for field in ("weights", "first_moments", "second_moments", "steps"):
            arrays[field] = model.network.tensor_sets[field]["actor.0.weight"]
        return {name: array.copy() for name, array in arrays.items()}

    search = two_agents(FIXED_SHAPES)
    parent, search.calibration = trained_once()
    search.members[0], before = parent, state(parent)
    child, records = child_in(search)
    assert_same_tensors(state(child), before)
    assert records
    assert child.genes == parent.genes | {record["gene"]: record["to"] for record in records}

    trained, _ = trained_once(child)
    assert_same_tensors(state(parent), before)
    assert [name for name, array in state(trained).items() if np.array_equal(array, before[name])] == []


@pytest.mark.parametrize(("rate", "expected"), [(0, []), (0.25, [1, 5]), (0.5, [0, 2, 4, 6]), (1, list(range(8)))])
def test_the_configured_fraction_of_children_changes_shape(rate, expected):
    search = two_agents({"gene_rate": 0, "architecture": {"rate": rate}})
    parent, children = search.members[0], [child_in(search)[0] for _ in range(8)]
    assert [births for births, child in enumerate(children) if spec_of(child) != spec_of(parent)] == expected
    assert all(child.genes == parent.genes for child in children)


def spec_of(member):
    return member.models[SINGLE_AGENT_GROUP].network.spec


def test_a_layer_below_the_least_width_is_widened_before_anything_else():
    search = two_agents({"architecture": {"rate": 1}}, network={"hidden": [32, 4]})
    children = [child_in(search)[0] for _ in range(9)]
    assert {(spec_of(child).actor, spec_of(child).critic) for child in children} == {((32, 36), (32, 36))}


def test_cost_is_passes_times_arithmetic():
    config = load_settings(small_config(ppo={"epochs": 4, **PLAIN_PPO}))
    (member, *_), templates = first_generation(config)
    assert relative_cost(member, config.ppo, templates) == 1
    wide = first_generation(load_settings(small_config(network={"hidden": [100]}, ppo={"epochs": 6, **PLAIN_PPO})))[0][
        0
    ]
    # The counts are the weights and biases of 4-100-2 and 4-100-1, against those of 4-16-16-2 and 4-16-16-1.
    assert relative_cost(wide, config.ppo, templates) == pytest.approx(6 * (4000 + 1303) / (4 * (4000 + 755)))
    assert relative_cost(replace(member, genes={"reuse_rollouts": 2}), config.ppo, templates) == 3
    assert relative_cost(replace(member, genes={"critic_epochs": 2}), config.ppo, templates) == 5 / 4


def test_a_convolution_costs_its_weights_at_every_place():
    def first_member(channels):
        network = {"convolutions": [[channels, 3, 1]], "latent": 1, "hidden": []}
        env = {"id": "probe_envs:Board-v0", "image_layout": "channels_last"}
        config = load_settings(small_config(env=env, network=network))
        return first_generation(config)[0][0], config.ppo

    (one, ppo), (many, _) = first_member(1), first_member(20)
    # A channel has 27 weights and a bias at 5 x 5 places, and 25 weights in the latent layer. The rest has 7.
    assert relative_cost(many, ppo, {SINGLE_AGENT_GROUP: NetworkTemplate(spec_of(one))}) == pytest.approx(
        (4007 + 20 * 725) / (4007 + 725)
    )


def cost_in(search, member):
    return relative_cost(member, search.config.ppo, search.templates)


def test_genes_that_are_each_within_the_cap_do_not_pass_it_together():
    # One more epoch costs 9/7, and one more reused rollout 5/4. Together they would cost 1.6.
    search = two_agents(FIXED_SHAPES | {"gene_rate": 1, "max_cost": 1.3})
    costs = [cost_in(search, child_in(search)[0]) for _ in range(40)]
    assert 1.2 < max(costs) <= 1.3


def test_drawn_genes_keep_to_the_cap():
    def costs(max_cost):
        search = Search(population={"size": 32}, evolution={"strategy": "random_search", "max_cost": max_cost})
        return [cost_in(search, member) for member in search.members.values()]

    assert 1.5 < max(costs(2)) <= 2 < max(costs(None))


def test_evolution_that_always_takes_the_more_expensive_child_stops_at_the_cap():
    def highest_cost(max_cost):
        evolution = {"max_cost": max_cost, "architecture": {"rate": 1}, "genes": {"epochs": {"max": 12}}}
        search = two_agents(evolution, ppo={"epochs": 6, **PLAIN_PPO})
        for _ in range(60):
            search.members[0] = max(search.members[0], child_in(search)[0], key=lambda one: cost_in(search, one))
        return cost_in(search, search.members[0])

    assert 2 < highest_cost(2.5) <= 2.5 < 10 < highest_cost(None)


def test_noise_is_a_fraction_of_each_layers_size_and_only_in_the_actor():
    network = random_network(np.random.default_rng(0), actor=(200, 200))
    noisy = add_noise(network, 0.1, np.random.default_rng(1))
    for name, weight in network.weights.items():
        size = (noisy.weights[name] - weight).std() / np.sqrt(np.mean(weight**2))
        assert size == pytest.approx(0.1 * (name.startswith("actor") and name.endswith("weight")), rel=0.1)
        assert noisy.weights[name].dtype == np.float32


@pytest.mark.parametrize(("activation", "bias"), [("relu", -100), ("tanh", 100)], ids=["dead", "saturated"])
def test_dormant_units_are_reset_with_fresh_adam_state_and_the_outputs_stay(activation, bias):
    rng = np.random.default_rng(0)
    network, features = random_network(rng, activation=activation), rng.standard_normal((500, 5), np.float32)
    network.weights["actor.0.bias"][[2, 7]] = network.weights["actor.1.bias"][3] = bias
    ones = {name: np.ones_like(tensor) for name, tensor in network.weights.items()}
    network = replace(network, optimizer=dict.fromkeys(network.optimizer, ones))

    reset, count = reset_dormant(network, "actor", features, 0.001, rng)
    before, after = (PlainAgent(version).distributions(features)[0].probs.detach() for version in (network, reset))
    np.testing.assert_allclose(after, before, atol=1e-5)
    assert (count, reset_dormant(reset, "actor", features, 0.001, rng)[1]) == (3, 0)
    for state in reset.optimizer.values():
        assert np.flatnonzero(state["actor.0.weight"].sum(axis=1) == 0).tolist() == [2, 7]
        assert np.flatnonzero(state["actor.2.weight"].sum(axis=0) == 0).tolist() == [3]
    assert network.weights["actor.0.bias"][2] == bias
    assert network.optimizer["steps"]["actor.0.weight"].all()


def test_weight_mutations_are_recorded():
    evolution = {"gene_rate": 0, "architecture": {"rate": 0}, "weights": {"noise": 0.05, "dormant": 0.01}}
    search = two_agents(evolution)
    search.members[0].models[SINGLE_AGENT_GROUP].network.weights["critic.1.bias"][:5] = 100
    assert child_in(search)[1] == [
        {"kind": "weights", "operation": "reset_dormant", "network": "critic", "units": 5},
        {"kind": "weights", "operation": "noise", "network": "actor", "size": 0.05},
    ]
