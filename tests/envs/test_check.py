"""`evopuffer check` and `--profile`."""

import json
import re

import numpy as np
import pytest
from gymnasium import spaces

from evopuffer.config.loading import load_config
from evopuffer.envs.findings import has_stalls
from evopuffer.envs.random_play import Probe
from evopuffer.errors import EnvError
from evopuffer.report.env_check import check_env

from helpers import ROOT, probe, run_command, train_small
from probe_envs import Constant


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr("evopuffer.report.env_check._MEASURE_SECONDS", 0.01)
    monkeypatch.setenv("COLUMNS", "300")

    def printed(env):
        check_env(load_config({"env": env}))
        return re.sub(" +", " ", capsys.readouterr().out)

    return printed


def test_the_command_shows_how_an_env_is_read_and_how_fast_it_is(tmp_path):
    done = run_command("check", "Taxi-v4", "--network.hidden", "32", cwd=tmp_path)
    text = re.sub(" +", " ", done.stdout)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    for line in ("Discrete(500) 500 inputs, one-hot", "mask info['action_mask']", "actor 500 > 32 > 6", "seeding ok"):
        assert line in text
    assert f"{2 * (500 * 32 + 32) + 33 * 6 + 33:,} weights" in text
    assert re.search(r"serial [\d,]+ *\n \d+ workers [\d,]+", text)
    assert "warning" not in text
    assert max(map(len, done.stdout.splitlines())) <= 80


class Careless(Constant):
    observation_space = spaces.Dict({"[/red]": spaces.Box(0, 1, (1,))})

    def observe(self):
        return {"[/red]": 5 + np.random.default_rng().random(1, np.float32)}


def test_what_is_suspect_gets_a_warning_and_advice(check):
    text = check({"id": Careless, "kwargs": {"reward": 0.0}})
    assert "spaces warning observation['[/red]'] held " in text
    assert "resets warning no episode ended" in text
    assert "seeding warning one seed and the same actions gave two results at the reset" in text
    assert "rewards warning all" in text
    assert "--fitness.max_episode_steps" in text


def test_what_would_end_a_run_fails_the_check(check):
    with pytest.raises(EnvError, match="NaN or inf in its observation"):
        check(probe("Faulty", fault="nan", place=None, trainer=0))


@pytest.mark.parametrize(("slow", "expected"), [(0.5, True), (0.002, False)])
def test_surplus_envs_are_advised_where_a_few_steps_take_the_time(slow, expected):
    assert has_stalls(Probe(step_seconds=([1e-3] * 99 + [slow]) * 5)) == expected


def test_the_profile_puts_an_envs_time_down_to_the_env_or_to_evaluation(tmp_path, monkeypatch):
    clock, steps = [0.0], []

    def slow_outcome(env, action):
        clock[0] += 1
        steps.append(1)
        return 1.0, env.time == 5

    monkeypatch.setattr(Constant, "outcome", slow_outcome)
    monkeypatch.setattr("evopuffer.clock._now", lambda: clock[0])
    result, _ = train_small(tmp_path, probe("Constant"), population={"size": 1}, train={"total_steps": 1000})
    summary = json.loads((tmp_path / "summary.json").read_text())
    profile = summary["profile"]
    assert profile["env"] + profile["inference"] == pytest.approx(result.steps, abs=0.01)
    assert (profile["evaluation"], profile["learning"], profile["evolution"]) == (summary["pick_steps"] + 4 * 5, 0, 0)


def test_the_profile_flag_prints_percentages_that_add_up(tmp_path):
    arguments = [ROOT / "envs/templates/single_agent.py", "--profile", "--train.total_steps=3e4", "--population.size=1"]
    percentages = dict(
        re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%$", run_command("train", *arguments, cwd=tmp_path).stdout, re.M)
    )
    assert list(percentages) == ["env", "inference", "learning", "evaluation", "evolution", "saving", "other"]
    assert sum(map(float, percentages.values())) == pytest.approx(100, abs=0.5)
