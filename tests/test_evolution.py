"""Genes, selection and children, as pure functions."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evopuffer.config.loading import load_config
from evopuffer.config.schema import EvolutionConfig, GenesConfig
from evopuffer.evolution.genes import gene_set
from evopuffer.evolution.mutation import make_child
from evopuffer.evolution.selection import Fitness, plan_generation, ranking
from evopuffer.policy.member import SOLE_GROUP
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.learning import learn, settings_at

from helpers import ENGINES, assert_same_tensors, first_generation, loaded_population, plain_inputs, small_config

DEFAULT = load_config({"env": {"id": "native/cartpole"}})
GENES = {gene.name: gene for gene in gene_set(DEFAULT)}
NAN = math.nan


def plan(means, error=1.0, size=None, seed=0, **settings):
    fitness = {number: Fitness(mean, error, 16) for number, mean in enumerate(means)}
    return plan_generation(fitness, size or len(means), EvolutionConfig(**settings), np.random.default_rng(seed))


def test_fitness_is_a_mean_with_its_standard_error():
    assert Fitness.of([1, 2, 3, 6]) == Fitness(3, pytest.approx(math.sqrt(14 / 3 / 4)), 4)
    assert Fitness.of([5]).standard_error == math.inf
    assert not Fitness.of([]).known


def test_nan_ranks_last_and_ties_go_to_the_lower_number():
    assert ranking({n: Fitness(mean, 1, 4) for n, mean in enumerate([NAN, -5, -9, -5, math.inf])}) == [1, 3, 2, 0, 4]


def test_only_the_worst_are_replaced_and_by_tournament_winners_from_the_top_half():
    plans = [plan([10, 80, 30, 60, 20, 70, 50, 40], seed=seed) for seed in range(2000)]
    assert {tuple(each.parents) for each in plans} == {(0, 4)}
    shares = {parent: count / 2000 for parent, count in Counter(each.parents[0] for each in plans).items()}
    # The better of two draws from four has rank r with probability (7 - 2r) / 16.
    assert shares == pytest.approx({1: 7 / 16, 5: 5 / 16, 3: 3 / 16, 6: 1 / 16}, abs=0.03)


def test_a_gap_within_the_noise_replaces_nobody():
    # Two standard errors of the difference are 2 * sqrt(2) = 2.83.
    assert plan([-100, -102.8]).parents == {}
    assert plan([-100, -102.9]).parents == {1: 0}
    assert plan([5, 5, 5, 5], error=0).parents == {}
    assert plan([9, 1], error=math.inf).parents == {}
    assert plan([9, 1], error=math.inf, noise_gate=0).parents == {1: 0}


def test_narrowing_keeps_the_best():
    assert plan([1, 8, NAN, 6, 2, 7, 5, 4], size=4, error=10).survivors == [1, 3, 5, 6]


def test_elites_are_never_replaced():
    assert set(plan([40, 30, 20, 10], replace_share=1, elites=3).parents) == {3}


@given(
    means=st.lists(st.sampled_from([NAN, -3.0, 0.0, 0.0, 50.0]), max_size=8),
    narrow=st.booleans(),
    elites=st.integers(0, 9),
    tournament_size=st.sampled_from([1, 2, 100]),
    replace_share=st.sampled_from([0, 0.25, 1]),
)
def test_any_plan_keeps_the_best_and_replaces_the_diverged(means, narrow, **settings):
    means = [*means, -1.0]
    size = math.ceil(len(means) / 2) if narrow else len(means)
    result = plan(means, size=size, **settings)
    assert len(result.survivors) == size
    assert np.nanargmax(means) in set(result.survivors) - set(result.parents)
    assert all(number in result.parents for number in result.survivors if math.isnan(means[number]))
    assert all(not means[parent] <= means[number] for number, parent in result.parents.items())
    assert not any(math.isnan(means[parent]) for parent in result.parents.values())


@pytest.mark.parametrize(
    ("name", "start"), [("epochs", 1), ("epochs", 2), ("entropy_coef", 0.0), ("gamma", 0.99), ("gamma", 1.0)]
)
def test_a_thousand_mutations_move_both_ways_within_the_bounds(name, start):
    gene, rng, values = GENES[name], np.random.default_rng(0), [start]
    for _ in range(1000):
        values.append(gene.mutated(values[-1], rng))
    assert set(np.sign(np.diff(values))) == {-1, 1}
    assert (min(values[1:]), max(values[1:])) == (gene.bounds.min, gene.bounds.max)
    assert {type(value) for value in values} == {type(start)}


def test_an_integer_can_leave_one_and_come_back():
    (gene,) = (
        gene
        for gene in gene_set(load_config(small_config(evolution={"genes": {"epochs": {"min": 1}}})))
        if gene.name == "epochs"
    )
    rng = np.random.default_rng(0)
    assert {gene.mutated(1, rng) for _ in range(50)} == {2}
    assert {gene.mutated(2, rng) for _ in range(50)} == {1, 3, 4}


def test_a_mutation_scales_by_between_1_2_and_2():
    rng = np.random.default_rng(0)
    rates = np.array([GENES["learning_rate"].mutated(2e-3, rng) for _ in range(500)]) / 2e-3
    horizons = (1 - np.array([GENES["gamma"].mutated(0.99, rng) for _ in range(500)])) / 0.01
    for factors in (rates, horizons):
        sizes = np.maximum(factors, 1 / factors)
        assert [sizes.min(), sizes.max(), (factors > 1).mean()] == pytest.approx([1.2, 2, 0.5], abs=0.06)


def test_the_first_member_has_the_configs_values_and_the_rest_cover_each_range():
    first, *rest = first_generation(DEFAULT)[0]
    assert (first.genes["gamma"], first.genes["epochs"]) == (DEFAULT.ppo.gamma, DEFAULT.ppo.epochs)
    bounds = DEFAULT.evolution.genes.learning_rate
    edges = np.geomspace(bounds.min, bounds.max, 8)
    assert np.histogram([member.genes["learning_rate"] for member in rest], edges)[0].tolist() == [1] * 7
    edges = np.geomspace(0.001, 0.1, 8)
    assert np.histogram([1 - member.genes["gamma"] for member in rest], edges)[0].tolist() == [1] * 7


def train_once(engine, simulation, config, member):
    cohort, collector, rngs = Cohort(engine, [member]), Collector(simulation, 1, config), [np.random.default_rng(0)]
    collector.restart({0: np.arange(config.env.num_envs)})
    collector.collect(cohort, rngs)
    learn(cohort, collector, [settings_at(member.genes, config.ppo, 0)], rngs, 1)
    return cohort.unload()[0], {SOLE_GROUP: collector.observations_of(0)}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_gene_changes_the_update(engine):
    config = load_config(small_config(ppo={"horizon": 128, "learning_rate": 5e-3}, train={"engine": engine}))
    with loaded_population(config) as (cohort, simulation):

        def weights_after(genes):
            member = train_once(cohort.engine, simulation, config, replace(cohort.members[0], genes=genes))[0]
            return member.learners[SOLE_GROUP].network.weights["actor.0.weight"]

        genes = cohort.members[0].genes
        assert set(genes) == set(GenesConfig.model_fields)
        assert np.array_equal(weights_after(genes), weights_after(genes))
        for gene in gene_set(config):
            mutated = genes | {gene.name: gene.mutated(genes[gene.name], np.random.default_rng(0))}
            assert not np.array_equal(weights_after(mutated), weights_after(genes)), gene.name


def test_a_child_inherits_everything_and_its_training_leaves_the_parent_alone():
    config = load_config(small_config(evolution={"architecture": {"rate": 0}}))
    with loaded_population(config) as (cohort, simulation):
        parent, seen = train_once(cohort.engine, simulation, config, cohort.members[0])

        def state(member):
            learner = member.learners[SOLE_GROUP]
            arrays = {"mean": learner.observation_moments.mean, "returns": learner.return_moments.variance}
            for field in ("weights", "first_moments", "second_moments", "steps"):
                arrays[field] = getattr(learner.network, field)["actor.0.weight"]
            return {name: array.copy() for name, array in arrays.items()}

        before = state(parent)
        child, records = make_child(parent, 3, 0, seen, config, first_generation(config)[1], np.random.default_rng(0))
        assert_same_tensors(state(child), before)
        assert records
        assert child.genes == parent.genes | {record["gene"]: record["to"] for record in records}

        trained = train_once(cohort.engine, simulation, config, child)[0]
    assert_same_tensors(state(parent), before)
    assert not any(np.array_equal(array, before[name]) for name, array in state(trained).items())


@pytest.mark.parametrize(("rate", "expected"), [(0, []), (0.25, [1, 5]), (0.5, [0, 2, 4, 6]), (1, list(range(8)))])
def test_the_configured_share_of_children_changes_shape(rate, expected):
    config = load_config(small_config(evolution={"gene_rate": 0, "architecture": {"rate": rate}}))
    ((parent, *_), blueprint), rng = first_generation(config), np.random.default_rng(0)
    seen = {SOLE_GROUP: plain_inputs(rng.standard_normal((50, 4), np.float32))}
    children = [make_child(parent, 1, births, seen, config, blueprint, rng)[0] for births in range(8)]
    spec = parent.learners[SOLE_GROUP].network.spec
    assert [i for i, child in enumerate(children) if child.learners[SOLE_GROUP].network.spec != spec] == expected
    assert all(child.genes == parent.genes for child in children)
