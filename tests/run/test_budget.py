"""The budget follows the episode lengths and step times that it measures."""

import gc
import json
import signal
import tracemalloc

import pytest

import evopuffer
from evopuffer.pbt.fitness import Fitness
from evopuffer.storage.store import read_checkpoint

import hint_envs
from helpers import (
    FIXED_SHAPES,
    background,
    checkpoints,
    needs_posix,
    read_rows,
    small_config,
    train_small,
    write_config,
)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture
def slow_steps(monkeypatch):
    """Each env step takes a hundredth of a second on the run's clock, and nothing else takes any time."""
    now = [0.0]

    def sleep(seconds):
        now[0] += 0.01

    monkeypatch.setattr(hint_envs, "time", type("Time", (), {"sleep": staticmethod(sleep)}))
    monkeypatch.setattr("evopuffer.clock._now", lambda: now[0])
    return now


@pytest.mark.parametrize("fitness", [{}, {"info_key": "is_success"}], ids=["return", "info"])
def test_short_episodes_with_no_time_limit_use_the_budget_and_get_their_episodes(tmp_path, fitness):
    config = {
        "env": {"id": "hint_envs:Hint", "workers": 0},
        "evolution": FIXED_SHAPES,
        "fitness": fitness,
    }
    result = evopuffer.train(config | {"train": {"total_steps": 1e5, "run_dir": tmp_path, "threads": 1}}, quiet=True)
    assert 97_000 <= result.steps <= 100_000
    assert summary_of(tmp_path)["finalists"][0]["episodes"] >= 16
    assert result.score == (1 if fitness else 10)


def test_a_target_is_confirmed_on_an_env_with_no_time_limit(tmp_path):
    train_small(tmp_path, "hint_envs:Hint", evolution=FIXED_SHAPES, train={"target_fitness": 9})
    assert summary_of(tmp_path)["ending"] == "target"


def test_a_fitness_from_episodes_that_were_cut_off_is_marked(tmp_path, capsys):
    env = {"id": "hint_envs:Hint", "kwargs": {"length": 0}}
    evopuffer.train(small_config(tmp_path, env, evolution=FIXED_SHAPES, fitness={"max_episode_steps": 20}))
    assert {row["capped_episodes"] for row in read_rows(tmp_path / "metrics.jsonl")} == {2}
    assert "* with episodes that were cut off unfinished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("length", "sections"),
    [
        (0, {}),
        (10, {}),
        (0, {"fitness": {"source": "evaluation", "info_key": "is_success"}}),
        (10, {"network": {"recurrent": "lstm"}, "evolution": {"genes": {"horizon": {"min": 8, "max": 32}}}}),
    ],
    ids=["endless", "short", "endless with info", "LSTM with several horizons"],
)
def test_a_limit_on_time_holds_even_if_one_rollout_takes_longer(tmp_path, slow_steps, length, sections):
    # One rollout is 512 steps, which take 5.12 seconds.
    env, train = (
        {"id": "hint_envs:Hint", "kwargs": {"length": length, "sleep": 0.01}},
        {"max_seconds": 3, "total_steps": 1e6},
    )
    result, metrics = train_small(tmp_path, env, train=train, **sections)
    assert 2.25 <= result.seconds <= 3 + 3.5
    assert 225 <= result.steps < 512
    assert metrics[0]["gradient_steps"] > 0
    assert summary_of(tmp_path)["ending"] == "time"
    assert ("no time for whole episodes" in " ".join(summary_of(tmp_path)["diagnosis"])) == (length == 0)
    assert evopuffer.plot(tmp_path).report.exists()


def test_training_ends_early_enough_for_the_whole_score(tmp_path, slow_steps):
    # The score takes 10 seconds.
    sections = {"fitness": {"score_episodes": 100}, "train": {"max_seconds": 100, "total_steps": 1e6}}
    env = {"id": "hint_envs:Hint", "kwargs": {"sleep": 0.01}}
    result, _ = train_small(tmp_path, env, evolution=FIXED_SHAPES, **sections)
    assert summary_of(tmp_path)["score_episodes"] == 100
    assert 85 < result.seconds <= 100


def test_a_resume_may_change_the_evaluation_settings(tmp_path):
    train_small(tmp_path, "hint_envs:Hint", population={"size": 1}, train={"total_steps": 1000})
    evopuffer.resume(tmp_path, {"fitness.score_episodes": 2, "train.total_steps": 2000}, quiet=True)
    assert summary_of(tmp_path)["score_episodes"] == 2


@pytest.mark.parametrize(
    ("phase", "sections"),
    [
        ("training generation 1", {"ppo": {"horizon": 100_000}, "train": {"total_steps": 1e9}}),
        (
            "measuring fitness",
            {"ppo": {"horizon": 2}, "evolution": {"generations": 1e6}, "train": {"total_steps": 1e6}},
        ),
    ],
)
@needs_posix
def test_a_slow_phase_shows_in_a_pipe_and_a_signal_saves_in_it(tmp_path, phase, sections):
    env = {"id": "hint_envs:Hint", "kwargs": {"length": 0, "sleep": 0.01}, "num_envs": 1}
    config = small_config(tmp_path / "run", env, population={"size": 1}, fitness={"source": "evaluation"}, **sections)
    with background("-m", "evopuffer", "train", "--config", write_config(tmp_path / "slow.yaml", config)) as trainer:
        assert any(line.startswith(f"{phase}: ") for line in trainer.stdout)
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait(60) == 128 + signal.SIGTERM
    saved = read_checkpoint(checkpoints(tmp_path / "run")[-1])
    assert saved.members[0].models["agent"].observation_moments.count > 1
    assert (saved.run_state.generation, saved.run_state.unfinished.done) == (0, 1)


def test_a_long_generation_holds_no_more_at_its_end_than_in_its_middle(tmp_path):
    sections = {"population": {"size": 1}, "ppo": {"horizon": 2, "epochs": 1}, "train": {"total_steps": 1e9}}
    held = []
    with evopuffer.Trainer(small_config(tmp_path, **sections), quiet=True) as trainer:
        trainer.collect(), trainer.update(), trainer.log()
        tracemalloc.start()
        for rollout in range(2, 513):
            trainer.collect(), trainer.update(), trainer.log()
            if rollout in (256, 512):
                # This empties the lists of freed tuples, which tracemalloc still counts.
                gc.collect()
                snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/evopuffer/*")])
                held.append(len(snapshot.traces))
        tracemalloc.stop()
    assert held[1] < 1.2 * held[0]


@pytest.mark.parametrize(("episodes", "quantile"), [(2, 31.82), (3, 6.965), (11, 2.764)])
def test_a_lower_bound_uses_students_quantile(episodes, quantile):
    """The quantiles are from a printed table of Student's t at 99%."""
    assert Fitness(0.0, 1.0, episodes).lower_bound(2.3263) == pytest.approx(-quantile, rel=1e-3)
