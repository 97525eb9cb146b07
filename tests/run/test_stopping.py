"""Ending a run at a target, or at a limit on time."""

import json
from itertools import islice

import pytest

import evopuffer
from evopuffer.run.training import Training

from helpers import FIXED_SHAPES, play, probe, read_rows, small_config, train_small

TWENTY_GENERATIONS = FIXED_SHAPES | {"generations": 20}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_run_stops_at_its_target_and_goes_on_for_a_higher_one(tmp_path, capsys):
    train = {"total_steps": 100_000, "target_fitness": 100}
    first = evopuffer.train(small_config(tmp_path, evolution=TWENTY_GENERATIONS, train=train))
    assert "the target of 100 is confirmed on fresh episodes" in capsys.readouterr().out
    assert (summary(tmp_path)["ending"], first.steps < 70_000) == ("target", True)
    assert summary(tmp_path)["confirmed"] >= 100
    assert play(evopuffer.load_policy(tmp_path), 30).mean() >= 100

    assert evopuffer.resume(tmp_path) == first
    assert "raise --train.target_fitness" in capsys.readouterr().out
    assert 90_000 < evopuffer.resume(tmp_path, {"train.target_fitness": 501}).steps <= 100_000
    assert "the target of 501 was not confirmed" in capsys.readouterr().out


def test_a_lucky_fitness_is_not_confirmed_and_the_attempts_are_counted_as_steps(tmp_path):
    fitness, train = {"episodes": 4, "max_episode_steps": 1}, {"target_fitness": 1.4}
    result, metrics = train_small(tmp_path, probe("Lucky"), evolution=TWENTY_GENERATIONS, fitness=fitness, train=train)
    assert sum(row["fitness"] >= 1.4 for row in metrics) > 5
    assert (summary(tmp_path)["ending"], summary(tmp_path)["confirmed"]) == ("steps", None)
    assert not any(row["evaluation_episodes"] for row in metrics)
    assert read_rows(tmp_path / "generations.jsonl")[-1]["evaluation_steps"] > 5 * 4
    assert 9000 < result.steps <= 10_000


@pytest.mark.parametrize(("greedy_reward", "ending"), [(1.0, "target"), (0.9, "steps")])
def test_a_target_is_confirmed_on_the_evaluation_env(tmp_path, greedy_reward, ending):
    env = probe("Constant", length=10, max_episode_steps=10) | {"evaluation": {"kwargs": {"reward": greedy_reward}}}
    result, metrics = train_small(tmp_path, env, evolution=TWENTY_GENERATIONS, train={"target_fitness": 10})
    assert summary(tmp_path)["ending"] == ending
    assert ending == "steps" or result.steps == metrics[0]["steps"] + 64 * 10


def test_a_small_budget_confirms_on_the_episodes_that_a_tenth_of_it_holds(tmp_path):
    env = probe("Constant", length=100, max_episode_steps=100)
    result, metrics = train_small(tmp_path, env, evolution=TWENTY_GENERATIONS, train={"target_fitness": 100})
    assert (summary(tmp_path)["ending"], result.steps) == ("target", metrics[0]["steps"] + 1000)


def test_with_a_target_generations_grow_with_the_steps_so_far_and_not_with_the_budget(tmp_path):
    train = {"total_steps": 1e12, "max_seconds": 1e6, "target_fitness": 501}
    config = small_config(tmp_path, evolution=TWENTY_GENERATIONS, env=probe("Constant", length=4), train=train)
    with evopuffer.Trainer(config, quiet=True) as trainer:
        steps = [generation.steps for generation in islice(trainer.generations(), 10)]
    # A generation has eight rollouts, until 15% of the rollouts so far is more: 8.4 of 56, 9.6 of 64, 11.1 of 74.
    assert [count / (4 * 4 * 32) for count in steps] == [8, 16, 24, 32, 40, 48, 56, 64, 74, 85]


def test_a_limit_on_time_spreads_the_generations_and_the_annealing_over_it(tmp_path, monkeypatch, capsys):
    now, collect = [0.0], Training.collect

    def collect_in_a_hundredth_of_a_second(*arguments):
        collect(*arguments)
        now[0] += 0.01

    monkeypatch.setattr("evopuffer.clock._now", lambda: now[0])
    monkeypatch.setattr(Training, "collect", collect_in_a_hundredth_of_a_second)
    train = {"total_steps": 1e12, "max_seconds": 5}
    evopuffer.train(small_config(tmp_path, evolution=TWENTY_GENERATIONS, train=train))
    assert "the limit of 5 s is reached" in capsys.readouterr().out

    generations, last = read_rows(tmp_path / "generations.jsonl"), read_rows(tmp_path / "metrics.jsonl")[-1]
    assert summary(tmp_path)["ending"] == "time"
    assert generations[-2]["seconds"] < 5.02
    assert 5 <= generations[-1]["seconds"] < 5.1
    assert 15 <= len(generations) <= 25
    assert last["learning_rate"] < 0.03 * last["genes"]["learning_rate"]

    evopuffer.resume(tmp_path)
    assert "raise --train.max_seconds" in capsys.readouterr().out
    assert 6 <= evopuffer.resume(tmp_path, {"train.max_seconds": 6}, quiet=True).seconds < 6.2
