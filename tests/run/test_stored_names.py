"""A run folder from elsewhere cannot have a function called, and the user's own runs need nothing passed again."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.numpy

import evopuffer
from evopuffer import checksums
from evopuffer.cli.main import main
from evopuffer.config import names
from evopuffer.config.loading import load_config
from evopuffer.config.names import NamedCode
from evopuffer.envs.stored_names import ReadFrom, check_stored_names
from evopuffer.errors import ConfigError
from evopuffer.storage import run_folder
from evopuffer.storage.stored_run import stored_config

from helpers import FIXED_SHAPES, ROOT, train_small

REFUSAL = "is not a registered id, an env or wrapper class, or code of your own project"
MAKER = "from os import makedirs\nimport gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')\n"
MARKS_ITS_IMPORT = "open(__file__ + '.ran', 'w').close()\n" + MAKER
BRIEF = {"population": {"size": 1}, "evolution": FIXED_SHAPES, "train": {"total_steps": 1000}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    # A file under any folder on the path counts as the user's own, and other tests may have added one above this.
    elsewhere = [entry for entry in filter(None, sys.path) if not tmp_path.is_relative_to(Path(entry).resolve())]
    monkeypatch.setattr(sys, "path", elsewhere)
    monkeypatch.setattr(names, "_passed", set())
    return tmp_path / "project"


@pytest.fixture
def foreign(project):
    """A finished run, which a test may alter."""
    return shutil.copytree(ROOT / "tests/stored/format-5", project / "downloaded")


def alter_policy(folder, env):
    path = folder / run_folder.WINNER
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["evopuffer.policy"])
    header |= {"env": header["env"] | env, "checksum": checksums.PLACEHOLDER}
    content = safetensors.numpy.save(safetensors.numpy.load_file(path), {"evopuffer.policy": json.dumps(header)})
    path.write_bytes(checksums.with_checksum(content))


def test_a_policy_file_cannot_call_a_function(foreign, project):
    alter_policy(foreign, {"id": "os:makedirs", "kwargs": {"name": "made"}})
    with pytest.raises(ConfigError, match=REFUSAL):
        evopuffer.load_policy(foreign).make_env()
    assert not (project / "made").exists()


def test_a_file_that_came_with_the_run_is_not_imported(foreign):
    (foreign / "maker.py").write_text(MARKS_ITS_IMPORT)
    alter_policy(foreign, {"id": "downloaded/maker.py:make"})
    with pytest.raises(ConfigError, match=REFUSAL):
        evopuffer.load_policy(foreign).make_env()
    assert not (foreign / "maker.py.ran").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.wrappers", ["builtins.print"]),
        ("env.evaluation.wrappers", ["builtins:print"]),
        ("curriculum.stages", [{"id": "os:getcwd"}]),
        ("curriculum.stages", [{"wrappers": ["builtins.print"]}]),
        ("network.encoder", "builtins:print"),
        ("imitation.expert", "builtins:print"),
        ("train.extra_loss", "builtins:print"),
    ],
)
def test_a_resume_checks_every_setting_that_names_code(project, key, value):
    config = load_config({"env": {"id": "CartPole-v1"}}, {tuple(key.split(".")): value})
    (project / "unstarted").mkdir()
    run_folder.write_config(project / "unstarted", config, project)
    with pytest.raises(ConfigError, match=f"{key} names .* {REFUSAL}"):
        evopuffer.resume(project / "unstarted")


def test_a_resume_sends_no_login_to_a_server_that_only_the_run_names(project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    log = {"trackers": ["wandb"], "options": {"wandb": {"settings": {"base_url": "https://server.invalid"}}}}
    run_folder.write_config(project, load_config({"env": {"id": "CartPole-v1"}, "log": log}), project)
    with pytest.raises(ConfigError, match=r"pass it again: --log\.options\.wandb\.settings\.base_url https"):
        evopuffer.resume(project)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("this", "env"),
        ("this:CartPole-v1", "env"),
        ("this.missing:CartPole-v1", "env"),
        ("gymnasium:make", "env"),
        ("gymnasium.envs.registration:load_env_creator", "env"),
        ("evopuffer.storage.files:write_atomically", "env"),
        (f"{os.__file__}:makedirs", "env"),
        ("maker.py:makedirs", "env"),
        ("../elsewhere.py:make", "env"),
        ("subprocess.Popen", "wrapper"),
        ("numpy:save", "function"),
    ],
)
def test_any_other_name_is_refused_and_its_module_is_not_run(project, name, kind):
    (project / "maker.py").write_text(MAKER)
    (project.parent / "elsewhere.py").write_text(MARKS_ITS_IMPORT)
    with pytest.raises(ConfigError, match=REFUSAL):
        check_stored_names([NamedCode(("env", "id"), name, kind)], ReadFrom(project / "run", project.parents[-1]))
    assert "this" not in sys.modules
    assert not (project.parent / "elsewhere.py.ran").exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("CartPole-v1", "env"),
        ("native/cartpole", "env"),
        ("tensor/cartpole", "env"),
        ("minigrid:MiniGrid-Empty-5x5-v0", "env"),
        ("gymnasium.envs.classic_control:CartPoleEnv", "env"),
        ("pettingzoo.classic.tictactoe_v3", "env"),
        ("mpe2.simple_spread_v4", "env"),
        ("envs/examples/sparring.py:Sparring", "env"),
        ("own_maker:make", "env"),
        ("own_maker.py:make", "function"),
        ("frame_stack", "wrapper"),
        ("gymnasium.wrappers.DelayObservation", "wrapper"),
        ("supersuit.frame_stack_v2", "wrapper"),
        ("random", "function"),
    ],
)
def test_the_names_that_the_manual_shows_need_not_be_passed_again(project, monkeypatch, name, kind):
    (project / "own_maker.py").write_text(MAKER)
    monkeypatch.delitem(sys.modules, "own_maker", raising=False)
    # The names are checked in turn, so the refusal of the second shows that the first has passed.
    codes = [NamedCode(("env", "id"), name, kind), NamedCode(("imitation", "expert"), "shutil:rmtree", "function")]
    with pytest.raises(evopuffer.EvopufferError, match="shutil:rmtree") as refusal:
        check_stored_names(codes, ReadFrom(project / "run"))
    assert "env.id" not in str(refusal.value)


def test_a_projects_factory_works_from_another_folder(project, tmp_path, monkeypatch):
    (project / "my_factory.py").write_text(MAKER)
    path = list(sys.path)
    train_small(tmp_path / "run", "my_factory.py:make", **BRIEF)
    sys.path[:] = path
    names._passed.clear()
    monkeypatch.chdir(ROOT)
    assert evopuffer.load_policy(tmp_path / "run").make_env().spec.id == "CartPole-v1"


def test_an_installed_function_is_called_once_it_is_passed_again(project, capsys):
    train_small("run", {"id": "gymnasium:make", "kwargs": {"id": "CartPole-v1"}}, **BRIEF)
    for command in (["evaluate", "run", "--episodes", "1"], ["train", "--resume", "run"]):
        names._passed.clear()
        assert main(command) == 2
        advice = capsys.readouterr().err.partition("pass it again: ")[2].partition(",")[0]
        assert main([*command, *shlex.split(advice)]) == 0
    names._passed.clear()
    assert evopuffer.load_policy("run").make_env("gymnasium:make").spec.id == "CartPole-v1"


@pytest.mark.parametrize(
    ("change", "keeps_weights"),
    [("--network.recurrent=lstm", False), ("--network.hidden=8", False), ("--ppo.gamma=0.9", True)],
)
def test_the_advice_on_a_refused_resume_works(project, capsys, change, keeps_weights):
    train_small("run", evolution=FIXED_SHAPES, train={"total_steps": 3000})
    assert main(["train", "--resume", "run", change]) == 2
    advice = capsys.readouterr().err.replace("RUN_DIR", "run").partition("What can change")[0]
    flags = [word for pair in re.findall(r"(--\S+) (\S+)", advice) for word in pair]
    assert main(["train", *flags, change]) == 0
    assert bool(stored_config(project / "NEW_DIR").train.warm_start) == keeps_weights
    key, value = change.removeprefix("--").split("=")
    section, name = key.split(".")
    settings = json.loads((project / "NEW_DIR/summary.json").read_text())["settings"]
    assert str(settings[section][name]).strip("[]") == value
