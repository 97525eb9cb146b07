"""The search's trial of a Q-critic, the replay on disk, and the runs that cannot have one."""

import json
import shutil

import gymnasium as gym
import pytest
import yaml

import evopuffer
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.plan import Measured, next_population
from evopuffer.pbt.search import next_plan
from evopuffer.storage.configs import saved_config
from evopuffer.storage.store import read_checkpoint

from helpers import assert_resumes_exactly, checkpoints, play, read_rows, small_config, train_small

ALONE = {"q_critic": {"alone": True, "updates_per_step": 0.02}, "population": {"size": 1}}


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("q") / "run"
    train = {"total_steps": 16_000, "run_dir": str(folder), "checkpoint_every": 1, "keep_checkpoints": 100}
    evopuffer.train(
        {"env": {"id": "Pendulum-v1", "workers": 0, "reset_each_generation": True}, "train": train}, quiet=True
    )
    return folder


def test_the_search_starts_on_ppo_and_takes_a_q_critic_where_it_pays(pendulum):
    rows = read_rows(pendulum / "metrics.jsonl")
    counts = [sum(row["q_critic"] for row in rows[first : first + 4]) for first in range(0, len(rows), 4)]
    assert counts[:3] == [0, 0, 2]
    assert counts[-1] == 4
    assert json.loads((pendulum / "summary.json").read_text())["findings"][0].startswith("needs a Q-critic on replay")
    # In as many steps, PPO alone scores about -1000.
    assert play(evopuffer.load_policy(pendulum), 10).mean() > -350
    assert yaml.safe_load((pendulum / "best/config.yaml").read_text())["q_critic"]["alone"]


def test_a_resume_in_the_middle_of_the_trial_is_exact(pendulum, tmp_path):
    assert len(read_checkpoint(checkpoints(pendulum)[2]).run_state.search.islands) == 2
    assert_resumes_exactly(pendulum, tmp_path / "copy", 3)


def test_every_step_of_both_islands_is_saved_once(pendulum):
    last = read_checkpoint(checkpoints(pendulum)[-1])
    assert sorted(path.name for path in (pendulum / "checkpoints/replay").iterdir()) == sorted(last.replay.parts)
    spans = [tuple(map(int, name.split("-")[:2])) for name in last.replay.parts]
    assert [start for start, _ in spans] == [0, *(end for _, end in spans[:-1])]
    assert spans[-1][1] == last.run_state.trained_steps


def test_a_full_replay_resumes_exactly_and_its_oldest_parts_are_deleted(tmp_path):
    env = {"id": "Pendulum-v1", "reset_each_generation": True}
    sections = ALONE | {"q_critic": ALONE["q_critic"] | {"replay_steps": 2500}}
    train_small(tmp_path / "all", env, **sections, train={"checkpoint_every": 1, "keep_checkpoints": 100})
    assert_resumes_exactly(tmp_path / "all", tmp_path / "copy", 3)
    evopuffer.resume(tmp_path / "all", {"train.total_steps": 20_000, "train.keep_checkpoints": 2}, quiet=True)
    needed = {name for path in checkpoints(tmp_path / "all") for name in read_checkpoint(path).replay.parts}
    assert {path.name for path in (tmp_path / "all/checkpoints/replay").iterdir()} == needed
    assert not any(name.startswith("0-") for name in read_checkpoint(checkpoints(tmp_path / "all")[-1]).replay.parts)


def test_a_damaged_part_is_named_and_the_later_steps_are_kept(pendulum, tmp_path, capsys):
    folder = shutil.copytree(pendulum, tmp_path / "copy")
    name = read_checkpoint(checkpoints(folder)[-1]).replay.parts[1]
    path = folder / "checkpoints/replay" / name
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    evopuffer.resume(folder, {"train.total_steps": 18_000}, quiet=True)
    assert f"{name} cannot be read" in capsys.readouterr().err
    assert read_checkpoint(checkpoints(folder)[-1]).replay.start == int(name.split("-")[1])


def test_an_island_that_has_learned_and_then_stalled_still_tries_a_q_critic(pendulum):
    checkpoint = read_checkpoint(checkpoints(pendulum)[0])
    config = saved_config(checkpoint.config)
    search = SearchState.first(config.population.islands())
    search.progress, search.islands[0].curve = 0.5, [(at / 20, -500.0 if at else -1200.0) for at in range(10)]
    search.blocks[0].diagnostics = read_checkpoint(checkpoints(pendulum)[2]).run_state.search.blocks[0].diagnostics
    members = {member.number: member for member in checkpoint.members}
    fitness = dict.fromkeys(members, Fitness(-500.0, 1.0, 4))
    measured = Measured(9, 0.5, 8000, members, members, fitness, False, {n: {} for n in members}, has_replay=True)
    assert search.islands[0].has_stalled(0.5)
    plan = next_plan(search, measured, config, templates_for(config.network, checkpoint.agent_spec))
    assert [island.recipe for island in plan.search.islands] == [{}, {"q_critic": "replay"}]


def test_a_q_critic_that_has_stalled_is_challenged_by_ppo_on_new_weights(pendulum):
    checkpoint = read_checkpoint(checkpoints(pendulum)[-1])
    config, search = saved_config(checkpoint.config), checkpoint.run_state.search
    search.progress, search.islands[0].curve = 0.5, [(at / 20, -500.0) for at in range(10)]
    members = {member.number: member for member in checkpoint.members}
    fitness = dict.fromkeys(members, Fitness(-500.0, 1.0, 4))
    measured = Measured(9, 0.5, 8000, members, members, fitness, False, {number: {} for number in members})
    templates = templates_for(config.network, checkpoint.agent_spec)
    plan = next_plan(search, measured, config, templates)
    older, challenger = plan.search.islands
    assert (older.recipe, challenger.recipe) == ({"q_critic": "replay"}, {"return_horizon": "long"})
    children, _ = next_population(plan, measured, {}, config, templates)
    assert [member.number for member in children if member.has_q_critic] == older.members


def ending_early():
    return gym.wrappers.TransformAction(
        gym.make("CartPole-v1"), lambda action: int(action[0] > 0), gym.spaces.Box(-1, 1, (1,))
    )


@pytest.mark.parametrize(
    ("env", "genes"), [("Pendulum-v1", {"q_critic": "frozen"}), ("native/pendulum", {}), ({"id": ending_early}, {})]
)
def test_it_is_not_tried_if_it_is_frozen_or_steps_are_cheap_or_episodes_terminate(tmp_path, env, genes):
    _, rows = train_small(tmp_path, env, evolution={"genes": genes})
    assert not any(row["q_critic"] for row in rows)
    assert not (tmp_path / "checkpoints/replay").exists()


@pytest.mark.parametrize(
    ("env", "sections", "cause"),
    [
        ("CartPole-v1", {}, "the action space is not a Box"),
        ("tensor/cartpole", {}, "the env steps on a device"),
        ("mpe2.simple_spread_v4", {}, "the env has several agents"),
        ({"id": "Pendulum-v1", "action_bounds": "tanh"}, {}, "env.action_bounds is tanh"),
        ("Pendulum-v1", {"network": {"recurrent": "lstm"}}, "an LSTM"),
        ("Pendulum-v1", {"network": {"frame_stack": 2}}, "network.frame_stack"),
        ("Pendulum-v1", {"ppo": {"gamma": 1}}, "ppo.gamma is 1"),
        ("Pendulum-v1", {"curriculum": {"parameter": "g", "start": 8, "step": 1, "max": 10}}, "a curriculum"),
        ("Pendulum-v1", {"population": {"size": 4}}, "trains one agent"),
    ],
)
def test_a_run_that_cannot_have_one_is_refused_with_the_cause(tmp_path, env, sections, cause):
    with pytest.raises(ConfigError, match=f"q_critic.alone .*{cause}"):
        evopuffer.train(small_config(tmp_path / "run", env, **ALONE | sections), quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_replay_that_would_not_fit_is_made_smaller_with_a_notice(tmp_path, capsys):
    train = {"total_steps": 1e9, "memory_gb": 0.61}
    with evopuffer.Trainer(small_config(tmp_path, "Pendulum-v1", **ALONE, train=train), quiet=True):
        notice = capsys.readouterr().err
    assert "a replay of 1,000,000 steps would not fit in memory" in notice
    # A step takes 39 bytes, three times over, of the 10 MB that the interpreter leaves.
    assert 70_000 < int(notice.split()[-1].replace(",", "")) < 1e7 / 117
