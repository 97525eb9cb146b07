"""Secrets reach the user's code, and no file or message."""

import json
import shutil
import traceback

import pytest

import evopuffer
from evopuffer.cli.main import main
from evopuffer.config import arguments
from evopuffer.config.arguments import fresh_copy
from evopuffer.config.changes import changed_keys
from evopuffer.config.loading import dump_config, load_config
from evopuffer.errors import ConfigError

from helpers import FIXED_SHAPES, small_config, train_small, write_config
from secret_envs import KEY, PASSWORD, TOKEN, URL

S = "Zq81xK0pLm3nB7vC9d"
SECRETS = [
    {"api_key": S},
    {"apiKey": S},
    {"OPENAI_API_KEY": S},
    {"aws_secret_access_key": S},
    {"hf-token": S},
    {"password": 8134412},
    {"db": {"hosts": [{"user": "me", "passwd": S}]}},
    {"auth": ("me", S)},
    {"credentials": {"id": "me", "value": S}},
    {"headers": {"Authorization": f"Basic {S}"}},
    {"headers": [["X-Api-Key", S]]},
    {"key": S},
    {"url": f"redis://:{S}@host:6379/0"},
    {"url": f"https://me:p@ss/{S}@host/x"},
    {"mirrors": {f"https://{S}@host/repo.git": 1}},
    {"feed": f"https://host/v1?symbol=A&apikey={S}"},
    {"feed": f"https://host/v1?redirect=x&sig={S}"},
    {"dsn": f"host=db user=me password={S}"},
    {"command": ["simulator", "--token", S]},
    {"settings": json.dumps({"client_secret": S})},
]
HARMLESS = {
    "key": "reward",
    "max_tokens": 5,
    "obs_key": "robot0_eef_pos_history",
    "keys": ["token", "position"],
    "tokens": ["red", "blue"],
    "token": "X",
    "pad_token": "<pad>",
    "tokenizer": "gpt2",
    "secret": 42,
    "password_length": 4,
    "api_key_file": "keys/mine.txt",
    "api_key": None,
    "use_auth": True,
    "author": "me",
    "url": "https://host:8080/@me/data?key=close&page=2",
    "repository": "ssh://git@host/repo.git",
}
ENV = {
    "id": "secret_envs:Service-v0",
    "kwargs": {"api_key": KEY, "source": {"urls": [URL]}, "key": "reward"},
    "wrappers": [{"secret_envs:LoggedIn": {"token": TOKEN}}],
}
AGAIN = {"env.kwargs.api_key": KEY, "env.kwargs.source": {"urls": [URL]}, "env.wrappers": ENV["wrappers"]}
BRIEF = {"population": {"size": 2}, "evolution": FIXED_SHAPES | {"generations": 2}, "train": {"total_steps": 2000}}


def leaks(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path for path in files if any(secret.encode() in path.read_bytes() for secret in (KEY, PASSWORD, TOKEN))}


def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(arguments, "_objects", {})
    monkeypatch.setattr(arguments, "_secret_names", {})


def in_every_place(given):
    stage = dict.fromkeys(("kwargs", "options", "parameters"), given) | {"wrappers": [{"a:B": given}]}
    env = {"id": "x", "kwargs": given, "wrappers": [{"a:B": given}], "evaluation": {"kwargs": given}}
    return load_config({"env": env, "network": {"encoder_kwargs": given}, "curriculum": {"stages": [stage]}})


@pytest.mark.parametrize("given", SECRETS, ids=lambda given: next(iter(given)))
def test_a_secret_is_in_no_dump_and_reaches_the_code_as_it_was_given(given):
    config = in_every_place(given)
    shown = dump_config(config) + repr(config)
    assert S not in shown
    assert "8134412" not in shown
    for copy in (config, load_config(config.model_dump(mode="json"))):
        assert fresh_copy(copy.env.kwargs) == fresh_copy(copy.curriculum.stages[0].options) == given


def test_what_only_sounds_like_a_secret_is_saved():
    dumped = in_every_place(HARMLESS).model_dump(mode="json")
    assert dumped["env"]["kwargs"] == dumped["curriculum"]["stages"][0]["parameters"] == HARMLESS
    wrappers = [{"mine.py:AddToken": {"mode": "last"}}]
    assert load_config({"env": {"id": "x", "wrappers": wrappers}}).env.wrappers == wrappers


def test_a_stages_value_and_an_argument_that_is_set_in_place_are_secrets_too():
    curriculum = {"parameter": ["size", "password"], "stages": [{"value": [3, S]}]}
    config = load_config({"env": {"id": "x"}, "curriculum": curriculum})
    config.env.kwargs["api_key"] = S
    assert S not in dump_config(config)
    assert fresh_copy(config.curriculum.resolved_stages()[0].parameters) == {"size": 3, "password": S}


def test_another_password_makes_the_same_run_and_another_host_does_not():
    first, rotated, moved = (
        load_config({"env": {"id": "x", "kwargs": {"url": f"sql://me:{rest}/db"}}})
        for rest in ("old@host", "new@host", "old@other")
    )
    assert (len(list(changed_keys(first, rotated))), len(list(changed_keys(first, moved)))) == (0, 1)
    assert fresh_copy(rotated.env.kwargs)["url"] == "sql://me:new@host/db"


def test_a_run_with_workers_saves_no_secret_and_takes_them_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    folder = tmp_path / "run"
    evopuffer.train(small_config(folder, ENV | {"workers": 1}, **BRIEF))
    evopuffer.load_policy(folder).make_env()
    as_in_a_new_process(monkeypatch)
    with pytest.raises(ConfigError, match=r"held a secret, .* --env\.kwargs\.api_key VALUE"):
        evopuffer.resume(folder, {"train.total_steps": 3000})
    with pytest.raises(ConfigError, match=r"policy\.make_env\({'env\.wrappers': "):
        evopuffer.load_policy(folder).make_env(api_key=KEY, source={"urls": [URL]})
    evopuffer.load_policy(folder).make_env(AGAIN)
    evopuffer.evaluate(folder, 2, changes=AGAIN, dataset="service/winner-v0")
    flags = [f"--{key}={json.dumps(value)}" for key, value in AGAIN.items()]
    assert main(["train", "--resume", str(folder), "--train.total_steps=3000", "--env.workers=0", *flags]) == 0
    assert main(["export", str(folder), "--format", "onnx", "--out", str(tmp_path / "policy.onnx")]) == 0
    assert "key: reward" in evopuffer.plot(folder).report.read_text()
    assert not leaks(tmp_path)
    printed = "".join(capsys.readouterr())
    assert not any(secret in printed for secret in (KEY, PASSWORD, TOKEN, "is not the object"))


def test_a_run_that_was_stored_with_its_secrets_resumes_and_copies_them_nowhere(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(arguments, "hidden", lambda name, value: value)
        train_small(folder, ENV, **BRIEF)
    shutil.copytree(folder, tmp_path / "before")
    assert {folder / "config.yaml", folder / "best/policy.safetensors", folder / "best/replay.yaml"} < leaks(folder)
    as_in_a_new_process(monkeypatch)
    evopuffer.load_policy(folder).make_env()
    with evopuffer.Trainer.resume(folder, {"train.total_steps": 3000}, quiet=True) as trainer:
        # A tracker may upload best/ at any ending, also one that the earlier winner wins.
        assert not leaks(folder / "best")
        for _ in trainer.generations():
            pass
        assert trainer.finish().steps > 2000
    for path in leaks(folder):
        assert path.parent.parent.name == "checkpoints"
        assert path.read_bytes() == (tmp_path / "before" / path.relative_to(folder)).read_bytes()


def test_the_warning_of_a_failed_worker_holds_no_secret(tmp_path, capsys):
    with pytest.raises(evopuffer.EvopufferError):
        train_small(tmp_path, ENV | {"id": "secret_envs:Dropping", "workers": 1, "restarts": 1})
    assert "lost postgres://me:***@db.invalid/prices with ***" in (printed := capsys.readouterr().err)
    assert PASSWORD not in printed


@pytest.mark.parametrize("mistake", [{"api_key": S}, {"misspelt": 1}])
def test_an_error_and_its_causes_hold_no_secret(tmp_path, mistake):
    with pytest.raises(ConfigError, match=r"refuses \*\*\*|misspelt") as raised:
        train_small(tmp_path, ENV | {"kwargs": ENV["kwargs"] | mistake})
    shown = "".join(traceback.format_exception(raised.value))
    assert not any(secret in shown for secret in (KEY, PASSWORD, S))


@pytest.mark.parametrize(
    "env",
    [
        f"{{id: x, kwargs: {{password: *{S}}}}}",
        f"{{id: x, kwargs: 'api_key={S}'}}",
        f"{{id: x, wrappers: [{{a.B: null, token: {S}}}]}}",
        f"{{id: 'https://me:{S}@host/env'}}",
    ],
)
def test_a_mistake_in_a_config_does_not_quote_the_secret(tmp_path, capsys, env):
    (tmp_path / "config.yaml").write_text(f"env: {env}")
    assert main(["check", "--config", str(tmp_path / "config.yaml")]) == 2
    assert S[:8] not in capsys.readouterr().err


def test_seeds_that_come_from_several_commands_share_their_secrets_and_their_mean(tmp_path, monkeypatch):
    config = write_config(tmp_path / "config.yaml", small_config(tmp_path / "seeds", ENV, **BRIEF))
    monkeypatch.setattr(evopuffer, "plot", lambda folder: evopuffer.Plots(folder, {}))
    for seeds in ("0", "1"):
        as_in_a_new_process(monkeypatch)
        assert main(["train", "--config", str(config), "--seeds", seeds]) == 0
    assert json.loads((tmp_path / "seeds/seeds.json").read_text())["groups"][0]["seeds"] == [0, 1]
