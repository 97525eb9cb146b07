"""Experts, baselines and recordings play under the guards of training."""

import json
import os
import re
import sys
import threading
from ctypes.util import find_library

import imageio.v3 as imageio
import minari
import numpy as np
import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.errors import ConfigError, EnvError

from helpers import run_command, train_small, with_path
from rule_envs import Side

SIDE = {"id": "rule_envs:Side", "workers": "auto"}
ALONE = {"population": {"size": 1}, "train": {"total_steps": 600}}
MESSAGES = {
    "raise": r'(?s)^env 0 failed in step:\nTraceback.*rule_envs\.py", line \d+, in step.*ValueError: boom$',
    "die": "^env 0 ended with exit code 3$",
    "hang": r"^env 0 hung for 1 s \(env\.timeout\)$",
    "nan": "^env 0 returned NaN or inf in its (final )?observation",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("side"), SIDE, **ALONE)[0].run_dir


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def failing(how):
    return {"timeout": 1} if how == "hang" else {}


@pytest.mark.parametrize("how", MESSAGES)
def test_an_env_that_fails_in_cloning_is_reported_as_in_training(tmp_path, how):
    env = SIDE | {"kwargs": {"how": how}} | failing(how)
    with pytest.raises(EnvError, match=MESSAGES[how]):
        train_small(tmp_path, env, imitation={"expert": "rule_envs:peeks", "steps": 2000})


@pytest.mark.parametrize(
    ("how", "option"),
    [("raise", "baseline"), ("die", "baseline"), ("hang", "baseline"), ("die", "video"), ("nan", "dataset")],
)
def test_an_env_that_fails_under_a_baseline_or_a_recording_is_reported_as_in_training(run, tmp_path, how, option):
    value = {"baseline": "random", "video": tmp_path / "a.gif", "dataset": "side-v0"}[option]
    changes = {"env.kwargs.how": how, "env.kwargs.at": 15} | {f"env.{key}": item for key, item in failing(how).items()}
    with pytest.raises(EnvError, match=MESSAGES[how]):
        evopuffer.evaluate(run, 3, changes=changes, **{option: value})
    assert not list(tmp_path.iterdir())


def test_a_slow_start_of_the_worker_is_not_blamed_on_the_env(run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(1.5)")
    monkeypatch.setenv("PYTHONPATH", with_path(tmp_path)["PYTHONPATH"])
    assert evopuffer.evaluate(run, 1, baseline="rule_envs:peeks", changes={"env.timeout": 1}).baseline.mean == 10


def test_a_rule_that_fails_is_named_and_the_env_is_not(run):
    with pytest.raises(ConfigError, match=r"(?s)^the baseline 'rule_envs:raises' failed:\nTraceback.*in raises.*boom$"):
        evopuffer.evaluate(run, 1, baseline="rule_envs:raises")
    with pytest.raises(EnvError, match=r"^the expert or baseline ended with exit code 3$"):
        evopuffer.evaluate(run, 1, baseline="rule_envs:dies")


def test_a_baseline_in_a_worker_reads_the_env_and_what_that_prints_stays_out_of_the_json(run, capfd):
    command = ["evaluate", str(run), "--episodes", "3", "--json", "--env.kwargs.how", "print"]
    assert main([*command, "--baseline", "rule_envs:peeks"]) == 0
    assert json.loads(capfd.readouterr().out)["baseline"]["returns"] == [10] * 3


def test_a_baseline_is_also_compared_on_the_goal_that_the_run_selected_on(tmp_path, capsys):
    train_small(tmp_path, SIDE, fitness={"info_key": "side"}, **ALONE)
    assert main(["evaluate", str(tmp_path), "--episodes", "8", "--baseline", "rule_envs:peeks"]) == 0
    printed = capsys.readouterr().out
    # The side depends on the seed alone.
    assert "the policy's side is not clearly different from the baseline's" in printed
    assert "episodes last 10 steps on average, and the baseline's 10" in printed


def test_what_a_worker_could_not_share_stays_in_this_process(run):
    seen = []
    evopuffer.evaluate(run, 2, baseline=lambda observation: seen.append(observation) or 0)
    assert len(seen) == 20
    lock = threading.Lock()
    result = evopuffer.evaluate(run, 2, baseline="rule_envs:peeks", changes={"env.id": lambda: lock and Side()})
    assert result.baseline.mean == 10


def test_a_dataset_joins_lives_and_leaves_out_an_episode_that_was_lost_with_its_worker(run, tmp_path):
    kwargs = {"how": "die", "at": 13, "once": str(tmp_path / "died")}
    changes = {"env.kwargs": kwargs, "env.restarts": 1, "env.wrappers": ["rule_envs:Lives"]}
    result = evopuffer.evaluate(run, 3, dataset="side-v0", changes=changes)
    assert (tmp_path / "died").exists()
    for episode, score in zip(minari.load_dataset("side-v0"), result.returns, strict=True):
        assert episode.terminations.tolist() == [False] * 9 + [True]
        assert np.flatnonzero(episode.observations < 0).tolist() == [5]
        assert episode.rewards.sum() == score


def test_a_video_from_a_worker_has_every_frame_in_order(run, tmp_path):
    evopuffer.evaluate(run, 2, video=tmp_path / "a.gif")
    assert imageio.imread(tmp_path / "a.gif", index=None)[:, 0, 0, 0].tolist() == [*range(0, 220, 20)] * 2


@pytest.mark.skipif(sys.platform != "linux" or not find_library("EGL"), reason="needs Linux with EGL")
def test_the_advice_for_a_video_of_mujoco_without_a_display_works(tmp_path):
    train_small(tmp_path / "run", {"id": "InvertedPendulum-v5", "kwargs": {"max_episode_steps": 2}}, **ALONE)
    headless = {key: value for key, value in os.environ.items() if "DISPLAY" not in key and key != "MUJOCO_GL"}
    command = ["evaluate", "run", "--episodes", 1, "--video", "a.gif"]
    name, value = re.search(r"`(MUJOCO_GL)=(\w+) ", run_command(*command, cwd=tmp_path, env=headless).stderr).groups()
    assert run_command(*command, cwd=tmp_path, env=headless | {name: value}).returncode == 0
    assert imageio.imread(tmp_path / "a.gif").std() > 0
