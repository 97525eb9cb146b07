"""The manual's examples, run as written but for their budgets."""

import json
import re
import shlex
import shutil
import statistics
import sys
from unittest import mock

import pytest

import evopuffer.runner
from evopuffer.cli.main import main
from evopuffer.config.loading import load_config
from evopuffer.config.yaml_reader import read_text
from evopuffer.native import Parameter

from helpers import ROOT, read_rows, train_small

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BRIEF = {
    "population.size": 2,
    "population.final_size": 2,
    "env.num_envs": 2,
    "env.workers": 0,
    "train.total_steps": 700,
    "train.threads": 1,
}
BRIEF |= {
    "fitness.max_episode_steps": 8,
    "fitness.score_episodes": 2,
    "evolution.architecture.rate": 0,
    "log.timeout": 0.01,
}
# The examples take these files for granted.
MY_ENV = "from gymnasium.envs.classic_control import CartPoleEnv\n\n\nclass MyEnv(CartPoleEnv):\n    pass\n"
MY_GAME = "from game_envs import Comings as MyGame\n"
TRAIN_ALIASES = r"^(python train_population\.py|scripts/train\.sh)"
RUNS = {"resuming.md": "Pendulum-v1", "multi_agent.md": "game_envs:Comings"}


def examples(page):
    """Return a page's code blocks, without the shell blocks in which `run_line` would find nothing to run."""
    blocks = re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    command = re.compile(rf"{TRAIN_ALIASES}|^\s*(evopuffer|cp) ", re.MULTILINE)
    return [(language, text) for language, text in blocks if language != "sh" or command.search(text)]


def briefly(config, processes, resolve=evopuffer.runner.for_new_run):
    return load_config(resolve(config, processes), {tuple(key.split(".")): value for key, value in BRIEF.items()})


def run_line(line):
    """Launchers have tests of their own in test_processes.py, and `scripts/` is what runs these tests."""
    line = re.sub(TRAIN_ALIASES, "evopuffer train", line.replace("<your run>", "example"))
    program, *arguments = shlex.split(re.sub(r"total_steps 5e6", "total_steps 1500", line), comments=True) or [""]
    if program == "cp":
        shutil.copy(ROOT / arguments[0], arguments[1])
    elif program == "evopuffer":
        assert main(arguments) == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MINARI_DATASETS_PATH": tmp_path, "SDL_VIDEODRIVER": "dummy", "WANDB_MODE": "offline"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(evopuffer.runner, "for_new_run", briefly)
    (tmp_path / "my_game.py").write_text(MY_GAME)
    (tmp_path / "my_env.py").write_text(MY_ENV)
    for name in ("other", "example"):
        evopuffer.train(
            {"env": {"id": RUNS.get(page.name, "CartPole-v1")}, "train": {"run_dir": f"runs/{name}"}}, quiet=True
        )
    for language, text in examples(page):
        if language == "yaml":
            load_config({"env": {"id": "CartPole-v1"}} | read_text(text, page.name).data)
        elif language == "python":
            names = {"policy": evopuffer.load_policy("runs/example"), "Parameter": Parameter}
            exec(text.replace("<your run>", "example"), names)
        else:
            with mock.patch("sys.path", list(sys.path)):
                for line in text.replace("\\\n", "").splitlines():
                    run_line(line)


def test_the_tutorial_as_written_starts_at_its_rule_and_ends_ahead_of_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for language, text in examples(TUTORIAL):
        if language == "yaml":
            (tmp_path / "inventory.yaml").write_text(text)
        elif language == "python":
            exec(text, {})
        for line in text.splitlines() if language == "sh" else ():
            run_line(line)
    assert re.search(r"return is higher than the baseline's\n.*order \d+ cases", capsys.readouterr().out, re.DOTALL)
    result = evopuffer.evaluate("runs/shop", baseline="inventory.py:reorder_rule")
    rule, costs = result.baseline.info["cost"], {}
    for row in read_rows("runs/shop/metrics.jsonl"):
        costs.setdefault(row["generation"], []).append(row["fitness"])
    assert statistics.fmean(costs[1]) == pytest.approx(rule, rel=0.05)
    assert max(map(statistics.median, costs.values())) < 1.1 * rule
    assert result.difference.info_intervals["cost"][1] < 0


def test_every_field_of_the_logs_is_explained(tmp_path):
    evolution = {"noise_gate": 0, "architecture": {"rate": 0}, "weights": {"noise": 0.1}}
    train_small(tmp_path, "game_envs:Signal", evolution=evolution, train={"total_steps": 4000})
    rows = [read_rows(tmp_path / f"{name}.jsonl")[0] for name in ("metrics", "generations", "lineage")]
    fields = {name for row in (*rows, json.loads((tmp_path / "summary.json").read_text())) for name in row}
    assert fields - set(re.findall(r"`(\w+)`", (ROOT / "docs/runs.md").read_text())) == set()


def test_every_link_between_pages_leads_to_a_page_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
