"""`evopuffer train --seeds`."""

import json
import signal

import numpy as np
import pytest
from scipy import stats

import evopuffer
from evopuffer.cli.main import main
from evopuffer.report.run_log import RunLog
from evopuffer.storage import run_folder
from evopuffer.text import format_number

from helpers import FIXED_SHAPES, read_rows, small_config, train_small, write_config

BRIEF = {"total_steps": 4000}


def test_each_seed_is_an_ordinary_run_and_a_stopped_command_goes_on_to_their_mean(tmp_path, capsys, monkeypatch):
    folder = tmp_path / "seeds"
    config = write_config(tmp_path / "config.yaml", small_config(folder, train=BRIEF))
    command = ["train", "--config", str(config), "--seeds"]
    with monkeypatch.context() as patch:
        patch.setattr(evopuffer, "train", interrupted_on_seed_5)
        assert main([*command, "3,5,4"]) == 130
    finished = (folder / "seed-3/summary.json").read_bytes()
    assert main(["train", "--resume", str(folder)]) == 0
    assert (folder / "seed-3/summary.json").read_bytes() == finished
    assert read_rows(folder / "seed-5/metrics.jsonl") == train_small(tmp_path / "alone", train=BRIEF | {"seed": 5})[1]

    assert main([*command, "3, 6"]) == 0
    scores = [json.loads((folder / f"seed-{seed}/summary.json").read_text())["score"] for seed in (3, 5, 4, 6)]
    low, high = stats.t.interval(0.95, 3, np.mean(scores), stats.sem(scores))
    stored = json.loads((folder / "seeds.json").read_text())
    assert (stored["scores"], stored["interval"]) == (scores, pytest.approx([low, high]))
    shown = f"{format_number(np.mean(scores))} ({format_number(low)} to {format_number(high)})"
    assert shown in capsys.readouterr().out
    assert shown in (folder / "plots/report.html").read_text()

    for arguments, message in (
        ([*command, "7", "--ppo.gamma", "0.5"], "have ppo.gamma 0.99, and not 0.5"),
        ([*command, "7", "--train.seed", "1"], "either --seeds or --train.seed"),
        (["evaluate", str(folder)], "holds a run for each seed"),
    ):
        assert main(arguments) == 2
        assert message in capsys.readouterr().err


def interrupted_on_seed_5(config, train=evopuffer.train):
    if config.train.seed == 5:
        raise KeyboardInterrupt
    return train(config)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Return a function that runs `--seeds` into tmp_path / "seeds", briefly and without the report."""
    monkeypatch.setattr(evopuffer, "plot", lambda folder: evopuffer.Plots(folder, {}))

    def run(seeds, env="native/cartpole", **sections):
        config = small_config(tmp_path / "seeds", env, train=BRIEF, evolution=FIXED_SHAPES, **sections)
        return main(["train", "--config", str(write_config(tmp_path / "config.yaml", config)), "--seeds", seeds])

    return run


def signal_as_a_run_finishes(patch):
    on_finish = RunLog.on_finish
    patch.setattr(RunLog, "on_finish", lambda *given: (on_finish(*given), signal.raise_signal(signal.SIGINT)))


def test_an_extension_that_is_stopped_as_a_seed_finishes_reaches_every_seed(command, tmp_path, monkeypatch):
    folder = tmp_path / "seeds"

    def steps():
        return [json.loads((folder / f"seed-{seed}/summary.json").read_text())["steps"] for seed in (0, 1)]

    assert command("0,1") == 0
    with monkeypatch.context() as patch:
        signal_as_a_run_finishes(patch)
        assert main(["train", "--resume", str(folder), "--train.total_steps", "8000"]) == 130
    assert steps()[0] > 4000 >= steps()[1]
    assert "mean" not in json.loads((folder / "seeds.json").read_text())
    assert main(["train", "--resume", str(folder), "--train.checkpoint_every", "2"]) == 0
    assert min(steps()) > 4000
    assert json.loads((folder / "seeds.json").read_text())["mean"] is not None

    evopuffer.resume(folder / "seed-1", {"train.total_steps": 10_000}, quiet=True)
    assert main(["train", "--resume", str(folder)]) == 0
    stored = json.loads((folder / "seeds.json").read_text())
    assert (stored["mean"], [group["mean"] for group in stored["groups"]]) == (None, stored["scores"])


def test_seeds_that_end_on_different_stages_get_no_common_mean(command, tmp_path, monkeypatch, capsys):
    # Only the last seed runs on an env that pays enough to pass the gate.
    curriculum = {"parameter": "length", "threshold": 50, "stages": [{"value": 10}, {"value": 20}]}
    for seeds, bonus in (("0,1", 0.0), ("2", 10.0)):
        monkeypatch.setattr("hint_envs.Hint.__init__.__defaults__", (10, 1.0, 0.0, 0.0, 1.0, bonus, 0.0))
        assert command(seeds, "hint_envs:Hint", curriculum=curriculum) == 0
    stored = json.loads((tmp_path / "seeds/seeds.json").read_text())
    assert (stored["stages"], stored["mean"], stored["interval"]) == ([0, 0, 1], None, None)
    assert [group["mean"] for group in stored["groups"]] == [np.mean(stored["scores"][:2]), stored["scores"][2]]
    assert "mean over 3 seeds" not in capsys.readouterr().out


def test_a_second_command_on_a_live_folder_changes_nothing(command, tmp_path, capsys):
    assert command("0") == 0
    before = (tmp_path / "seeds/seeds.json").read_bytes()
    with run_folder.hold(tmp_path / "seeds"):
        assert command("1") == 2
    assert "in use by another trainer" in capsys.readouterr().err
    assert (tmp_path / "seeds/seeds.json").read_bytes() == before


@pytest.mark.parametrize("seeds", ["", "a,b", "-1", "0.5", ",".join(map(str, range(101)))])
def test_what_is_no_list_of_seeds_is_refused(seeds, capsys):
    with pytest.raises(SystemExit):
        main(["train", "CartPole-v1", f"--seeds={seeds}"])
    assert "whole numbers, such as 0,1,2" in capsys.readouterr().err


def test_seeds_share_the_defaults_that_the_first_has_measured(tmp_path):
    command = ["train", "native/cartpole", "--train.max_seconds", "2", "--evolution.architecture.rate", "0"]
    for seeds in ("0", "0,1"):
        assert main([*command, "--train.run_dir", str(tmp_path), "--seeds", seeds]) == 0
    (group,) = json.loads((tmp_path / "seeds.json").read_text())["groups"]
    assert group["seeds"] == [0, 1]
