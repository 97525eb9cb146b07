"""Choosing the winner among checkpoints, on an env that is neither trained on nor scored on."""

import json

import numpy as np
import pytest

import evopuffer
from evopuffer.errors import ConfigError

from helpers import FIXED_SHAPES, NO_RECIPES, read_rows, small_config, train_small
from objective_envs import STEPS_BY_PERIOD, Tips

# Training moves the action slowly from 0 to 0.9, and passes the validation's best on the way.
DIAL = {
    "id": "objective_envs:Dial",
    "kwargs": {"aim": 0.9},
    "validation": {"kwargs": {"aim": 0.4, "period": "validation"}, "episodes": 8},
    "evaluation": {"kwargs": {"aim": 0.8, "period": "test"}},
}
SLOW = {"ppo": {"learning_rate": 1e-4}, "evolution": {"generations": 20} | FIXED_SHAPES | NO_RECIPES}


@pytest.mark.usefixtures("without_images")
def test_validation_chooses_the_winner_and_the_evaluation_env_only_scores_it(tmp_path):
    STEPS_BY_PERIOD.clear()
    result, _ = train_small(tmp_path, DIAL, train={"total_steps": 20_000}, **SLOW)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert STEPS_BY_PERIOD["test"] == summary["score_steps"] == 4 * 5
    assert STEPS_BY_PERIOD["validation"] == summary["validation_steps"] + summary["pick_steps"]

    observations = np.linspace(0, 1, 50, dtype=np.float32)[:, None]
    winner, last = (evopuffer.load_policy(tmp_path, member).act_batch(observations) for member in (None, 0))
    assert last.mean() > 0.7
    assert winner.mean() == pytest.approx(0.4, abs=0.1)
    assert result.score == pytest.approx(-5 * np.square(winner - 0.8).mean(), rel=0.2)

    rows = [row for row in read_rows(tmp_path / "generations.jsonl") if row["validation"]]
    (axes,) = evopuffer.plot(tmp_path).figures["fitness"].axes
    (line,) = (line for line in axes.lines if line.get_label() == "validation")
    assert line.get_xydata().tolist() == [[row["steps"], row["validation"]["mean"]] for row in rows]
    assert rows[-1]["steps"] == result.steps


def test_validation_changes_nothing_in_training(tmp_path):
    _, with_it = train_small(tmp_path / "with", DIAL, **SLOW)
    _, without = train_small(tmp_path / "without", DIAL | {"validation": None}, **SLOW)
    assert with_it == without


def test_a_run_stops_once_validation_no_longer_gains_though_its_fitness_does(tmp_path):
    result, rows = train_small(tmp_path, DIAL, train={"total_steps": 200_000, "stop_after_plateau": 4000}, **SLOW)
    assert result.steps < 20_000
    assert rows[-1]["fitness"] > rows[-17]["fitness"]
    assert "the validation score had no clear gain" in (tmp_path / "summary.json").read_text()


def test_a_policy_that_has_memorized_loses_the_inputs_that_only_fit_its_training_cases(tmp_path):
    env = {"id": "objective_envs:Tips", "workers": 0, "validation": {"kwargs": {"data": 1}}}
    evopuffer.train({"env": env, "train": {"total_steps": 10_000, "run_dir": str(tmp_path)}}, quiet=True)
    tips = Tips(data=2).tips
    winner, last = (evopuffer.load_policy(tmp_path, member).act_batch(tips) == (tips[:, 0] > 0) for member in (None, 0))
    assert winner.mean() > last.mean() + 0.05
    assert "most influential input" in json.loads((tmp_path / "summary.json").read_text())["reason"]


def test_a_checkpoint_from_an_earlier_stage_is_no_finalist(tmp_path):
    curriculum = {"parameter": "length", "start": 1, "step": 4, "max": 5, "max_steps": 5000}
    train_small(tmp_path, DIAL, curriculum=curriculum, **SLOW)
    first = next(row["generation"] for row in read_rows(tmp_path / "generations.jsonl") if row["stage"])
    finalists = json.loads((tmp_path / "summary.json").read_text())["finalists"]
    assert min(one["generation"] for one in finalists if one["origin"] == "validated") >= first > 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"validation": {"kwargs": {"size": 2}}}, "env.validation changes the observation"),
        ({"validation": {"kwargs": {"sise": 2}}}, "with the settings in env.validation.*sise"),
        ({"validation": {"episodes": 4}, "evaluation": {"num_envs": 0}}, "validation needs envs of its own"),
    ],
)
def test_a_bad_validation_env_is_named_before_training(tmp_path, env, message):
    with pytest.raises(ConfigError, match=message):
        evopuffer.train(small_config(tmp_path / "run", {"id": "objective_envs:Dial"} | env))
    assert not (tmp_path / "run").exists()
