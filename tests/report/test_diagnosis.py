"""A run that went wrong says so, and one that went well does not."""

import json
import os
import subprocess
import sys

import pytest

import evopuffer
from evopuffer.cli.main import main

from helpers import FIXED_SHAPES, ROOT, read_rows, run_command, small_config, train_small, write_config

ALONE = {"population": {"size": 1}, "fitness": {"score_episodes": 50}}


@pytest.mark.parametrize(
    ("env", "sections", "sentence"),
    [
        ("hint_envs:Hint", ALONE, None),
        ("hint_envs:Hint", {}, None),
        ({"id": "hint_envs:Hint", "kwargs": {"reward": 0}}, ALONE, "every reward in training was 0"),
        ({"id": "hint_envs:Lottery", "num_envs": 16}, ALONE, "not clearly better than the run's first episodes"),
        ("hint_envs:Hint", {"train": {"total_steps": 3000}}, "the budget was too small to search"),
    ],
)
def test_a_run_ends_with_the_diagnosis_that_is_due(tmp_path, capsys, env, sections, sentence):
    evopuffer.train(small_config(tmp_path, env, evolution=FIXED_SHAPES, **sections))
    diagnosis = json.loads((tmp_path / "summary.json").read_text())["diagnosis"]
    assert [sentence in line for line in diagnosis] == ([True] if sentence else [])
    assert capsys.readouterr().err.endswith("".join(f"warning: {line}\n" for line in diagnosis))


def test_a_winner_that_was_not_the_fittest_is_explained(tmp_path, capsys):
    explained = set()
    for seed in range(4):
        sections = {"evolution": {"strategy": "random_search"}, "train": {"total_steps": 4000, "seed": seed}}
        result = evopuffer.train(small_config(tmp_path / str(seed), "CartPole-v1", **sections))
        summary = json.loads((result.run_dir / "summary.json").read_text())
        fittest = max(read_rows(result.run_dir / "metrics.jsonl")[-4:], key=lambda row: row["fitness"])["member"]
        is_explained = f"where greedy play by member {fittest} scored" in " ".join(capsys.readouterr().out.split())
        outcome = result.winner, summary["winner_generation"], summary["deterministic"]
        assert is_explained or outcome == (fittest, summary["generations"], True)
        explained.add(is_explained)
    assert True in explained


def test_a_warm_start_says_that_it_is_one(tmp_path, capsys):
    train_small(tmp_path / "old", train={"total_steps": 1000}, **ALONE)
    evopuffer.train(small_config(tmp_path / "new", train={"total_steps": 1000, "warm_start": tmp_path / "old"}))
    assert f"warm start from {tmp_path / 'old'}" in capsys.readouterr().out


def test_a_run_finishes_in_a_folder_with_a_tilde_when_its_output_is_ascii(tmp_path):
    path = write_config(tmp_path / "run.yaml", small_config("~run1", train={"total_steps": 1000}, **ALONE))
    done = run_command("train", "--config", path, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "~run1/summary.json").exists()


def test_a_run_finishes_when_the_reader_of_its_output_has_left(tmp_path):
    path = write_config(tmp_path / "run.yaml", small_config(tmp_path / "run", train={"total_steps": 1000}, **ALONE))
    command = [sys.executable, ROOT / "train_population.py", "--config", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as trainer:
        trainer.stdout.close()
    assert trainer.returncode == 0
    assert (tmp_path / "run/summary.json").exists()


@pytest.mark.parametrize("command", [["plot"], ["evaluate"], ["train", "--resume"]])
def test_a_folders_name_reaches_the_terminal_as_text(tmp_path, capsys, command):
    folder = tmp_path / "a\x1b[31m\nb"
    for _ in ("missing", "finished"):
        main([*command, str(folder)])
        printed = "".join(capsys.readouterr())
        assert printed
        assert not any(part in printed for part in ("\x1b", "\nb/", "\nb'"))
        if not folder.exists():
            train_small(folder, train={"total_steps": 1000}, **ALONE)
