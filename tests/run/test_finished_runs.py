"""Resuming a run that has finished: what is restored, what is refused, and what the user is told."""

import json
import shutil

import numpy as np
import pytest

import evopuffer
from evopuffer import clock
from evopuffer.config.arguments import fresh_copy
from evopuffer.config.changes import for_resumed_run
from evopuffer.config.loading import load_config, load_settings
from evopuffer.errors import ConfigError
from evopuffer.storage.migrations import CHECKPOINT_FORMAT

import hint_envs
from helpers import FIXED_SHAPES, ROOT, checkpoints, train_small


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(tmp_path):
    train = {"keep_checkpoints": 20, "total_steps": 6000}
    return train_small(tmp_path / "run", "hint_envs:Hint", evolution=FIXED_SHAPES, train=train)[0].run_dir


@pytest.fixture
def now(monkeypatch):
    """The run's clock stands still, except while an env sleeps."""
    seconds = [0.0]
    fake = {"perf_counter": lambda: seconds[0], "sleep": lambda more: seconds.__setitem__(0, seconds[0] + more)}
    for module in (clock, hint_envs):
        monkeypatch.setattr(module, "time", type("Time", (), fake))
    monkeypatch.setattr(clock, "compile_seconds", lambda: 0.0)
    return seconds


def test_damaged_files_are_restored_without_training(finished):
    before = contents(finished)
    member = json.loads(before["metrics.jsonl"].splitlines()[-1])["member"]
    shutil.rmtree(finished / "best")
    for name in ("metrics.jsonl", "config.yaml"):
        (finished / name).unlink()
    (finished / f"members/{member}.safetensors").write_bytes(b"damaged")
    evopuffer.resume(finished, quiet=True)
    assert contents(finished) == before


def test_an_old_checkpoint_does_not_replace_the_later_generations(finished):
    for path in checkpoints(finished)[2:]:
        shutil.rmtree(path)
    before = contents(finished)
    with pytest.raises(ConfigError, match="its newest checkpoint is of generation 2"):
        evopuffer.resume(finished, quiet=True)
    assert contents(finished) == before


def test_the_policy_of_another_env_is_not_taken_for_the_earlier_winner(finished, tmp_path, capsys):
    own = (finished / "best/policy.safetensors").read_bytes()
    other = train_small(tmp_path / "other", population={"size": 1}, train={"total_steps": 500})[0].run_dir
    shutil.copy(other / "best/policy.safetensors", finished / "best")
    evopuffer.resume(finished, quiet=True)
    assert "is for other spaces" in capsys.readouterr().err
    assert (finished / "best/policy.safetensors").read_bytes() == own


def test_a_rematch_that_had_no_time_names_the_newer_member(tmp_path, now, capsys):
    env = {"id": "hint_envs:Hint", "kwargs": {"length": 100, "sleep": 0.01}}
    train_small(tmp_path, env, evolution=FIXED_SHAPES, train={"max_seconds": 1, "total_steps": 1e6})
    evopuffer.resume(tmp_path, {"train.max_seconds": 8})
    printed = capsys.readouterr()
    assert "kept because no newer member could be compared with it" in " ".join(printed.out.split())
    assert "no time to compare the earlier winner with member" in printed.err


def test_a_slow_import_is_left_off_the_clock(now):
    run_clock = clock.Clock()
    with run_clock.running():
        now[0] += 1
        with clock.off_the_clock():
            now[0] += 4
    assert run_clock.seconds == pytest.approx(1)


def test_another_env_in_the_same_file_gets_a_warning_and_a_moved_file_none(tmp_path, capsys):
    saved = load_settings({"env": {"id": f"{ROOT}/tests/hint_envs.py:Hint"}})
    for_resumed_run(saved, {("env", "id"): f"{tmp_path}/hint_envs.py:Hint"})
    assert not capsys.readouterr().err
    for_resumed_run(saved, {("env", "id"): f"{ROOT}/tests/hint_envs.py:Lottery"})
    assert "env.id is not the object that the run began with" in capsys.readouterr().err


def test_the_saved_part_of_an_argument_cannot_change_with_its_unsaved_part(capsys):
    saved = load_settings({"env": {"id": "x", "kwargs": {"tables": [np.eye(2), 0.1]}}})
    with pytest.raises(ConfigError, match=r"env\.kwargs\.tables cannot change"):
        for_resumed_run(saved, {("env", "kwargs", "tables"): [np.eye(2), 0.9]})
    for_resumed_run(saved, {("env", "kwargs", "tables"): [[1, 0], 0.1]})
    assert "env.kwargs.tables is not the object" in capsys.readouterr().err


def test_instances_of_two_local_classes_of_one_name_stay_apart():
    def reward(amount):
        class Reward:
            def __call__(self):
                return amount

        return Reward()

    kwargs = fresh_copy(load_config({"env": {"id": "x", "kwargs": {"win": reward(1), "lose": reward(-1)}}}).env.kwargs)
    assert (kwargs["win"](), kwargs["lose"]()) == (1, -1)


def test_an_edit_of_the_config_is_refused_even_if_the_resume_asks_for_it_too(finished):
    path = finished / "config.yaml"
    path.write_text(path.read_text().replace("gamma: 0.99\n", "gamma: 0.5\n"))
    with pytest.raises(ConfigError, match=r"ppo\.gamma cannot change"):
        evopuffer.resume(finished, {"ppo.gamma": 0.5, "train.total_steps": 9000}, quiet=True)


def test_a_damaged_version_number_falls_back_to_the_checkpoint_before(finished, capsys):
    path = checkpoints(finished)[-1] / "state.json"
    path.write_text(path.read_text().replace(f'"format_version": {CHECKPOINT_FORMAT}', '"format_version": 99'))
    assert evopuffer.resume(finished, {"train.total_steps": 9000}, quiet=True).steps > 6000
    assert "falling back" in capsys.readouterr().err
