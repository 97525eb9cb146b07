"""The command line, as a user types it."""

import ctypes.util
import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config, load_settings
from evopuffer.envs.importing import Reference
from evopuffer.storage.stored_run import stored_config

from helpers import ROOT, play, play_game, read_rows, run_command, with_path


def test_the_main_job_on_part_of_its_budget_evolves_and_leaves_a_good_policy_and_a_plot(tmp_path):
    command = [sys.executable, ROOT / "train_population.py", "--config", "ppo.yaml", "--train.total_steps", "2.5e5"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert play(evopuffer.load_policy(folder), 100).mean() >= -90
    assert {row["members"] for row in read_rows(folder / "generations.jsonl")} == {4}
    kinds = {change["kind"] for birth in read_rows(folder / "lineage.jsonl") for change in birth["mutations"]}
    assert kinds >= {"hyperparameter", "architecture"}
    assert (folder / "fitness.png").read_bytes().startswith(b"\x89PNG")

    assert printed.stderr == ""
    assert "\x1b" not in printed.stdout
    assert printed.stdout.count("\ngeneration ") == json.loads((folder / "summary.json").read_text())["generations"]
    assert max(len(line) for line in printed.stdout.splitlines()) <= 80


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_every_bundled_config_runs_through_a_mutation_and_a_resume(tmp_path, config):
    if config == "coinrun.yaml" and not ctypes.util.find_library("Qt5Gui"):
        pytest.skip("Procgen needs the system's Qt 5")
    brief = {"env.num_envs": 2, "env.workers": 0, "ppo.horizon": 8, "ppo.epochs": 1, "evolution.generations": 3}
    brief |= {"fitness.max_episode_steps": 4, "fitness.min_episodes": 1, "fitness.pick_episodes": 1}
    brief |= {"fitness.score_episodes": 1, "train.total_steps": 300, "train.threads": 1, "train.run_dir": tmp_path}
    # A member is replaced even if its fitness equals the others'.
    brief |= {"evolution.patience": 1}
    # Most of the time with images would go to saving the latent layer.
    brief |= {"network.latent": 16}
    loaded, unshortened = load_config(config, by_key_path(brief)), load_settings(config)
    first = evopuffer.train(loaded, quiet=True)
    assert evopuffer.resume(tmp_path, {"train.total_steps": 450}, quiet=True).steps > first.steps
    saved = stored_config(tmp_path)
    assert (saved.population, saved.evolution.pooling) == (unshortened.population, unshortened.evolution.pooling)
    kinds = {mutation["kind"] for birth in read_rows(tmp_path / "lineage.jsonl") for mutation in birth["mutations"]}
    assert ("hyperparameter" in kinds) == (saved.evolution.searches and saved.population.size > 1)

    policy = evopuffer.load_policy(tmp_path, encoder=saved.network.encoder and Reference(saved.network.encoder).load())
    if "groups" in read_rows(tmp_path / "metrics.jsonl")[0]:
        # PettingZoo's own wrappers fail on an action that is out of bounds or out of turn.
        assert len(play_game(policy, 1)) == 1
        return
    with policy.make_env() as env:
        observation, info = env.reset(seed=0)
        assert env.action_space.contains(policy.act(observation, info=info))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "env.id is required"),
        ("CartPol-v1", "unknown env 'CartPol-v1'. Did you mean 'CartPole-v1'?"),
        ("LunarLander-v2", "Did you mean 'LunarLander-v3'?"),
        ("native/cartpol", "Did you mean 'native/cartpole'?"),
        ("nowhere:Thing-v0", "cannot import 'nowhere'"),
        ("ppo.yaml", "--config ppo.yaml"),
        ("MiniGrid-Empty-5x5-v0", "observation['mission'] is a MissionSpace"),
        ("missing.py:Env", "there is no file 'missing.py'"),
        ("CartPole-v1 --env.wrappers framestack", "Did you mean 'frame_stack'?"),
        ("CartPole-v1 --env.kwargs.gravity 3", "unexpected keyword argument 'gravity'"),
        ("native/cartpole --env.kwargs.max_episode_steps 0", "max_episode_steps should be"),
        (
            'CartPole-v1 --env.wrappers [{"action_repeat":2}] --fitness.info_key cost --fitness.info_reduce sum',
            "the sum of 'cost' would be too small",
        ),
        ("--config missing.yaml", "no config 'missing.yaml'"),
        ("--config .", "cannot read"),
        ("CartPole-v1 --ppo.gama 0.9", "Did you mean 'ppo.gamma'?"),
        ("CartPole-v1 --seed 3", "Did you mean 'train.seed'?"),
        ("CartPole-v1 --ppo.epochs many", "ppo.epochs: should be a number"),
        ("CartPole-v1 --population.size 0", "population.size: should be greater"),
        ("CartPole-v1 --train.total_steps 100", "too small for one generation"),
        ("CartPole-v1 --train.total_steps 1e14 --env.num_envs 6e4 --ppo.horizon 1e6", "GB of memory"),
        ("CartPole-v1 --train.device cuda --train.engine fused", "only on the CPU"),
        ("CartPole-v1 --train.device cuda:99", "CUDA devices"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_nothing(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code, (printed, errors) = main(["train", *arguments.split()]), capfd.readouterr()
    assert (code, printed) == (2, "")
    assert message in errors
    assert errors.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["run", "run/notes.txt", "run/notes.txt/inner"])
def test_a_folder_in_use_is_left_as_it_was(tmp_path, target):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    done = run_command("train", "CartPole-v1", "--train.run_dir", target, cwd=tmp_path)
    assert done.returncode == 2
    assert f"'{target}'" in done.stderr
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [("notes.txt", "mine")]


def test_help_imports_nothing_heavy(tmp_path):
    done = run_command("train", "--help", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--section.key" in done.stdout
    assert "evopuffer.cli.main" in imported
    assert not imported & {"numpy", "pydantic", "torch"}


# This script starts the command as if none of the extras were installed.
WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys("ale_py Box2D cv2 envpool minigrid mujoco onnx peft tensorboard transformers".split())
import evopuffer.cli.main
assert evopuffer.__file__.startswith(sys.argv[1])
for name in sys.argv[2:]:
    brief = "--population.size 1 --env.workers 0 --env.num_envs 1 --ppo.horizon 8 "
    brief += "--train.total_steps 60 --fitness.max_episode_steps 4 --fitness.score_episodes 1"
    code = evopuffer.cli.main.main(["train", *name.split(), *brief.split()])
    print(f"{name}: {code}", file=sys.stderr)
    if code == 0:
        # One plot shows that the wheel can draw.
        sys.modules["evopuffer.report.plots"]._write_fitness_plot = lambda folder: None
"""


def test_the_wheel_runs_what_needs_no_extra_and_names_what_the_rest_needs(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"evopuffer"}

    jobs = [f"--config {path.name}" for path in (ROOT / "configs").glob("*.yaml")]
    jobs += [f"native/{path.stem}" for path in (ROOT / "envs").glob("*.py")]
    command = [sys.executable, "-c", WITHOUT_EXTRAS, site, *jobs]
    errors = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True, env=with_path(site)
    ).stderr
    refused = dict(pair[::-1] for pair in re.findall(r"run: pip install (.*)\n--config (\w+)\.yaml: 2", errors))
    need_extras = {"coinrun", "door_key_pixels", "hopper", "hopper_envpool", "minigrid", "multi_room", "pong"}
    assert refused.keys() == need_extras, errors
    assert errors.count(": 0\n") == len(jobs) - len(refused), errors
