"""Observations and rewards of any size learn as well as ordinary ones, and are shown with their digits."""

import pytest

import evopuffer
from evopuffer.estimates import format_estimate
from evopuffer.text import format_number

from helpers import small_config, train_small

ALONE = {"population": {"size": 1}, "fitness": {"score_episodes": 20}}


@pytest.mark.parametrize(
    "kwargs",
    [
        {"scale": 1e-9},
        {"scale": 1e30},
        {"offset": 1e5},
        {"constant": 1e9},
        {"reward": 1e-12},
        {"reward": 1e30},
        {"length": 1, "bonus": 20.0},
    ],
    ids=str,
)
def test_a_task_is_learned_at_any_scale_and_offset(tmp_path, kwargs):
    result, _ = train_small(tmp_path, {"id": "hint_envs:Hint", "kwargs": kwargs}, **ALONE)
    best = kwargs.get("length", 10) * (kwargs.get("reward", 1) + kwargs.get("bonus", 0))
    assert result.score == pytest.approx(best, rel=1e-9, abs=0)


def test_a_feature_that_never_changed_in_training_does_not_change_the_actions(tmp_path):
    env = {"id": "hint_envs:Hint", "evaluation": {"kwargs": {"constant": 0.001}}}
    assert train_small(tmp_path, env, **ALONE)[0].score == 10


def test_a_rollout_of_one_step_learns(tmp_path):
    env, train = {"id": "hint_envs:Hint", "num_envs": 1}, {"total_steps": 1500}
    assert train_small(tmp_path, env, ppo={"horizon": 1}, train=train, **ALONE)[0].score == 10


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-173369.2, "-173,369"),
        (2e-5, "2e-5"),
        (1.23456e-7, "1.235e-7"),
        (0.25, "0.25"),
        (999.96, "1,000"),
        (-65.14, "-65.14"),
        (3.5e15, "3.5e15"),
        (-0.0, "0"),
    ],
)
def test_a_number_keeps_its_digits(value, text):
    assert format_number(value) == text
    assert format_estimate(value, 0.0314) == f"{text} ±0.031"


def test_tiny_rewards_are_shown_with_their_digits_in_the_terminal_the_plot_and_the_report(tmp_path, capsys):
    evopuffer.train(small_config(tmp_path, {"id": "hint_envs:Hint", "kwargs": {"reward": 2e-6}}, **ALONE))
    assert "scores 2e-5 ±" in capsys.readouterr().out
    plots = evopuffer.plot(tmp_path)
    assert "2e-5 ±" in plots.report.read_text()
    assert "2e-5" in [label.get_text() for label in plots.figures["fitness"].axes[0].get_yticklabels()]
