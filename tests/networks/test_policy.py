"""Saved policies."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save

import evopuffer
from evopuffer import checksums
from evopuffer.storage.store import read_checkpoint

from helpers import assert_same_tensors, checkpoints, probe, train_small


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("run"), probe("FarSign"), train={"total_steps": 20_000})[0]


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.run_dir, tmp_path / "run")


def rewrite(folder, change):
    path = folder / "best" / "policy.safetensors"
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["evopuffer.policy"])
    tensors = load_file(path)
    change(header, tensors)
    header["checksum"] = checksums.PLACEHOLDER
    path.write_bytes(checksums.with_checksum(save(tensors, {"evopuffer.policy": json.dumps(header)})))


def test_a_new_process_gets_the_same_actions_with_no_env_and_no_torch(finished, tmp_path):
    script = (
        "import evopuffer, sys; policy = evopuffer.load_policy(sys.argv[1]);"
        "print([policy.act(x) for x in (999.2, 999.7, 1000.3, 1000.8)], {'probe_envs', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, finished.run_dir], cwd=tmp_path, text=True)
    assert printed == "[5, 5, 6, 6] set()\n"


def test_only_make_env_imports_what_the_folder_names(folder, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    rewrite(folder, lambda header, _: header["env"].update(id="planted:FarSign-v0"))
    policy = evopuffer.load_policy(folder)
    assert not (tmp_path / "ran").exists()
    assert policy.make_env(max_episode_steps=7).spec.max_episode_steps == 7
    assert (tmp_path / "ran").exists()


def test_every_member_can_be_loaded_even_one_that_was_dropped(finished):
    files = [finished.run_dir / "members" / f"{number}.safetensors" for number in range(4)]
    (member, *_) = read_checkpoint(checkpoints(finished.run_dir)[-1]).members
    weights = {f"agent/{name}": tensor for name, tensor in member.models["agent"].network.weights.items()}
    assert_same_tensors({name: load_file(files[member.number])[name] for name in weights}, weights)
    assert len({file.read_bytes() for file in files}) == 4
    assert all(evopuffer.load_policy(finished.run_dir, member=number).act(1000.0) in (5, 6) for number in range(4))


def test_a_mask_rules_actions_out(finished):
    policy = evopuffer.load_policy(finished.run_dir)
    assert {policy.act(1000.8, mask=[1, 0], deterministic=greedy) for greedy in (True, *[False] * 50)} == {5}
    for mask, message in [([0, 0], "allows no action"), ([1, 1, 1], "there are 2 actions to mask")]:
        with pytest.raises(ValueError, match=message):
            policy.act(1000.8, mask=mask)


def test_sampled_actions_follow_the_policy_and_repeat_with_a_seed(folder):
    def fix_probabilities(_, tensors):
        depth = max(int(name.split(".")[1]) for name in tensors if name.startswith("agent/actor"))
        tensors[f"agent/actor.{depth}.weight"] *= 0
        tensors[f"agent/actor.{depth}.bias"] = np.log([0.2, 0.8], dtype=np.float32)

    rewrite(folder, fix_probabilities)
    policy, draws = evopuffer.load_policy(folder), []
    for _ in range(2):
        policy.reset(seed=1)
        draws.append([policy.act(1000.0, deterministic=False) for _ in range(2000)])
    assert draws[0] == draws[1]
    assert draws[0].count(6) / 2000 == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=99), "policy format 99"),
        (lambda header, _: header.pop("groups"), "damaged"),
        (lambda header, _: header["groups"]["agent"]["network"].update(hidden=[3]), "damaged.*has shape"),
        (lambda _, tensors: tensors.pop("agent/observations.mean"), "damaged"),
    ],
)
def test_a_policy_that_cannot_be_read_says_why(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(evopuffer.EvopufferError, match=message):
        evopuffer.load_policy(folder)


def test_what_is_missing_is_named(folder):
    def message(*arguments):
        with pytest.raises(evopuffer.EvopufferError) as raised:
            evopuffer.load_policy(*arguments)
        return str(raised.value)

    winner = folder / "best" / "policy.safetensors"
    assert "is not a run folder" in message(folder.parent)
    assert "no member 9; its saved members are: 0, 1, 2, 3" in message(folder, 9)
    winner.write_bytes(winner.read_bytes()[:-10])
    assert "damaged" in message(folder)
    winner.unlink()
    assert "policy.safetensors is missing" in message(folder)
    (folder / "summary.json").unlink()
    assert "has not finished" in message(folder)
