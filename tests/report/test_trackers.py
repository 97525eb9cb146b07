"""The real clients of TensorBoard and, offline, of Weights & Biases."""

import json
import multiprocessing
import os
import re
import struct
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as PluginAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import evopuffer
from evopuffer.errors import ConfigError

from helpers import (
    FIXED_SHAPES,
    in_a_terminal,
    needs_posix,
    read_rows,
    read_terminal,
    small_config,
    train_small,
    wait_until,
    write_config,
)

KEY = "0123456789abcdef" * 2 + "deadbeef"
BLOCK, HEADER = 32_768, 7


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "API_KEY": KEY, "ERROR_REPORTING": "false"}
    for name, value in (
        settings | {f"{kind}_DIR": tmp_path / "wandb-home" for kind in ("CONFIG", "CACHE", "DATA")}
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))


def wandb_records(path):
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and whether it is the last."""
    content, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + HEADER :][:length], at + HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_both_get_every_generation_once_under_one_id_across_a_resume(tmp_path):
    folder = tmp_path / "run"
    train_small(folder, log={"trackers": "wandb, TensorBoard", "timeout": 300}, evolution=FIXED_SHAPES)
    result = evopuffer.resume(folder, {"train.total_steps": 14_000}, quiet=True)
    own = [
        (row["steps"], row["fitness"]) for row in read_rows(folder / "metrics.jsonl") if row["member"] == result.winner
    ]

    board = EventAccumulator(str(folder / "trackers/tensorboard/evopuffer")).Reload()
    logged = board.Scalars(f"member_{result.winner}/fitness")
    assert [(event.step, event.value) for event in logged] == [
        (steps, pytest.approx(fitness)) for steps, fitness in own
    ]
    assert board.Scalars("winner/score")[-1].value == pytest.approx(result.score)
    assert {"plots/fitness", "plots/family"} <= set(board.Tags()["images"])
    assert b"native/cartpole" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]

    files = sorted(folder.glob("trackers/wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    assert (len(files), len({record.run.run_id for record in records if record.HasField("run")})) == (2, 1)
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert [(row["steps"], row[f"member_{result.winner}/fitness"]) for row in rows if "population/best" in row] == own
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "steps" for record in records)
    assert any("plots/genes" in row for row in rows)
    assert any(entry.path == "policy.safetensors" for record in records for entry in record.artifact.manifest.contents)
    assert not [path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_crash_shows_as_one_and_its_resume_replaces_what_was_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-the-variable")
    monkeypatch.setattr("evopuffer.report.trackers._SHUTDOWN_SECONDS", 300)
    folder = tmp_path / "run"
    log, train = {"trackers": "wandb, tensorboard", "timeout": 300}, {"checkpoint_every": 2}

    class Crash(evopuffer.Callback):
        def on_generation(self, generation, trainer):
            if generation.number == 3:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        evopuffer.train(small_config(folder, log=log, train=train, evolution=FIXED_SHAPES), callbacks=[Crash()])
    monkeypatch.delenv("WANDB_PROJECT")
    evopuffer.resume(folder, quiet=True)

    files = sorted(folder.glob("trackers/wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert {record.run.project for record in records if record.HasField("run")} == {"from-the-variable"}
    board = PluginAccumulator(str(folder / "trackers/tensorboard/evopuffer"), {"tensors": 0}).Reload()
    steps = [row["steps"] for row in read_rows(folder / "generations.jsonl")]
    assert [event.step for event in board.Tensors("population/best")] == steps


@pytest.mark.parametrize(
    ("code", "warning"),
    [
        (
            "import os; raise OSError('refused ' + os.environ['WANDB_API_KEY'])",
            "failed, .* OSError: refused \\$WANDB_API_KEY",
        ),
        ("import time; time.sleep(600)", "has not caught up"),
    ],
)
def test_a_tracker_that_fails_or_stalls_costs_a_warning_and_nothing_more(tmp_path, monkeypatch, capsys, code, warning):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/wandb.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path / "site")
    _, metrics = train_small(tmp_path / "run", log={"trackers": ["wandb"], "timeout": 1 if "sleep" in code else 300})
    assert metrics == train_small(tmp_path / "alone")[1]
    assert re.search(f"warning: the tracker wandb {warning}", capsys.readouterr().err)
    assert json.loads((tmp_path / "run/trackers/wandb.json").read_text())["generations"] == 0


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ({"trackers": ["swanlab"]}, "swanlab, which is not installed; run: pip install swanlab"),
        ({"options": {"mlflow": {"uris": [f"https://me:{KEY}@localhost"]}}}, "would be saved with the run"),
        ({"trackers": ["neptune"]}, "should be 'wandb', 'tensorboard'"),
        ({"options": {"wandb": {"settings": {"api_key": KEY}}}}, "'api_key' would be saved with the run"),
    ],
)
def test_a_missing_tracker_or_a_key_in_the_config_is_refused_at_the_start(tmp_path, log, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        evopuffer.train(small_config(tmp_path / "run", log=log))
    assert KEY not in str(refusal.value)
    assert not (tmp_path / "run").exists()


@needs_posix
def test_wandb_asks_for_a_key_in_a_terminal_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:1", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    config = write_config(tmp_path / "config.yaml", small_config(tmp_path / "run", log={"trackers": ["wandb"]}))
    with in_a_terminal("-m", "evopuffer", "train", "--config", config) as (_, terminal):
        read_terminal(terminal, until=b"choice")
        os.write(terminal, b"2\n")
        read_terminal(terminal, until=b"hit enter")
        assert not (tmp_path / "run").exists()
        os.write(terminal, f"{KEY}\n".encode())
        wait_until((tmp_path / "netrc").exists, seconds=60)
    assert KEY in (tmp_path / "netrc").read_text()


# This stands in for W&B's client, which needs its server to give a URL.
ONLINE_CLIENT = """
from unittest.mock import MagicMock
config = MagicMock()
def init(**options):
    return MagicMock(offline=False, url="https://localhost/runs/" + options["id"])
"""


def test_the_url_of_a_run_is_shown_while_it_trains(tmp_path, monkeypatch, capsys):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/wandb.py").write_text(ONLINE_CLIENT)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setattr("sys.stdin", None)
    state = tmp_path / "run/trackers/wandb.json"
    with evopuffer.Trainer(small_config(tmp_path / "run", log={"trackers": ["wandb"]})) as trainer:
        wait_until(lambda: "url" in state.read_text())
        next(trainer.generations())
        assert f"wandb: https://localhost/runs/{json.loads(state.read_text())['id']}\n" in capsys.readouterr().out


@needs_posix
def test_a_tracker_finishes_although_a_forked_process_holds_its_pipe(tmp_path, capsys):
    with evopuffer.Trainer(small_config(tmp_path, log={"trackers": ["tensorboard"], "timeout": 120})) as trainer:
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)).start()
        next(trainer.generations())
        result = trainer.finish()
    child.kill()
    child.join()
    board = EventAccumulator(str(tmp_path / "trackers/tensorboard/evopuffer")).Reload()
    assert board.Scalars("winner/score")[-1].value == pytest.approx(result.score)
    assert "has not caught up" not in capsys.readouterr().err
