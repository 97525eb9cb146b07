"""Envs that each have a server, which ends when its env is closed."""

from pathlib import Path

import pytest

import evopuffer

from helpers import FIXED_SHAPES, train_small
from hint_envs import Hint


class Client(Hint):
    def __init__(self, folder, env_index):
        super().__init__()
        self.server = Path(folder, str(env_index))
        assert self.server.read_text() == "waiting"
        self.server.write_text("connected")

    def close(self):
        self.server.write_text("ended")


def start_servers(folder, count):
    folder.mkdir(exist_ok=True)
    for index in range(count):
        (folder / str(index)).write_text("waiting")
    return {"id": Client, "kwargs": {"folder": str(folder)}}


def states(folder):
    return [path.read_text() for path in folder.iterdir()]


@pytest.mark.parametrize(("workers", "evaluation_envs"), [(0, None), ("auto", 1), (0, 0), (2, 0)])
def test_each_env_is_opened_once_and_closed_once(tmp_path, workers, evaluation_envs):
    count = 2 * (4 + (4 if evaluation_envs is None else evaluation_envs))
    env = start_servers(tmp_path / "servers", count) | {"workers": workers, "evaluation": {"num_envs": evaluation_envs}}
    result, _ = train_small(tmp_path / "run", env, population={"size": 2})
    assert result.score == 10
    assert states(tmp_path / "servers") == ["ended"] * count

    start_servers(tmp_path / "servers", 4)
    assert evopuffer.evaluate(result.run_dir, 5).returns == [10] * 5


def test_missing_servers_are_found_before_training(tmp_path):
    with pytest.raises(evopuffer.EvopufferError, match=r"(?s)env 8 failed.*opens 16 envs.*on its 8 training envs"):
        train_small(tmp_path / "run", start_servers(tmp_path / "servers", 8), population={"size": 2})
    assert not (tmp_path / "run").exists()
    assert "connected" not in states(tmp_path / "servers")


@pytest.mark.parametrize(
    ("env", "agents"), [("CartPole-v1", {}), ("game_envs:Nim", {"mode": "competitive", "yardstick": "random"})]
)
def test_evaluating_on_the_training_envs_equals_evaluating_on_spare_ones_between_restarts(tmp_path, env, agents):
    sections = {"fitness": {"source": "evaluation"}, "agents": agents, "evolution": FIXED_SHAPES}
    _, shared = train_small(tmp_path / "shared", {"id": env, "evaluation": {"num_envs": 0}}, **sections)
    _, spare = train_small(tmp_path / "spare", {"id": env, "reset_each_generation": True}, **sections)
    assert shared == spare
