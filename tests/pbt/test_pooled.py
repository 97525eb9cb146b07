"""The pooled search: averaging, evidence, trials of architectures, and restarts."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.networks.spec import is_critics_own
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import Island, SearchState
from evopuffer.pbt.recombination import averaging_weights, outliers, recombined, z_scores
from evopuffer.pbt.strategies import strategy_for
from evopuffer.pbt.strategy import History, next_population
from evopuffer.storage.store import read_checkpoint

from helpers import (
    ENGINES,
    FIXED_SHAPES,
    assert_same_tensors,
    checkpoints,
    first_generation,
    plain_inputs,
    random_network,
    read_rows,
    small_config,
    train_small,
)

IDENTICAL = {"genes": dict.fromkeys(HYPERPARAMETERS, "frozen"), "gene_rate": 0} | FIXED_SHAPES


def weights_of(member):
    return next(iter(member.models.values())).network.weights


def actor_of(member):
    return {name: tensor for name, tensor in weights_of(member).items() if not is_critics_own(name)}


class Search:
    """Runs the strategy on fitness that a test makes up, with no training in between."""

    def __init__(self, **sections):
        self.config = load_config(small_config(**sections))
        members, self.templates = first_generation(self.config)
        self.members, self.state = dict(enumerate(members)), SearchState()
        self.generation, self.births = 0, []

    def step(self, means, progress=0.1, is_stale=False, error=1):
        self.generation += 1
        fitness = {number: Fitness(mean, error, 8) for number, mean in enumerate(means)}
        past = 0, len(self.births), 0, 0, self.state, is_stale, round(progress * 1e6)
        history = History(self.members, fitness, self.templates, self.generation, len(means), progress, *past)
        self.plan = strategy_for(self.config).next(history)
        inputs = plain_inputs(np.random.default_rng(0).standard_normal((64, 4), np.float32))
        calibration = {number: dict.fromkeys(self.templates, inputs) for number in self.members}
        members, births = next_population(self.plan, history, calibration, {}, self.config)
        self.members, self.state = dict(enumerate(members)), self.plan.search
        self.births += births
        return births

    @property
    def islands(self):
        return [island.numbers for island in self.state.islands]

    def stall(self):
        for generation in range(1, 7):
            births = self.step([10] * len(self.members), generation * 0.03)
        return births


def test_z_scores_share_one_estimate_of_the_noise():
    assert z_scores({0: Fitness(10, 1, 4), 1: Fitness(20, 7, 4)}) == {0: -1, 1: 1}
    assert z_scores({0: Fitness(0, 0, 1), 1: Fitness(1e-9, 0, 1)}) == pytest.approx({0: -4, 1: 4})
    assert z_scores({0: Fitness(0, math.inf, 1), 1: Fitness(9, math.inf, 1)}) == {0: 0, 1: 0}
    weights = averaging_weights({0: 0, 1: math.log(3) / 0.75, 2: 4}, left_out=[2])
    assert weights == pytest.approx({0: 0.25, 1: 0.75, 2: 0})


def test_members_get_the_weighted_mean_actor_and_keep_their_critics():
    members, rng = first_generation(load_config(small_config()))[0], np.random.default_rng(0)
    (group,) = members[0].models
    members = {member.number: member.with_network(group, random_network(rng)) for member in members}
    after = recombined(members, {0: 0.25, 1: 0.75, 3: 0})
    assert list(after) == [0, 1, 3]
    for number, member in after.items():
        expected = {name: 0.25 * own + 0.75 * actor_of(members[1])[name] for name, own in actor_of(members[0]).items()}
        assert_same_tensors(weights_of(member), weights_of(members[number]) | expected, atol=1e-6)


def test_an_actor_far_from_the_others_is_an_outlier():
    members, rng = first_generation(load_config(small_config()))[0], np.random.default_rng(0)
    (group, model), *_ = members[0].models.items()

    def moved(distances):
        weights = model.network.weights
        noisy = [{name: own + d * rng.standard_normal(own.shape) for name, own in weights.items()} for d in distances]
        return [m.with_network(group, replace(model.network, weights=w)) for m, w in zip(members, noisy, strict=True)]

    assert outliers(moved([1, 1, 1, 3]), {}) == []
    assert outliers(moved([20, 1, 1, 2]), {}) == [0]


def test_a_larger_step_in_the_others_direction_is_an_outlier_only_if_it_is_far_larger():
    members, _ = first_generation(load_config(small_config()))
    (group, model), *_ = members[0].models.items()

    def moved(steps):
        shifted = [{name: own + step for name, own in model.network.weights.items()} for step in steps]
        return [m.with_network(group, replace(model.network, weights=w)) for m, w in zip(members, shifted, strict=True)]

    assert outliers(moved([1, 1.01, 0.99, 3]), dict(enumerate(members))) == []
    assert outliers(moved([1, 1.01, 0.99, 6]), dict(enumerate(members))) == [3]


def test_the_first_members_vary_the_config_or_the_default_where_it_is_out_of_range():
    members, _ = first_generation(load_config(small_config(ppo={"gamma": 0.98, "learning_rate": 0.03})))
    assert [member.genes["gamma"] for member in members] == pytest.approx([0.98, 0.996, 0.95, 0.98])
    assert [member.genes["learning_rate"] for member in members] == pytest.approx([0.03, 1e-3, 1e-3, 2e-3])


def test_members_start_on_one_actor_and_each_on_its_own_critic():
    members, _ = first_generation(load_config(small_config()))
    (alone,), _ = first_generation(load_config(small_config(population={"size": 1})))
    assert_same_tensors(weights_of(members[0]), weights_of(alone))
    for member in members[1:]:
        assert_same_tensors(actor_of(member), actor_of(alone))
    assert len({weights_of(member)["critic.1.weight"].tobytes() for member in members}) == 4
    sizes = [weights_of(member)["critic.0.weight"].std() for member in members]
    assert sizes / sizes[0] == pytest.approx([1, 2.5, 0.5, 1.5], rel=0.25)


def test_evidence_adds_up_over_generations_and_stale_fitness_gives_none():
    search = Search(evolution=FIXED_SHAPES)
    # A gap of 2 standard errors gives evidence of 2 (1 - 0.85^n), which passes the gate of 0.805 at n = 4.
    means, replaced = [1, 1, 1, -1], search.members[3]
    assert not any(search.step([9, 9, 9, -9], is_stale=True) for _ in range(4))
    assert [len(search.step(means)) for _ in range(5)] == [0, 0, 0, 1, 0]
    (birth,) = search.births
    assert birth.member == 3
    assert search.members[3].genes not in (replaced.genes, search.members[birth.parent].genes)


def test_a_child_has_its_parents_critic_and_not_that_of_the_member_that_it_replaces():
    search = Search(evolution=FIXED_SHAPES)
    critics = {number: weights_of(member)["critic.0.weight"] for number, member in search.members.items()}
    while not search.births:
        assert search.generation < 20
        search.step([10, 10, 10, 0])
    (birth,) = search.births
    assert (birth.member, np.array_equal(critics[3], critics[birth.parent])) == (3, False)
    np.testing.assert_array_equal(weights_of(search.members[3])["critic.0.weight"], critics[birth.parent])


def test_noise_alone_seldom_replaces_a_member():
    search, rng = Search(evolution=FIXED_SHAPES), np.random.default_rng(0)
    for _ in range(100):
        search.step(rng.standard_normal(4), progress=0)
    assert len(search.births) <= 12


@pytest.mark.parametrize("pooling", [True, False])
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), offset=st.floats(-1e6, 1e6), scale=st.floats(1e-3, 1e3))
def test_an_offset_or_a_scale_of_the_fitness_changes_no_decision(pooling, seed, offset, scale):
    def decisions(offset, scale):
        search, rng = Search(evolution=FIXED_SHAPES | {"pooling": pooling}), np.random.default_rng(seed)
        made = []
        for progress in np.linspace(0.02, 1, 30):
            # The fitness rises and then levels off, so that the search stalls and restarts.
            means = 100 * min(progress, 0.2) + 2 * rng.standard_normal(4)
            births = search.step(offset + scale * means, progress, error=scale)
            made.append(([(birth.member, birth.parent, birth.mutations) for birth in births], search.islands))
        return made, search.state.restarts, [weights_of(member) for member in search.members.values()]

    (plain, restarts, weights), (moved, _, moved_weights) = decisions(0, 1), decisions(offset, scale)
    assert moved == plain
    assert any(births for births, _ in plain)
    assert bool(restarts) == pooling
    for own, other in zip(weights, moved_weights, strict=True):
        assert_same_tensors(own, other, atol=1e-5)


@pytest.mark.parametrize("wins", [False, True])
def test_a_new_architecture_spreads_only_if_it_takes_the_lead(wins):
    search = Search(evolution={"architecture": {"rate": 1}})
    first = search.members[0].specs
    while not search.step([1, 1, 1, -5]):
        pass
    tried, genes = search.members[3].specs, [member.genes for member in search.members.values()]
    assert tried != first
    assert genes[3] == genes[search.births[0].parent]
    for _ in range(4):
        if search.step([0, 0, 0, 5 * wins]):
            break
        assert list(search.plan.averages[0]) == [0, 1, 2]
    assert [member.specs for member in search.members.values()] == [tried if wins else first] * 4
    assert [member.genes for member in search.members.values()][:3] == genes[:3]


def test_a_bottleneck_is_left_to_one_member_and_then_dropped():
    search = Search(network={"hidden": [4]})
    assert [member.first_spec.actor for member in search.members.values()] == [(4,)] + [(64, 64)] * 3
    for _ in range(4):
        search.step([0, 0, 0, 0])
    assert search.members[0].first_spec.actor == (64, 64)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([0] * 8, True),
        ([-500, -200, -90, -85, -84, -84, -83, -83], True),
        ([10, 20, 30, 40, 50, 60, 70, 80], False),
        ([-500, -500, -500, -500, -500, -450, -300, -200], False),
        ([0] * 5, False),
    ],
)
def test_an_island_stalls_once_its_fitness_stops_rising(curve, expected):
    island = Island(numbers=[0], leader=0, curve=[(i / 30, own) for i, own in enumerate(curve)])
    assert island.has_stalled(0.3) == expected
    assert not island.has_stalled(0.1)


def test_a_long_curve_stays_short_and_keeps_its_span():
    island = Island(numbers=[0], leader=0)
    for generation in range(2000):
        island.record(generation / 2000, generation)
    assert len(island.curve) < 64
    assert island.curve[0][1] < 100
    assert island.curve[-1][1] > 1900


@pytest.mark.parametrize(("restart_after", "restarts"), [(180_000, 1), (180_001, 0), (None, 0)])
def test_no_island_restarts_before_its_steps(restart_after, restarts):
    search = Search(evolution=FIXED_SHAPES | {"restart_after": restart_after})
    search.stall()
    assert search.state.restarts == restarts


@pytest.mark.parametrize("restarted_fitness", [20, 10.1, 5, math.nan])
def test_a_restarted_island_takes_over_only_if_it_does_better(restarted_fitness):
    search = Search(evolution=FIXED_SHAPES)
    old_actor = actor_of(search.members[0])
    assert [birth.mutations[-1]["operation"] for birth in search.stall()] == ["restart"] * 2
    assert search.islands == [[0, 3], [1, 2]]
    assert list(search.plan.resets_envs) == [0, 1, 2, 3]
    assert [search.members[n].genes["gamma"] for n in (1, 2)] == pytest.approx([0.999, 0.999])
    new_actor = actor_of(search.members[1])
    assert_same_tensors(actor_of(search.members[2]), new_actor)
    assert not np.allclose(new_actor["actor.0.weight"], old_actor["actor.0.weight"])
    sources = strategy_for(search.config).rollout_sources(search.members[0].first_spec, range(4), search.state)
    assert sources == [(0, 3), (1, 2), (1, 2), (0, 3)]

    for progress in np.arange(0.2, 0.5, 0.03):
        if search.step([10, restarted_fitness, restarted_fitness, 10], progress):
            break
    assert search.islands == [[0, 1, 2, 3]]
    for member in search.members.values():
        assert_same_tensors(actor_of(member), new_actor if restarted_fitness == 20 else old_actor)


@pytest.mark.parametrize("first_wins", [False, True])
def test_restarts_go_on_past_their_limit_once_one_has_won(first_wins):
    search = Search(evolution=FIXED_SHAPES)
    for progress in np.arange(0.01, 1, 0.01):
        rivals = search.islands[1] if len(search.islands) > 1 else []
        wins = first_wins and search.state.restarts == 1
        search.step([10 + (number in rivals) * (10 if wins else -5) for number in range(4)], progress)
    assert search.state.restarts > 2 if first_wins else search.state.restarts == 2


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_whatever_the_fitness_only_related_actors_are_averaged(size):
    """Nothing trains here, so the members of an island that are not on trial must always have one actor."""
    search, rng = Search(population={"size": size}, evolution={"noise_gate": 0.5}), np.random.default_rng(size)
    for progress in np.linspace(0, 1, 40):
        means = 100 + 3 * rng.standard_normal(size)
        means[rng.permutation(size)[1:][rng.random(size - 1) < 0.08]] = math.nan
        before = search.members
        search.step(means, progress)
        assert sorted(number for numbers in search.islands for number in numbers) == list(range(size))
        for first, *others in search.plan.averages:
            for number in others:
                assert_same_tensors(actor_of(before[number]), actor_of(before[first]))
        assert all(
            math.isfinite(means[birth.parent]) for birth in search.births if birth.generation > search.generation
        )
        assert all(number in search.plan.children for number in np.flatnonzero(np.isnan(means)))
    assert search.state.restarts


@pytest.mark.parametrize("engine", ENGINES)
def test_members_with_identical_genes_stay_one_agent(tmp_path, engine):
    train_small(tmp_path, "native/pendulum", evolution=IDENTICAL, train={"engine": engine})
    first, *others = read_checkpoint(checkpoints(tmp_path)[-1]).members
    assert abs(weights_of(first)["log_std"]) > 1e-3
    for member in others:
        assert_same_tensors(weights_of(member), weights_of(first), atol=0 if engine == "fused" else 1e-3)


def test_the_winners_config_is_one_agent_on_the_whole_batch(tmp_path):
    result, _ = train_small(tmp_path, evolution=FIXED_SHAPES)
    assert load_config(result.run_dir / "best/config.yaml").env.num_envs == 16


def test_a_ruinous_learning_rate_costs_one_member_and_not_the_run(tmp_path):
    config = {"env": {"id": "native/acrobot"}, "ppo": {"learning_rate": 0.1}, "evolution": FIXED_SHAPES}
    result = evopuffer.train(config | {"train": {"total_steps": 40_000, "run_dir": tmp_path}}, quiet=True)
    assert result.score > -120
    assert read_rows(tmp_path / "lineage.jsonl")[0]["member"] == 0


def test_a_budget_too_small_to_search_is_told_one_that_would_do(tmp_path, capsys):
    def warnings_at(steps):
        config = {"env": {"id": "hint_envs:Hint", "workers": 0}, "evolution": FIXED_SHAPES}
        evopuffer.train(config | {"train": {"total_steps": steps, "run_dir": tmp_path / str(steps)}})
        return capsys.readouterr().err

    assert "too small to search, so this run is much like one agent's; 8,192 would do" in warnings_at(3000)
    assert "too small" not in warnings_at(8192)
