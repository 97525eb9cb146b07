"""The manual's examples, run as written but for their budgets, with checks of what they print and make."""

import json
import re
import shlex
import shutil
import statistics
import sys
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import imageio.v2 as imageio
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box

import evopuffer.runner
from evopuffer.cli.main import main
from evopuffer.config.changes import by_key_path, with_absolute_paths
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.yaml_reader import read_text
from evopuffer.storage.stored_run import stored_config

from helpers import ROOT, read_rows, train_small

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_RUN = ROOT / "docs/first_run.md"
BRIEF = {
    "population.size": 2,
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
RUNS = {"starting.md": "Pendulum-v1", "multi_agent.md": "game_envs:Comings"}


def examples(page):
    """Return a page's code blocks, without the shell blocks in which `run_line` would find nothing to run."""
    blocks = re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    command = re.compile(rf"{TRAIN_ALIASES}|^\s*(evopuffer|cp) ", re.MULTILINE)
    return [(language, text) for language, text in blocks if language != "sh" or command.search(text)]


def briefly(typed):
    changes = BRIEF | ({"population.size": 1} if typed.q_critic.alone else {})
    return with_absolute_paths(load_config(typed, by_key_path(changes)))


def run_line(line, capsys):
    """Run a command and check what it made. Launchers have their own tests, and `scripts/` is what runs these."""
    line = re.sub(TRAIN_ALIASES, "evopuffer train", line.replace("<your run>", "example"))
    program, *arguments = shlex.split(re.sub(r"total_steps 5e6", "total_steps 1500", line), comments=True) or [""]
    if program == "cp":
        shutil.copy(ROOT / arguments[0], arguments[1])
    if program != "evopuffer":
        return ""
    capsys.readouterr()
    assert main(arguments) == 0, line
    printed = capsys.readouterr().out
    words = [part for word in arguments for part in word.split("=")]
    flags = {word[2:].replace("-", "_"): value for word, value in pairwise([*words, ""]) if word.startswith("--")}
    COMMAND_CHECKS[arguments[0]](arguments[1], flags, printed)
    return printed


def assert_holds(settings, wanted):
    """Every number and word that was typed has to be among the settings, in its place."""
    if isinstance(wanted, dict) and isinstance(settings, dict):
        for key, value in wanted.items():
            assert_holds(settings[key], value)
    elif isinstance(wanted, list) and isinstance(settings, list):
        for pair in zip(settings, wanted, strict=True):
            assert_holds(*pair)
    elif isinstance(wanted, int | float) and isinstance(settings, int | float):
        assert settings == wanted
    else:
        assert set(re.findall(r"\w+", str(wanted))) <= set(re.findall(r"\w+", str(settings)))


def check_train(env_id, flags, printed):
    if "has already finished" in printed:
        assert "train.total_steps" not in flags
        return
    folder = Path(re.findall(r"^writing to (.*)", printed, re.MULTILINE)[-1])
    summary, settings = json.loads((folder / "summary.json").read_text()), stored_config(folder).model_dump(mode="json")
    assert summary["generations"] == len(read_rows(folder / "generations.jsonl"))
    assert 0.5 < summary["steps"] / settings["train"]["total_steps"] <= 1
    shown = re.findall(r"member (\d+) [^\n]*? (-?[\d,.]+) (?:±\S+ )?over", printed)[-1]
    assert (int(shown[0]), float(shown[1].replace(",", ""))) == pytest.approx(
        (summary["winner"], summary["score"]), 1e-3
    )
    typed = {key: value for key, value in flags.items() if "." in key and (key not in BRIEF or "resume" in flags)}
    for key, text in (typed | ({} if env_id.startswith("--") else {"env.id": env_id})).items():
        assert_holds(reduce(getitem, key.split("."), settings), read_text(text, key).data)


def check_evaluate(folder, flags, printed):
    episodes = int(flags.get("episodes", 100))
    if "json" in flags:
        result = json.loads(printed)
        assert (len(result["returns"]), result["mean"]) == (episodes, pytest.approx(np.mean(result["returns"])))
        return
    means = re.findall(rf"mean return (\S+) .*over {episodes} fresh.*\n.*\n.*worst (\S+), best (\S+)", printed)
    assert len(means) == (len(stored_config(Path(folder)).curriculum.resolved_stages()) if "stage" in flags else 1)
    for mean, worst, best in ([float(text.replace(",", "")) for text in row] for row in means):
        assert worst <= mean <= best
    if "video" in flags:
        assert imageio.get_reader(flags["video"]).get_data(0).std() > 0
    if "dataset" in flags:
        returns = [episode.rewards.sum() for episode in minari.load_dataset(flags["dataset"]).iterate_episodes()]
        assert (len(returns), np.mean(returns)) == (episodes, pytest.approx(mean))


def check_export(folder, flags, printed):
    policy = evopuffer.load_policy(folder)
    space = policy.make_env().observation_space
    space.seed(0)
    if flags["format"] == "agilerl":
        from agilerl.algorithms import PPO

        assert PPO.load(flags["out"]).observation_space == space
        return
    session = onnxruntime.InferenceSession(flags["out"])
    for observation in (space.sample() for _ in range(20)):
        leaves = {f"observation.{k}": v for k, v in observation.items()} if isinstance(observation, dict) else None
        inputs = {name: np.array([value]) for name, value in (leaves or {"observation": observation}).items()}
        action = session.run(None, inputs)[0][0]
        # Whether a run's winner samples can depend on how the processor rounds.
        if policy.deterministic:
            assert action == policy.act(observation)
        else:
            batch = {key: np.array([value]) for key, value in observation.items()} if leaves else observation[None]
            assert policy.probabilities(batch)[0, action] > 1e-5


def check_plot(folder, flags, printed):
    report = Path(re.match(r"report: (.*)", printed)[1])
    assert Path(folder).name in report.read_text(encoding="utf-8")
    for name in printed.splitlines()[1].partition(": ")[2].split(", "):
        assert imageio.imread(report.with_name(f"{name}.png")).std() > 0


def check_check(env_id, flags, printed):
    assert float(re.search(r"serial +([\d,]+)", printed)[1].replace(",", "")) > 0
    assert "error" not in printed


COMMAND_CHECKS = {"train": check_train, "evaluate": check_evaluate, "export": check_export}
COMMAND_CHECKS |= {"plot": check_plot, "check": check_check}


def winners_action(observation):
    return evopuffer.load_policy("runs/example").act(observation)


def has_trained_a_run(names):
    return 0 < names["result"].steps == json.loads((names["result"].run_dir / "summary.json").read_text())["steps"]


# Each Python example is known by a piece of its text, and has to leave these results.
PYTHON_CHECKS = {
    "action = policy.act(": lambda names: names["action"] == winners_action(names["observation"]),
    "evopuffer.plot(": lambda names: has_trained_a_run(names) and names["ended"] and names["figure"].axes[0].lines,
    "trainer.collect()": lambda names: has_trained_a_run(names) and names["generation"].steps == names["result"].steps,
    "class Thrifty": lambda names: names["Thrifty"]().fitness(SimpleNamespace(fitness=9, genes={"epochs": 2})) == 7,
    "np.zeros((5, 4)": lambda names: names["actions"].tolist() == [winners_action(np.zeros(4, np.float32))] * 5,
    "def first_free": lambda names: names["first_free"](None, np.array([0, 0, 1, 1])) == 2,
    "while env.agents": lambda names: all(
        names["terminations"][a] or names["truncations"][a] for a in names["actions"]
    ),
    "class Encoder": lambda names: names["Encoder"](Box(0, 1, (3, 20, 20)))(torch.ones(2, 3, 20, 20)).shape == (2, 128),
    "small_actions": lambda names: names["small_actions"](SimpleNamespace(outputs=torch.full((1, 4), 5.0))) == 1,
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != FIRST_RUN], ids=lambda page: page.name
)
def test_the_examples_of_a_page_do_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MINARI_DATASETS_PATH": tmp_path, "SDL_VIDEODRIVER": "dummy", "WANDB_MODE": "offline"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(evopuffer.runner, "with_absolute_paths", briefly)
    (tmp_path / "my_game.py").write_text(MY_GAME)
    (tmp_path / "my_env.py").write_text(MY_ENV)
    needs_a_run = any(language != "yaml" for language, _ in examples(page))
    for name in ["other"] * ("runs/other" in page.read_text()) + ["example"] * needs_a_run:
        evopuffer.train(
            {"env": {"id": RUNS.get(page.name, "CartPole-v1")}, "train": {"run_dir": f"runs/{name}"}}, quiet=True
        )
    for language, text in examples(page):
        if language == "yaml":
            typed = read_text(text, page.name).data
            assert_holds(load_settings({"env": {"id": "CartPole-v1"}} | typed).model_dump(mode="json"), typed)
        elif language == "python":
            names = {"policy": evopuffer.load_policy("runs/example")}
            exec(text.replace("<your run>", "example"), names)
            (check,) = [check for piece, check in PYTHON_CHECKS.items() if piece in text]
            assert check(names), text
        else:
            with mock.patch("sys.path", list(sys.path)):
                for line in text.replace("\\\n", "").splitlines():
                    run_line(line, capsys)


def test_the_first_run_as_written_ends_ahead_of_the_shops_rule(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("evopuffer.run.cluster.usable_cores", lambda: {0})
    printed = ""
    for language, text in examples(FIRST_RUN):
        if language == "python":
            exec(text, {})
        for line in text.splitlines() if language == "sh" else ():
            printed += run_line(line, capsys)
    assert "return is higher than the baseline's" in printed
    thursday = {"stock": np.float32([12]), "on_order": np.float32([0]), "weekday": 3}
    assert capsys.readouterr().out == f"order {evopuffer.load_policy('runs/shop').act(thursday)} cases\n"


def test_the_clone_of_the_shops_rule_starts_at_its_cost_and_ends_below_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, text = examples(ROOT / "docs/starting.md")[0]
    # Threads and workers change no result, and would only wait for the cores that other tests are using.
    alone = {"train.run_dir": "runs/shop", "train.threads": 1, "env.workers": 0}
    evopuffer.train(load_config(read_text(text, "starting.md").data, by_key_path(alone)), quiet=True)
    result = evopuffer.evaluate("runs/shop", baseline="envs/examples/inventory.py:reorder_rule")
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
    assert fields - set(re.findall(r"`(\w+)`", (ROOT / "docs/formats.md").read_text())) == set()


def test_every_link_between_pages_leads_to_a_page_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
