"""What fitness is made of, and what it costs."""

import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evopuffer
from evopuffer.checkpoint.progress import Progress
from evopuffer.config.loading import load_config
from evopuffer.errors import ConfigError
from evopuffer.rollout.episodes import RecentEpisodes
from evopuffer.training.budget import Budget, population_sizes
from evopuffer.training.cohort import Cohort
from evopuffer.training.evaluation import evaluate

import probe_envs
from helpers import loaded_population, play, probe, read_rows, small_config, train_small


def test_each_env_gives_the_same_number_of_its_latest_episodes():
    episodes, rows = RecentEpisodes(rows=2, quota=2), np.arange(2)
    rewards = np.array([[1.0, 10], [2, 20], [3, 30], [4, 40]])

    def add(rewards, ended):
        episodes.add(rewards, ended, np.zeros(rewards.shape, np.uint8))

    add(rewards[:2], np.array([[True, False], [True, False]]))
    assert episodes.sample(rows, window=2, longest=9) == []
    add(rewards[2:], np.array([[True, True], [False, False]]))
    assert episodes.sample(rows, window=2, longest=9) == [3, 60]
    add(rewards[:1], np.array([[True, True]]))
    assert episodes.sample(rows, window=2, longest=9) == [5, 3, 50, 60]

    add(rewards[:3], np.zeros((3, 2), bool))
    assert episodes.sample(rows, window=3, longest=9) == []
    assert episodes.sample(rows, window=4, longest=2) == []
    episodes.forget(rows[:1])
    assert episodes.sample(rows, window=4, longest=9) == []


def test_fitness_is_the_raw_return_whatever_the_normalizer_does(tmp_path):
    result, metrics = train_small(tmp_path, probe("Constant", reward=1000.0, length=7))
    assert {(row["fitness"], row["fitness_standard_error"], row["episodes"]) for row in metrics} == {(7000, 0, 16)}
    assert result.score == 7000


@pytest.mark.parametrize("generations", [20, 2], ids=["topped up", "training episodes"])
def test_short_episodes_are_not_favoured(tmp_path, generations):
    _, metrics = train_small(
        tmp_path,
        probe("ShortOrLong", max_episode_steps=500) | {"num_envs": 16, "reset_each_generation": True},
        population={"size": 2},
        ppo={"epochs": 1, "horizon": 100},
        fitness={"min_episodes": 8},
        evolution={"strategy": "none", "generations": generations},
        train={"total_steps": 160_000},
    )
    assert any(row["evaluation_episodes"] for row in metrics) == (generations == 20)
    # Counting whatever has ended would give 5 in the first case.
    assert np.mean([row["fitness"] for row in metrics]) == pytest.approx(252.5, abs=80)


def test_an_env_that_never_ends_gets_its_fitness_from_capped_evaluation(tmp_path):
    result, metrics = train_small(tmp_path, probe("Constant", reward=-1.0), fitness={"max_episode_steps": 30})
    assert {(row["fitness"], row["episodes"], row["evaluation_episodes"]) for row in metrics} == {(-30, 2, 2)}
    assert result.score == -30
    assert json.loads((tmp_path / "summary.json").read_text())["score_episodes_capped"] == 4


def test_evaluation_only_makes_up_the_difference(tmp_path):
    env = probe("Constant", length=20, max_episode_steps=20) | {"num_envs": 1}
    _, metrics = train_small(tmp_path, env, evolution={"generations": 1000}, fitness={"min_episodes": 4})
    # By then its one env has taken 32, 64 and 96 steps.
    first = [(row["episodes"], row["evaluation_episodes"]) for row in metrics if row["member"] == 0][:3]
    assert first == [(4, 3), (4, 1), (4, 0)]


def test_a_child_is_ranked_on_its_own_episodes_only(tmp_path):
    evolution = {"generations": 1000, "noise_gate": 0, "architecture": {"rate": 0}}
    env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 40}}
    _, metrics = train_small(tmp_path, env, population={"final_size": 4}, evolution=evolution)
    births = {(birth["generation"], birth["member"]) for birth in read_rows(tmp_path / "lineage.jsonl")}
    # In one rollout of 32 steps, no episode of the child's own can have ended.
    newborn = [row for row in metrics if (row["generation"], row["member"]) in births]
    assert len(newborn) > 3
    assert all(row["evaluation_episodes"] == row["episodes"] for row in newborn)
    assert any(row["evaluation_episodes"] == 0 for row in metrics)


@pytest.mark.parametrize("greedy", [True, False])
def test_members_are_evaluated_on_the_same_episodes(greedy):
    with loaded_population(load_config(small_config(env="CartPole-v1"))) as (cohort, simulation):
        twins = Cohort(cohort.engine, [cohort.members[0]] * 3)
        played = evaluate(
            twins, simulation, simulation.top_up, {0: 10, 1: 0, 2: 6}, 500, np.random.default_rng(0), greedy
        )
    assert [len(played[p].returns) for p in range(3)] == [10, 0, 6]
    assert played[2].returns == played[0].returns[:6]
    assert len(set(played[0].returns)) > 2
    assert played[0].steps == sum(played[0].returns)


def test_the_winner_is_picked_and_scored_on_separate_seeds_and_every_step_is_counted(tmp_path, monkeypatch):
    seeds, steps = [], []
    reset, step = probe_envs.FarSign.reset, probe_envs.FarSign.step

    def noting_reset(env, seed=None, options=None):
        seeds.append(seed)
        return reset(env, seed=seed)

    monkeypatch.setattr(probe_envs.FarSign, "reset", noting_reset)
    monkeypatch.setattr(probe_envs.FarSign, "step", lambda env, action: steps.append(action) or step(env, action))
    fitness = {"pick_episodes": 4, "score_episodes": 9, "max_episode_steps": 5}
    result, _ = train_small(tmp_path, probe("FarSign"), fitness=fitness)

    *training, a1, a2, a3, a4, b1, b2, b3, b4 = (given := [seed for seed in seeds if seed is not None])[:-9]
    picking, scoring = sorted([a1, a2, a3, a4, b1, b2, b3, b4]), set(given[-9:])
    assert picking[::2] == picking[1::2]
    assert len(scoring) == 9
    assert not scoring & {*picking, *training}
    assert len(steps) == result.steps + 9


def test_the_finalist_with_the_best_greedy_episodes_wins_and_its_score_is_true(tmp_path):
    fitness = {"score_episodes": 100, "pick_episodes": 8, "max_episode_steps": 100}
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 100}}
    result, _ = train_small(tmp_path, env, population={"final_size": 4}, fitness=fitness, train={"total_steps": 3000})
    summary = json.loads((tmp_path / "summary.json").read_text())
    finalists = {each["member"]: each["mean"] for each in summary["finalists"]}
    assert len(finalists) == 4
    assert finalists[result.winner] == max(finalists.values()) > min(finalists.values())
    own = play(evopuffer.load_policy(tmp_path), 100)
    assert abs(result.score - own.mean()) <= 4 * np.hypot(summary["score_standard_error"], own.std() / 10)


@pytest.mark.parametrize(
    ("size", "final_size", "expected"), [(8, 2, [8, 4, 2]), (7, 3, [7, 4, 3]), (5, 5, [5]), (2, 1, [2, 1])]
)
def test_the_population_halves_to_its_final_size(size, final_size, expected):
    assert population_sizes(load_config(small_config(population={"size": size, "final_size": final_size}))) == expected


def test_the_defaults_spend_a_third_at_each_size_in_about_twenty_generations(tmp_path):
    config = {"env": {"id": "native/cartpole"}, "train": {"run_dir": tmp_path}}
    result = evopuffer.train(config, quiet=True)
    generations = read_rows(tmp_path / "generations.jsonl")
    ends = {size: list(rows)[-1]["steps"] for size, rows in groupby(generations, lambda row: row["members"])}
    assert ends == pytest.approx({8: 333_000, 4: 667_000, 2: 1_000_000}, abs=60_000)
    assert 17 <= len(generations) <= 23
    assert result.steps <= 1_000_000
    assert result.score >= 490


@given(total=st.integers(1, 200_000), size=st.integers(1, 9), limit=st.sampled_from([None, 3, 500]))
def test_the_budget_holds_even_if_every_evaluation_runs_to_its_cap(total, size, limit):
    def budget_of(steps):
        return Budget(
            load_config(small_config(population={"size": size}, train={"total_steps": steps})),
            (limit, limit),
            Progress(numbers=[]),
        )

    try:
        budget = budget_of(total)
    except ConfigError as error:
        total = int(str(error).split()[-3].replace(",", ""))
        budget = budget_of(total)
    while True:
        budget.progress.trained_steps += budget.rollouts(size) * size * 4 * 32
        budget.progress.evaluated_steps += size * budget.top_up(size).episodes * budget.top_up(size).cap
        if not budget.rollouts(budget.next_size(size)):
            break
        size = budget.next_size(size)
    assert total / 2 < budget.progress.steps + size * budget.pick(size).episodes * budget.pick(size).cap <= total
