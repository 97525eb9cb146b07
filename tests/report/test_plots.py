"""`evopuffer plot`, its report, and the live view."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pyte
import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.report.record import RunRecord

from helpers import ROOT, in_a_terminal, needs_posix, read_rows, read_terminal, small_config, write_config

EAGER = {"noise_gate": 0, "generations": 10, "architecture": {"rate": 0}}
NASTY = "<script>alert(1)<$x^$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The first two differ only in their seed. The third has the first's seed, and other `ppo.epochs`."""
    folder = tmp_path_factory.mktemp("runs")
    names = {"a": NASTY, "b": "b", "c": "c"}
    return tuple(shutil.copytree(ROOT / "tests/report/stored" / old, folder / new) for old, new in names.items())


def test_the_winners_line_follows_its_ancestors_and_a_childs_life_starts_on_its_parent():
    metrics = [{"generation": generation, "member": member} for generation in (1, 2, 3) for member in (0, 1, 2)]
    births = [{"generation": 2, "member": 1, "parent": 0}, {"generation": 3, "member": 2, "parent": 1}]
    run = RunRecord(None, None, metrics, [], births, {"winner": 2})
    assert [row["member"] for row in run.best_lineage()] == [0, 1, 2]
    histories = [[(row["generation"], row["member"]) for row in history] for history in run.member_histories()]
    assert histories == [
        [(1, 0), (2, 0), (3, 0)],
        [(1, 1)],
        [(1, 2), (2, 2)],
        [(1, 0), (2, 1), (3, 1)],
        [(2, 1), (3, 2)],
    ]


def test_a_run_gets_every_figure_and_a_report_in_which_names_stay_text(runs):
    plots = evopuffer.plot(runs[0])
    assert list(plots.figures) == ["fitness", "family", "genes", "size", "training"]
    for name in plots.figures:
        assert (runs[0] / f"plots/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"<svg" in (runs[0] / f"plots/{name}.svg").read_bytes()
    summary = json.loads((runs[0] / "summary.json").read_text())
    (rates,) = (axes for axes in plots.figures["genes"].axes if axes.get_title() == "learning_rate")
    assert rates.lines[1].get_ydata()[-1] == summary["settings"]["ppo"]["learning_rate"][0]

    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(plots.report.read_text())
    assert NASTY in texts
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:15] for _, attributes in tags if "src" in attributes] == ["data:image/png;"] * 5


@pytest.mark.parametrize("by", ["steps", "seconds"])
def test_runs_that_differ_only_in_their_seed_make_one_band(runs, tmp_path, by):
    figure = evopuffer.plot(runs, tmp_path, by=by).figures["comparison"]
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == [f"{NASTY} and 1 more: ppo.epochs 2", "c: ppo.epochs 3"]
    finals = []
    for run in runs:
        metrics = read_rows(run / "metrics.jsonl")
        finals.append(max(row["fitness"] for row in metrics if row["generation"] == metrics[-1]["generation"]))
    (pair, alone), last = figure.axes[0].lines, read_rows(runs[2] / "generations.jsonl")[-1]
    assert pair.get_ydata()[-1] == pytest.approx(np.mean(finals[:2]))
    assert alone.get_xydata()[-1].tolist() == [last[by], finals[2]]


def test_a_run_in_mid_write_is_drawn_up_to_its_last_whole_generation(runs, tmp_path, capsys):
    folder = shutil.copytree(runs[1], tmp_path / "run")
    # The stored run has no checkpoint to vouch for its rows, so they are read as they are.
    (folder / "summary.json").unlink()
    lines = (folder / "generations.jsonl").read_text().splitlines(keepends=True)
    (folder / "generations.jsonl").write_text("".join(lines[:3]) + lines[3][:20])
    assert main(["plot", str(folder)]) == 0
    assert "generations.jsonl is half written" in capsys.readouterr().err
    run = RunRecord.read(folder)
    assert (run.metrics[-1]["generation"], run.summary) == (3, None)
    assert "unfinished" in (folder / "plots/report.html").read_text()

    for text, message in (("", "has not finished a generation"), ("{]\n", "generations.jsonl is damaged at line 1")):
        (folder / "generations.jsonl").write_text(text)
        assert main(["plot", str(folder)]) == 1
        assert message in capsys.readouterr().err
    assert main(["plot", str(tmp_path)]) == 2
    assert "is not a run folder" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_report_with_no_script_in_it(runs, tmp_path):
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"
    )
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.check_output([*command, evopuffer.plot(runs[0]).report.as_uri()], text=True, timeout=120)
    assert (page.count("<img "), page.count("<script")) == (5, 0)
    assert "&lt;script&gt;alert(1)" in page


@needs_posix
def test_the_live_view_fits_a_small_terminal_and_names_stay_text(tmp_path):
    curriculum = {"parameter": "difficulty", "stages": [{"value": 2, "threshold": 0.1}, {"value": 3}]}
    sections = {"population": {"size": 32}, "evolution": EAGER, "train": {"total_steps": 100_000}}
    env = {"id": "native/maze", "kwargs": {"max_episode_steps": 10}}
    path = write_config(
        tmp_path / "config.yaml", small_config("[/red]:smile:\x1b[31m", env, curriculum=curriculum, **sections)
    )
    with in_a_terminal(ROOT / "train_population.py", "--config", path, cwd=tmp_path) as (run, terminal):
        output = read_terminal(terminal)
        assert run.wait() == 0
    assert re.search(rb"of 100,000 steps +[\d,]+/s +\d:\d\d:\d\d left", output)
    screen = pyte.HistoryScreen(80, 24, history=1000)
    pyte.ByteStream(screen).feed(output)
    text = "\n".join(["".join(line[x].data for x in range(80)) for line in screen.history.top] + screen.display)
    # A view that was too tall or too wide would have left parts of itself behind as it was redrawn.
    assert text.count("best fitness in generations") == text.count(" more   ") == 1
    assert all(part in text for part in ("stage 1 of 0-1: difficulty 3", "█", "gamma", " in generation "))
    assert r"writing to [/red]:smile:\x1b[31m" in text
