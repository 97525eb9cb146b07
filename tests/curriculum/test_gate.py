"""The gate, and runs that go through stages."""

import json
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.curriculum.gate import Gate, GateState
from evopuffer.envs.episodes import RecentEpisodes, Scoring
from evopuffer.errors import ConfigError
from evopuffer.report.fitness_figure import fitness_figure
from evopuffer.report.record import RunRecord
from evopuffer.storage.store import read_checkpoint

from helpers import assert_resumes_exactly, checkpoints, play, read_rows, small_config, train_small

LADDER, NATIVE = "stage_envs:buried", "stage_envs:NativeLadder"
MANY = {"generations": 12, "architecture": {"rate": 0}}


class GateOnStage:
    """A gate with the state that a run's loop would carry from one generation to the next."""

    def __init__(self, stage=0, **settings):
        self._gate = Gate(CurriculumConfig(**{"stages": [{}, {}, {}], "threshold": 0.8} | settings))
        self._stage = stage
        self.state = GateState()

    def read(self, scores):
        self.state, reading = self._gate.read(self.state, self._stage, 0, 0.0, scores)
        return reading


def verdicts(gate, *generations):
    return [gate.read(dict(enumerate(scores))).verdict for scores in generations]


def rewarding(*rewards, **settings):
    return {"parameter": "pay", "stages": [{"value": reward} for reward in rewards], "threshold": 50} | settings


def test_the_bound_is_wilsons_for_successes_and_students_otherwise_and_allows_for_each_member():
    successes, returns = [1.0] * 18 + [0.0] * 2, [3.0, 5, 4, 8, 6, 7, 2, 9]
    wilson = stats.binomtest(18, 20).proportion_ci(0.9, "wilson").low
    assert GateOnStage().read({0: successes}).lower_bound == pytest.approx(wilson)
    student = 5.5 - stats.t.ppf(1 - 0.05 / 2, 7) * stats.sem(returns)
    assert GateOnStage().read({0: returns, 1: [-1.0, -2]}).lower_bound == pytest.approx(student, abs=0.01)
    assert GateOnStage(confidence=0.5).read({0: returns, 1: [-1.0]}).lower_bound == 5.5


def test_one_lucky_generation_or_a_few_lucky_episodes_promote_nobody():
    good, bad = [[1.0] * 64], [[0.0, 1.0] * 32]
    assert verdicts(GateOnStage(), good, bad, good, good) == ["stay", "stay", "stay", "promote"]
    assert verdicts(GateOnStage(patience=1), [[1000.0]], [[1000.0, 0, 0, 0]]) == ["stay", "stay"]
    # By Wilson's bound, 11 successes in a row are the fewest that show a rate of 0.8.
    assert verdicts(GateOnStage(patience=1), *[[[1.0] * 3]] * 4) == ["stay", "stay", "stay", "promote"]
    assert verdicts(GateOnStage(threshold=1), [[1.0] * 9], [[1.0] * 9]) == ["stay", "promote"]


def test_the_gate_is_given_no_episode_twice_and_waits_until_every_member_has_some():
    episodes, rows, kinds = RecentEpisodes(2, 4, Scoring()), np.arange(2), np.zeros((1, 2), np.uint8)
    taken = []
    for ended in ([1, 1], [1, 0], [1, 0], [0, 1], [0, 0]):
        episodes.add(np.full((1, 2), 10.0 ** len(taken)), np.array([ended], bool), kinds)
        taken.append(episodes.take_unread(rows))
    assert taken == [[1, 1], [], [], [100, 1110], []]
    good = [1.0] * 64
    assert verdicts(GateOnStage(), [good, good], [[], [0.0]], [good, []]) == ["stay", "stay", "promote"]


def test_a_child_inherits_no_evidence():
    gate = GateOnStage(patience=1)
    verdicts(gate, [[1.0] * 9])
    gate.state = gate.state.without([0])
    assert verdicts(gate, [[1.0] * 9], [[1.0] * 9]) == ["stay", "promote"]


def test_the_mean_gate_weighs_members_alike_and_waits_for_all_of_them():
    uneven = [[1.0] * 90, [0.0] * 10]
    assert verdicts(GateOnStage(patience=1), uneven) == ["promote"]
    reading = GateOnStage(patience=1, gate="mean").read(dict(enumerate(uneven)))
    assert (reading.mean, reading.verdict) == (0.5, "stay")


def test_a_collapse_demotes_with_patience_but_never_from_the_first_stage():
    low, fair = [[0.0] * 8], [[0.0, 1.0] * 4]
    assert verdicts(GateOnStage(2, demote_below=0.2), low, fair, low, low) == ["stay", "stay", "stay", "demote"]
    assert verdicts(GateOnStage(0, demote_below=0.2), low, low, low) == ["stay"] * 3


@pytest.mark.parametrize("env", [LADDER, NATIVE, {"id": LADDER, "workers": 2}, "stage_envs:vector"])
def test_a_high_score_on_one_stage_counts_for_nothing_on_the_next(tmp_path, env):
    train = {"target_fitness": 5, "keep_checkpoints": 2}
    result, metrics = train_small(tmp_path, env, curriculum=rewarding(100, 10, 1000), evolution=MANY, train=train)
    expected = {(1, 0, 100), (2, 0, 100)} | {(number, 1, 10) for number in range(3, metrics[-1]["generation"] + 1)}
    assert {(row["generation"], row["stage"], row["fitness"]) for row in metrics} == expected
    assert (result.score, result.stage, result.is_final_stage) == (10, 1, False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["ending"], summary["final_stage"]) == ("steps", 2)
    assert "NOT finished" in summary["warning"]
    best = (tmp_path / "checkpoints/best.txt").read_text().strip()
    assert read_checkpoint(tmp_path / "checkpoints" / best).run_state.stage == 1


def test_every_env_changes_stage_and_none_ever_goes_back(tmp_path):
    (tmp_path / "log").mkdir()
    env = {
        "id": LADDER,
        "kwargs": {"log": str(tmp_path / "log")},
        "workers": 2,
        "evaluation": {"kwargs": {"base": 0.5}},
    }
    fitness = {"min_episodes": 200, "max_episode_steps": 5}
    result, metrics = train_small(
        tmp_path / "run", env, curriculum=rewarding(100, 200, 300), evolution=MANY, fitness=fitness
    )
    assert {row["fitness"] for row in metrics if row["evaluation_episodes"]} <= {100, 200, 300}
    assert result.score == 300.5
    logs = [[float(line) for line in path.read_text().split()] for path in (tmp_path / "log").iterdir()]
    of_workers = [log for log in logs if len(log) > 500]
    assert len(of_workers) == 2
    assert all(log == sorted(log) and {100, 200, 300, 300.5} == set(log) for log in of_workers)


def test_episodes_that_top_up_a_fitness_or_make_it_are_on_the_stage_and_never_reviews(tmp_path):
    curriculum = rewarding(100, 200, review_share=0.5, info_key="won", patience=1)
    for name, fitness in {"top-up": {"episodes": 4, "min_episodes": 20}, "greedy": {"source": "evaluation"}}.items():
        fitness |= {"max_episode_steps": 5}
        _, metrics = train_small(tmp_path / name, LADDER, curriculum=curriculum | {"threshold": 0.5}, fitness=fitness)
        assert all(row["evaluation_episodes"] for row in metrics)
        assert {(row["stage"], row["fitness"]) for row in metrics} == {(0, 100), (1, 200)}


def test_the_gate_can_read_success_while_fitness_stays_the_return(tmp_path):
    curriculum = rewarding(60, 40, 70, info_key="won", threshold=0.5, demote_below=0.1)
    _, metrics = train_small(tmp_path, LADDER, curriculum=curriculum, evolution=MANY)
    rows = read_rows(tmp_path / "generations.jsonl")
    assert [(row["stage"], row["gate"]["mean"], row["gate"]["verdict"]) for row in rows[:6]] == [
        *((0, 1, "stay"), (0, 1, "promote")),
        *((1, 0, "stay"), (1, 0, "demote")),
        *((0, 1, "stay"), (0, 1, "promote")),
    ]
    assert {(row["stage"], row["fitness"]) for row in metrics} == {(0, 60), (1, 40)}


def test_a_step_limit_moves_on_within_a_rollout_of_it_and_a_target_ends_only_the_final_stage(tmp_path):
    curriculum = rewarding(30, 20, 10, max_steps=1500)
    result, _ = train_small(tmp_path, NATIVE, curriculum=curriculum, train={"target_fitness": 5, "total_steps": 30_000})
    rows = read_rows(tmp_path / "generations.jsonl")
    assert [row["stage"] for row in rows] == [0, 1, 2]
    assert all(1500 <= row["gate"]["stage_steps"] < 1500 + 4 * 4 * 32 for row in rows[:2])
    assert (result.score, result.is_final_stage) == (10, True)


@pytest.fixture(scope="module")
def maze_run(tmp_path_factory):
    curriculum = {"parameter": "difficulty", "start": 2, "step": 1, "max": 5, "threshold": 0.5, "review_share": 0.2}
    env = {"id": "native/maze", "kwargs": {"max_episode_steps": 60}, "reset_each_generation": True}
    train = {"total_steps": 60_000, "keep_checkpoints": 99}
    config = small_config(tmp_path_factory.mktemp("maze"), env, curriculum=curriculum, train=train, evolution=MANY)
    return evopuffer.train(config, quiet=True).run_dir


def test_a_resume_in_mid_curriculum_equals_the_unbroken_run(maze_run, tmp_path):
    states = [read_checkpoint(path).run_state for path in checkpoints(maze_run)]
    halfway = next(place for place, state in enumerate(states) if state.stage == 1 and state.gate.passes)
    assert states[-1].stage > 1
    for kept in (halfway, halfway + 1):
        assert_resumes_exactly(maze_run, tmp_path / str(kept), kept + 1)


def test_the_plot_shades_the_stages_and_joins_no_line_across_them(maze_run):
    rows = read_rows(maze_run / "generations.jsonl")
    fitness, gate = fitness_figure(RunRecord.read(maze_run)).axes
    stage_at = {row["steps"]: row["stage"] for row in rows}
    for line in (line for line in fitness.lines if line.get_linestyle() != "None"):
        stages = [stage_at.get(steps) for steps in line.get_xdata()]
        assert all(one == other or None in (one, other) for one, other in pairwise(stages))
    assert [text.get_text() for text in gate.texts[:-1]] == [str(stage) for stage in sorted(set(stage_at.values()))]


def test_a_policy_is_played_on_the_stage_that_it_reached_or_on_any_other(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, LADDER, curriculum=rewarding(100, 10, 1000), evolution=MANY))
    printed = capsys.readouterr().out
    assert "up to stage 1 of 0-2: pay 10\n" in printed
    assert "the curriculum is NOT finished: the score is from stage 1, and the final is 2\n" in printed
    assert play(evopuffer.load_policy(tmp_path), 2).tolist() == [10, 10]
    assert [evopuffer.evaluate(tmp_path, 2, stage=stage).mean for stage in (None, 0, 2)] == [10, 100, 1000]
    with pytest.raises(ConfigError, match=r"there is no stage 3: .* has stages 0 to 2"):
        evopuffer.evaluate(tmp_path, stage=3)
    assert main(["evaluate", str(tmp_path), "--stage", "all", "--episodes", "2"]) == 0
    lines = [line.split(" ±")[0] for line in capsys.readouterr().out.splitlines() if line.startswith(("stage", "mean"))]
    assert lines[::2] == ["stage 0 of 0-2: pay 100", "stage 1 of 0-2: pay 10", "stage 2 of 0-2: pay 1000"]
    assert lines[1::2] == ["mean return 100", "mean return 10", "mean return 1,000"]
