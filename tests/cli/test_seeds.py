"""`evopuffer train --seeds`."""

import json

import numpy as np
import pytest
from scipy import stats

import evopuffer
from evopuffer.cli.main import main
from evopuffer.text import format_number

from helpers import read_rows, small_config, train_small, write_config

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


@pytest.mark.parametrize("seeds", ["", "a,b", "-1", "0.5", ",".join(map(str, range(101)))])
def test_what_is_no_list_of_seeds_is_refused(seeds, capsys):
    with pytest.raises(SystemExit):
        main(["train", "CartPole-v1", f"--seeds={seeds}"])
    assert "whole numbers, such as 0,1,2" in capsys.readouterr().err
