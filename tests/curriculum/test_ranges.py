"""Ranges that grow by the scores at their ends."""

import json

import numpy as np
import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.curriculum import CurriculumConfig, Range
from evopuffer.curriculum.ranges import RangeEnd, Ranges
from evopuffer.report.fitness_figure import fitness_figure
from evopuffer.report.record import RunRecord
from evopuffer.storage.store import read_checkpoint

from helpers import FIXED_SHAPES, assert_resumes_exactly, play, read_rows, small_config, train_small

GOOD, BAD, UNSURE = [1.0] * 20, [0.0] * 20, [1.0] * 7 + [0.0] * 3
HEAT_AND_LOAD = {"heat": {"start": 1.0, "min": 1 / 1024, "max": 4.0}, "load": {"start": 0, "min": 0, "max": 5}}


def ends_after(generations, **settings):
    config = CurriculumConfig(ranges={"x": {"start": 0, "min": -10, "max": 2}}, **settings)
    ranges, found = Ranges(config, [RangeEnd(), RangeEnd()]), []
    for scores in generations:
        ranges.add(dict(enumerate(scores)))
        ranges.move()
        found.append(ranges.current["x"])
    return found


def test_an_end_moves_by_equal_factors_or_else_by_equal_steps_and_whole_numbers_stay_whole():
    factors, steps = Range(start=1, min=1.0, max=1024), Range(start=1, min=0.0, max=1)
    assert factors.values_by_end == ([1], pytest.approx(2.0 ** np.arange(11)))
    assert steps.values_by_end == (pytest.approx(np.arange(10, -1, -1) / 10), [1])
    assert (factors.at_limits, steps.at_limits) == ({"min": 1, "max": 1024, "scale": "log"}, {"min": 0, "max": 1})
    assert Range(start=2, min=2, max=5).values_by_end == ([2], [2, 3, 4, 5])


def test_each_end_moves_by_its_own_scores_out_to_its_limit_and_back_to_its_start():
    assert ends_after([(GOOD, GOOD), (UNSURE, GOOD), (BAD, GOOD), (BAD, BAD)]) == [(-1, 1), (-1, 2), (0, 2), (0, 1)]
    # By Wilson's bound, 7 successes in a row are the fewest that show a rate of 0.7.
    assert ends_after([([1.0] * 3, [])] * 4) == [(0, 0), (0, 0), (-1, 0), (-1, 0)]


def test_with_a_threshold_the_score_moves_an_end_and_demote_below_moves_it_back():
    generations = [([score] * 4, []) for score in (60.0, 30.0, -50.0)]
    assert [low for low, _ in ends_after(generations, threshold=50)] == [-1, 0, 0]
    assert [low for low, _ in ends_after(generations, threshold=50, demote_below=20)] == [-1, -1, 0]


@pytest.fixture(scope="module")
def window_run(tmp_path_factory):
    config = small_config(
        tmp_path_factory.mktemp("window"),
        {"id": "stage_envs:Window", "reset_each_generation": True},
        curriculum={"ranges": HEAT_AND_LOAD},
        evolution=FIXED_SHAPES | {"generations": 14},
        fitness={"score_episodes": 200},
        train={"total_steps": 20_000, "keep_checkpoints": 99},
    )
    return evopuffer.train(config, quiet=True).run_dir


def test_ranges_reach_their_limits_or_stay_where_the_env_begins_to_fail(window_run):
    rows = read_rows(window_run / "generations.jsonl")
    assert [row["ranges"]["heat"]["min"] for row in rows[:6]] == pytest.approx([1, 0.5, 0.25, 0.5, 0.25, 0.5])
    assert [row["ranges"]["heat"]["score_at_min"] for row in rows[:6]] == [1, 1, 0, 1, 0, 1]
    # An end may wait while the other range has a part that fails, but it skips no value.
    assert list(dict.fromkeys(row["ranges"]["load"]["max"] for row in rows)) == [0, 1, 2, 3, 4, 5]
    summary = json.loads((window_run / "summary.json").read_text())
    assert (summary["ranges"]["heat"]["max"], summary["ranges"]["load"]["max"]) == (4, 5)
    assert "NOT all reach their limits" in summary["warning"]
    # Fitness is the share of log-uniform draws that succeed. With the episodes at the ends, it would be 0.08 lower.
    heats = {row["generation"]: row["ranges"]["heat"] for row in rows if row["ranges"]["heat"]["min"] < 0.45}
    shares = [np.log(heat["max"] / 0.45) / np.log(heat["max"] / heat["min"]) for heat in heats.values()]
    fitness = [row["fitness"] for row in read_rows(window_run / "metrics.jsonl") if row["generation"] in heats]
    assert np.mean(fitness) == pytest.approx(np.mean(shares), abs=0.03)


def test_the_best_checkpoint_is_not_one_whose_ranges_were_narrower_and_paid_more(tmp_path):
    curriculum = {"ranges": {"pay": {"start": 900, "min": 100, "max": 900}}, "threshold": 50}
    _, rows = train_small(tmp_path, "stage_envs:buried", curriculum=curriculum, evolution={"generations": 8})
    best = tmp_path / "checkpoints" / (tmp_path / "checkpoints/best.txt").read_text().strip()
    assert max(rows, key=lambda row: row["fitness"])["generation"] == 1
    assert read_checkpoint(best).run_state.generation >= 7


def test_the_result_has_the_worst_tenth_and_a_policy_is_played_on_the_ranges_that_it_reached(tmp_path, capsys):
    curriculum = {"ranges": {"pay": {"start": 100, "min": 100, "max": 900}}, "threshold": 1000}
    curriculum["ranges"]["bonus"] = {"start": 0, "min": 0, "max": 1.0}
    train_small(tmp_path / "still", "stage_envs:buried", curriculum=curriculum)
    assert set(play(evopuffer.load_policy(tmp_path / "still"), 5)) == {100}
    assert evopuffer.evaluate(tmp_path / "still", 5).mean == 100
    assert evopuffer.evaluate(tmp_path / "still", 400, stage=0).mean == pytest.approx(500, abs=40)

    curriculum = {"ranges": {"pay": {"start": 100, "min": 100, "max": 900}}, "threshold": 50}
    sections = {"evolution": FIXED_SHAPES | {"generations": 25}, "fitness": {"score_episodes": 500}}
    config = small_config(tmp_path / "grown", "stage_envs:NativeLadder", curriculum=curriculum, **sections)
    config["train"]["total_steps"] = 30_000
    assert evopuffer.train(config).is_final_stage
    assert "pay: 100 to 900, of 100 to 900; score at the ends - and 900" in capsys.readouterr().out
    summary = json.loads((tmp_path / "grown/summary.json").read_text())
    assert (summary["score_worst_tenth"], summary["warning"]) == (pytest.approx(140, abs=15), None)
    assert main(["evaluate", str(tmp_path / "grown"), "--episodes", "2"]) == 0
    assert "on the ranges that it reached" in capsys.readouterr().out


def test_a_resume_while_the_ranges_grow_equals_the_unbroken_run(window_run, tmp_path):
    assert_resumes_exactly(window_run, tmp_path / "resumed", 4)


def test_the_plot_has_a_panel_for_each_range(window_run):
    _, heat, load = fitness_figure(RunRecord.read(window_run)).axes
    assert (heat.get_ylabel(), load.get_ylabel()) == ("heat", "load")
    heights = load.collections[0].get_paths()[0].vertices[:, 1]
    assert set(heights) == {0, 1, 2, 3, 4, 5}


def test_an_episode_that_began_before_an_end_moved_does_not_count_for_its_new_place(tmp_path):
    curriculum = {"ranges": {"pay": {"start": 0, "min": 0, "max": 10}}, "threshold": -1}
    train_small(tmp_path, "stage_envs:buried", curriculum=curriculum, evolution=FIXED_SHAPES | {"generations": 8})
    ends = [row["ranges"]["pay"] for row in read_rows(tmp_path / "generations.jsonl")]
    assert [end["score_at_max"] for end in ends] == [end["max"] for end in ends] == list(range(len(ends)))
