"""What fitness is made of, and what it costs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evopuffer
from evopuffer.config.loading import load_settings
from evopuffer.envs.episodes import RecentEpisodes, Scoring
from evopuffer.errors import ConfigError
from evopuffer.ppo.evaluate import Evaluator
from evopuffer.run.budget import Budget
from evopuffer.run.setup import first_state
from evopuffer.storage.store import read_checkpoint

import probe_envs
from helpers import COPYING, FIXED_SHAPES, checkpoints, play, probe, read_rows, small_config, train_small
from learning import started_training


def test_each_env_gives_the_same_number_of_its_latest_episodes():
    episodes, rows = RecentEpisodes(rows=2, capacity=2, scoring=Scoring()), np.arange(2)
    rewards = np.array([[1.0, 10], [2, 20], [3, 30], [4, 40]])

    def add(rewards, ended):
        episodes.add(rewards, ended, np.zeros(rewards.shape, np.uint8))

    add(rewards[:2], np.array([[True, False], [True, False]]))
    assert episodes.sample(rows, longest=9) == []
    add(rewards[2:], np.array([[True, True], [False, False]]))
    assert episodes.sample(rows, longest=9) == [3, 60]
    add(rewards[:1], np.array([[True, True]]))
    assert episodes.sample(rows, longest=9) == [5, 3, 50, 60]

    episodes.begin_generation()
    add(rewards[:3], np.zeros((3, 2), bool))
    assert (episodes.sample(rows, longest=9), episodes.all_have_ended(rows)) == ([5, 50], False)
    add(rewards[:1], np.array([[True, False]]))
    assert episodes.sample(rows, longest=9) == [7, 50]
    assert episodes.sample(rows, longest=3) == []
    episodes.forget(rows[1:])
    assert episodes.sample(rows, longest=9) == []


def test_fitness_is_the_raw_return_whatever_the_normalizer_does(tmp_path):
    result, metrics = train_small(tmp_path, probe("Constant", reward=1000.0, length=7), fitness={"episodes": 8})
    assert {(row["fitness"], row["fitness_standard_error"], row["episodes"]) for row in metrics} == {(7000, 0, 8)}
    assert result.score == 7000


@pytest.mark.parametrize("envs", [50, 16], ids=["topped up", "training episodes"])
def test_short_episodes_are_not_favoured(tmp_path, envs):
    _, metrics = train_small(
        tmp_path,
        probe("ShortOrLong", max_episode_steps=500) | {"num_envs": envs, "reset_each_generation": True},
        population={"size": 2},
        ppo={"epochs": 1, "horizon": 100},
        fitness={"min_episodes": 8},
        evolution={"strategy": "none", "generations": 1000},
        train={"total_steps": 160_000},
    )
    # So many envs cannot all end an episode in the fraction of the budget that a generation may take.
    assert (metrics[0]["evaluation_episodes"] > 0) == (envs == 50)
    # Counting whatever has ended would give about 5.
    assert np.mean([row["fitness"] for row in metrics]) == pytest.approx(252.5, abs=80)


def test_an_env_that_never_ends_gets_its_fitness_from_capped_evaluation(tmp_path):
    result, metrics = train_small(tmp_path, probe("Constant", reward=-1.0), fitness={"max_episode_steps": 30})
    assert {(row["fitness"], row["episodes"], row["evaluation_episodes"]) for row in metrics} == {(-30, 2, 2)}
    assert result.score == -30
    assert json.loads((tmp_path / "summary.json").read_text())["score_episodes_capped"] == 4


def test_evaluation_only_makes_up_the_difference(tmp_path):
    env = probe("Constant", length=20, max_episode_steps=20) | {"num_envs": 1}
    _, metrics = train_small(tmp_path, env, evolution={"generations": 1000}, fitness={"min_episodes": 4})
    # Its one env ends 1, 2 and 1 episodes in steps 1 to 32, 33 to 64 and 65 to 96.
    first = [(row["episodes"], row["evaluation_episodes"]) for row in metrics if row["member"] == 0][:3]
    assert first == [(4, 3), (4, 2), (4, 3)]


def test_a_copy_is_ranked_on_its_own_episodes_only(tmp_path):
    evolution = {"generations": 1000, "patience": 1, "architecture": {"rate": 0}, "pooling": False}
    env = probe("Timekeeper", length=40)
    _, metrics = train_small(tmp_path, env, evolution=evolution)
    births = {(birth["generation"], birth["member"]) for birth in read_rows(tmp_path / "lineage.jsonl")}
    # An episode's return is how many episodes its env has played since it was last seeded.
    assert len(births) > 3
    assert {row["fitness"] for row in metrics if (row["generation"], row["member"]) in births} == {1}
    assert metrics[-4]["fitness"] > 10


def test_a_generation_trains_on_until_episodes_end_instead_of_playing_evaluation_episodes(tmp_path):
    sections = {"population": {"size": 2}, "evolution": {"strategy": "none", "generations": 1000}}
    _, metrics = train_small(tmp_path, probe("Constant", length=100, max_episode_steps=100), **sections)
    # Rollouts have 32 steps, so episodes end in the 4th, 7th and 10th.
    assert [(row["steps"] / 256, row["evaluation_episodes"]) for row in metrics[:6:2]] == [(4, 0), (7, 0), (10, 0)]


def test_episodes_that_outlast_a_generation_still_select_and_give_a_best_generation(tmp_path):
    """A generation may wait for 96 steps of each env, and an episode has 200."""
    sections = {"evolution": FIXED_SHAPES | COPYING | {"generations": 20}}
    _, metrics = train_small(tmp_path, "native/pendulum", train={"total_steps": 12_000}, **sections)
    rows = {(row["generation"], row["member"]): row for row in metrics}
    outdated = {key for key, row in rows.items() if row["episode_length"] is None and not row["evaluation_episodes"]}
    replaced = {(birth["generation"] - 1, birth["member"]) for birth in read_rows(tmp_path / "lineage.jsonl")}
    assert outdated
    assert replaced
    assert not outdated & replaced
    best = read_checkpoint(checkpoints(tmp_path)[-1]).run_state.best
    first = max(metrics, key=lambda row: row["fitness"])
    assert (best.generation, best.fitness) == (first["generation"], first["fitness"])


def test_fitness_from_evaluation_is_greedy_on_the_evaluation_env_and_its_steps_are_counted(tmp_path):
    env = probe("Constant", length=10, max_episode_steps=10) | {"evaluation": {"kwargs": {"reward": 3.0}}}
    _, metrics = train_small(tmp_path, env, fitness={"source": "evaluation", "evaluation_episodes": 5})
    assert {(row["fitness"], row["episodes"], row["evaluation_episodes"]) for row in metrics} == {(30, 5, 5)}
    assert read_rows(tmp_path / "generations.jsonl")[-1]["evaluation_steps"] == len(metrics) * 50


INFO_ENVS = {
    "single": probe("Reporting"),
    "workers": probe("Reporting") | {"workers": 2},
    **{
        mode: {"id": "probe_envs:reporting_vector", "kwargs": {"mode": mode}}
        for mode in ("NextStep", "SameStep", "Disabled")
    },
}


@pytest.mark.parametrize("env", INFO_ENVS.values(), ids=INFO_ENVS)
def test_fitness_from_info_is_the_episodes_last_value_or_their_sum(tmp_path, env):
    for key, reduce, expected in [("time", "last", 5), ("time", "sum", 15), ("early", "last", -2), ("won", "last", 1)]:
        fitness, train = {"info_key": key, "info_reduce": reduce, "max_episode_steps": 5}, {"total_steps": 2000}
        sections = {"evolution": FIXED_SHAPES, "fitness": fitness, "train": train}
        result, metrics = train_small(tmp_path / f"{key}-{reduce}", env, **sections)
        assert {result.score, *(row["fitness"] for row in metrics)} == {expected}
    assert evopuffer.evaluate(result.run_dir, 2).returns == [35, 35]


def test_fitness_from_envpools_info_is_of_the_episode_that_ended(tmp_path):
    env = {"id": "Pendulum-v1", "backend": "envpool", "kwargs": {"max_episode_steps": 20}}
    result, metrics = train_small(tmp_path, env, fitness={"info_key": "elapsed_step"}, evolution={"strategy": "none"})
    assert {result.score, *(row["fitness"] for row in metrics)} == {20}


@pytest.mark.parametrize(
    ("env", "key", "message"),
    [
        ("native/cartpole", "won", "a native env gives no info"),
        (probe("Reporting"), "wno", "fitness.info_key is 'wno', but no step's info had it in an episode that ended"),
        (probe("Reporting"), "name", r"info\['name'\] should be a finite number or a flag, not 'north'"),
        (probe("Constant"), "won", "an episode that was cut off after"),
    ],
)
def test_an_info_key_that_gives_no_number_is_an_error_and_never_a_zero(tmp_path, env, key, message):
    with pytest.raises(evopuffer.EvopufferError, match=message):
        train_small(tmp_path, env, fitness={"info_key": key, "max_episode_steps": 20})


def test_a_budget_too_small_for_whole_episodes_is_refused_under_an_info_key_and_remarked_on_otherwise(tmp_path, capsys):
    env = probe("Constant", max_episode_steps=200)
    with pytest.raises(ConfigError, match=r"fitness\.info_key needs whole episodes.* raise it to 16,000"):
        train_small(tmp_path, env, fitness={"info_key": "won"})
    train_small(tmp_path, env, fitness={"source": "evaluation"}, train={"total_steps": 1500, "target_fitness": 9})
    warnings = capsys.readouterr().err
    assert "each gets one evaluation episode" in warnings
    assert "little room to confirm the target" in warnings


@pytest.mark.parametrize("greedy", [True, False])
def test_members_are_evaluated_on_the_same_episodes(greedy):
    with started_training(small_config(env="CartPole-v1")) as training:
        twins, vec_env = training.engine.policies([training.members[0]] * 3), training.vec_env
        evaluator = Evaluator(twins, vec_env, vec_env.top_up, "sum")
        played = evaluator.evaluate({0: 10, 1: 0, 2: 6}, 500, np.random.default_rng(0), greedy)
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
    monkeypatch.setattr("evopuffer.runner.warn_of_faults", lambda *arguments: None)
    fitness = {"pick_episodes": 4, "score_episodes": 9, "max_episode_steps": 5}
    result, _ = train_small(tmp_path, probe("FarSign"), fitness=fitness)

    summary, given = json.loads((tmp_path / "summary.json").read_text()), [seed for seed in seeds if seed is not None]
    played = sum(finalist["episodes"] for finalist in summary["finalists"])
    training, picking, scoring = given[: -9 - played], given[-9 - played : -9], set(given[-9:])
    # All finalists play the same seeds.
    assert len(set(picking)) == summary["finalists"][0]["episodes"] < played
    assert not {*picking} & {*training}
    assert len(scoring) == 9
    assert not scoring & {*picking, *training}
    assert len(steps) == result.steps + played + 9


def test_the_winners_score_is_true(tmp_path):
    fitness = {"score_episodes": 100, "pick_episodes": 8, "max_episode_steps": 100}
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 100}}
    result, _ = train_small(tmp_path, env, fitness=fitness, train={"total_steps": 8000})
    summary = json.loads((tmp_path / "summary.json").read_text())
    returns = play(evopuffer.load_policy(tmp_path), 100)
    assert abs(result.score - returns.mean()) <= 4 * np.hypot(summary["score_standard_error"], returns.std() / 10)


@given(total=st.integers(1, 200_000), size=st.integers(1, 9), limit=st.sampled_from([None, 3, 500]))
def test_the_budget_holds_even_if_every_evaluation_runs_to_its_cap(total, size, limit):
    def budget_of(steps):
        config = load_settings(small_config(population={"size": size}, train={"total_steps": steps}))
        return Budget(config, (limit, limit), first_state(config))

    try:
        budget = budget_of(total)
    except ConfigError as error:
        total = int(str(error).split()[-3].replace(",", ""))
        budget = budget_of(total)
    while not budget.is_spent:
        budget.run_state.trained_steps += budget.next_rollouts * size * 4 * 32
        budget.run_state.evaluated_steps += size * budget.fitness_quota.steps
    assert total / 2 < budget.run_state.steps <= total
