"""Every way of naming an env, and every kind of thing that it can turn out to be."""

import json
import subprocess
import sys
import textwrap
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AutoresetMode

import evopuffer
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import Buffers, BufferShape
from evopuffer.envs.lookup import find_adapter
from evopuffer.errors import ConfigError, EnvError

import probe_envs
import vector_envs
from helpers import FIXED_SHAPES, ROOT, play, probe, read_rows, run_command, small_config, train_small
from learning import batches_learned_from
from plain_ppo import PlainAgent

ALONE = {"population": {"size": 1}}
SHORT = {"train": {"total_steps": 2000}, "population": {"size": 2}, "evolution": FIXED_SHAPES}
USER_FILE = """
    from dataclasses import dataclass
    import gymnasium
    from neighbour import REWARD
    from probe_envs import Constant

    @dataclass
    class Settings:
        length: int

    class Mine(Constant):
        def __init__(self, length=3):
            super().__init__(REWARD, Settings(length).length)

    def make(length):
        return gymnasium.wrappers.TimeLimit(Mine(None), length)

    gymnasium.register("MineByFile-v0", Mine, kwargs={"length": 5})
"""


@pytest.fixture(scope="module")
def user_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my envs")
    # The file is named like a module of Python's own, which it must not displace.
    (folder / "random.py").write_text(textwrap.dedent(USER_FILE))
    (folder / "neighbour.py").write_text("REWARD = 2.0")
    (folder / "broken.py").write_text("import math\nmath.tau()\n")
    return folder


@pytest.mark.parametrize(
    ("name", "kwargs", "score"),
    [(":Mine", {}, 6), (":make", {"length": 4}, 8), (":MineByFile-v0", {}, 10), ("", {}, 6)],
)
def test_a_file_gives_a_class_a_factory_or_an_id_in_workers_too(
    tmp_path, monkeypatch, user_folder, name, kwargs, score
):
    monkeypatch.chdir(user_folder.parent)
    env = {"id": f"{user_folder.name}/random.py{name}", "kwargs": kwargs, "workers": 1}
    assert train_small(tmp_path, env, **SHORT)[0].score == score
    monkeypatch.chdir(tmp_path)
    assert play(evopuffer.load_policy(tmp_path), 1) == [score]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "FOLDER/random.py:Mien"}, "Did you mean 'Mine'"),
        ({"id": "FOLDER/random.py:make"}, "missing 1 required positional argument: 'length'"),
        ({"id": "FOLDER/neighbour.py"}, "defines 0 env classes"),
        ({"id": "FOLDER/neighbour.py:REWARD"}, "is a float"),
        ({"id": "FOLDER/broken.py:Env"}, r"broken.py', line 2: TypeError"),
        ({"id": lambda: "CartPole-v1"}, "gave a builtins.str"),
        ({"id": CartPoleEnv()}, "give a class or function that builds one"),
        ({"id": vector_envs.PufferShaped, "wrappers": ["clip_reward"]}, "wrap it in its own code"),
        ({"id": vector_envs.PufferShaped, "surplus_envs": 3, "workers": 2}, "step 3 at a time"),
        ({"id": "CartPole-v1", "surplus_envs": 3}, "surplus_envs needs workers"),
        ({"id": "Hoper-v5", "backend": "envpool"}, "Did you mean 'Hopper-v5'"),
        ({"id": "CartPole-v1", "backend": "envpool", "kwargs": {"seed": 1}}, "set by evopuffer"),
        ({"id": "CartPole-v1", "backend": "envpool", "kwargs": {"gravity": 1}}, "gravity"),
        ({"id": "CartPole-v1", "evaluation": {"wrappers": [{"frame_stack": 2}]}}, "changes the observation space"),
        ({"id": "CartPole-v1", "evaluation": {"kwargs": {"gravity": 1}}}, "in env.evaluation, cannot build"),
    ],
)
def test_an_env_that_cannot_be_used_is_refused_before_anything_is_written(tmp_path, user_folder, env, message):
    if isinstance(env["id"], str):
        env = env | {"id": env["id"].replace("FOLDER", str(user_folder))}
    with pytest.raises(ConfigError, match=message):
        train_small(tmp_path / "run", env)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("module", "arguments", "command"),
    [
        ("envpool", "CartPole-v1 --env.backend envpool", "pip install envpool"),
        ("ale_py", "ALE/Pong-v5", "pip install ale-py"),
        ("mujoco", "Hopper-v5", 'pip install "gymnasium[mujoco]"'),
        ("Box2D", "LunarLander-v3", 'pip install "gymnasium[box2d]"'),
        ("minigrid", "MiniGrid-Empty-5x5-v0", "pip install minigrid"),
        ("cv2", "ALE/Pong-v5 --env.wrappers atari", "pip install opencv-python-headless"),
    ],
)
def test_a_missing_extra_names_its_install_command(tmp_path, module, arguments, command):
    script = f"import sys; sys.modules[{module!r}] = None; from evopuffer.cli.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "train", *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert command in done.stderr


def test_a_factory_gets_an_index_that_no_other_open_env_has(tmp_path):
    class Server(probe_envs.Constant):
        def __init__(self, env_index):
            super().__init__(length=3)
            self.port = tmp_path / "ports" / str(env_index)
            self.port.mkdir(parents=True)
            (tmp_path / f"used-{env_index}").touch()

        def close(self):
            self.port.rmdir()

    env = {"id": Server, "num_envs": 3, "workers": 2, "evaluation": {"num_envs": 1}}
    train_small(tmp_path / "run", env, **SHORT)
    assert {path.name for path in tmp_path.glob("used-*")} == {f"used-{index}" for index in range(2 * 3 + 2)}
    assert not list((tmp_path / "ports").iterdir())


def test_a_python_callable_trains_and_has_to_be_given_again_in_another_process(tmp_path):
    make = partial(probe_envs.Constant, reward=3.0, length=2)
    assert train_small(tmp_path, {"id": make, "workers": 1}, **SHORT)[0].score == 6
    assert play(evopuffer.load_policy(tmp_path), 1) == [6]

    done = run_command("train", "--resume", tmp_path, cwd=tmp_path)
    assert done.returncode == 2
    assert "give it again" in done.stderr
    script = """
        import sys, evopuffer, probe_envs
        make = lambda: probe_envs.Constant(reward=3.0, length=2)
        print(evopuffer.load_policy(sys.argv[1]).make_env(make).reward)
        print(evopuffer.resume(sys.argv[1], {"env.id": make, "train.total_steps": 4000}, quiet=True).steps > 3000)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    assert subprocess.check_output(command, cwd=ROOT / "tests", text=True) == "3.0\nTrue\n"
    with pytest.raises(ConfigError, match="the policy is for the observation space"):
        evopuffer.load_policy(tmp_path).make_env("CartPole-v1")


def test_a_run_goes_on_after_its_env_file_has_moved(tmp_path):
    old = tmp_path / "old.py"
    old.write_text("from probe_envs import Constant")
    train_small(tmp_path / "run", {"id": f"{old}:Constant", "kwargs": {"length": 2}}, **SHORT)
    changes = {"env.id": f"{old.rename(tmp_path / 'new.py')}:Constant", "train.total_steps": 4000}
    assert evopuffer.resume(tmp_path / "run", changes, quiet=True).steps > 3000


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_reset_step_is_in_no_loss_or_statistic(mode):
    ppo = {"gamma": 0.5, "gae_lambda": 0, "normalize_rewards": False, "learning_rate": 1e-30}
    config = small_config(env={"id": vector_envs.counters(mode)}, ppo=ppo | {"normalize_observations": False}, **ALONE)
    rollouts, model = batches_learned_from(config, 3)
    times = np.concatenate([samples.features[:, 0] for samples in rollouts])
    targets = np.concatenate([samples.returns for samples in rollouts])
    value = PlainAgent(model.network).value(np.arange(5, dtype=np.float32)[:, None]).detach().numpy()

    # Each target is the reward, plus half the value of what came next: of the last observation after a truncation.
    assert set(times) == {0, 1, 2, 3}
    for time in (0, 1, 3):
        assert targets[times == time] == pytest.approx(time + 1 + value[time + 1] / 2, abs=1e-5)
    assert sorted(set(targets[times == 2].round(4))) == pytest.approx(sorted([3, 3 + value[3] / 2]), abs=1e-3)
    # A policy that acted on a final observation would see time 3 once in every episode.
    assert (times == 3).sum() < 0.7 * (times == 0).sum()

    rollouts, model = batches_learned_from(small_config(env=config["env"], **ALONE), 1)
    assert model.observation_moments.count == model.return_moments.count == len(rollouts[0].features)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_real_steps_of_a_vector_env_are_counted(tmp_path, mode):
    make = partial(
        gymnasium.vector.SyncVectorEnv, [partial(probe_envs.Counted, tmp_path / "steps")] * 2, autoreset_mode=mode
    )
    result, metrics = train_small(
        tmp_path / "run", {"id": make, "workers": 2}, fitness={"pick_episodes": 4, "max_episode_steps": 10}, **SHORT
    )
    summary = json.loads((result.run_dir / "summary.json").read_text())
    assert (tmp_path / "steps").stat().st_size == result.steps + summary["pick_steps"] + summary["score_steps"]
    assert {row["fitness"] for row in metrics} == {10}


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_an_existing_vector_env_is_learned_and_left_as_it_was(tmp_path, mode):
    vector = gymnasium.wrappers.vector.TransformReward(gymnasium.make_vec("CartPole-v1", 4, mode), lambda r: 2 * r)
    first, _ = vector.reset(seed=1)
    result, _ = train_small(
        tmp_path, {"id": vector}, train={"total_steps": 15_000}, ppo={"minibatch_size": 32}, **ALONE
    )
    assert result.score > 2 * 150
    assert play(evopuffer.load_policy(tmp_path), 3).mean() > 2 * 150
    np.testing.assert_allclose(vector.step(np.zeros(4, int))[0][:, 0], first[:, 0] + 0.02 * first[:, 1], atol=1e-6)
    vector.close()


def test_an_env_shaped_like_a_puffer_env_is_learned_at_any_number_of_workers(tmp_path, capsys):
    runs = [
        train_small(
            tmp_path / str(workers),
            {"id": "vector_envs:PufferShaped", "workers": workers},
            ppo={"learning_rate": 0.01},
            **ALONE,
        )
        for workers in (0, 2)
    ]
    assert runs[0][1] == runs[1][1]
    assert runs[0][0].score == 5
    assert play(evopuffer.load_policy(runs[0][0].run_dir), 3).tolist() == [5, 5, 5]
    assert "env.num_envs is 6 and not 4" in capsys.readouterr().err


def started(config, rows):
    adapter = find_adapter(config)
    buffers = Buffers(BufferShape.of(adapter.agent_spec, rows))
    batch = adapter.open_batch(buffers, np.arange(rows))
    buffers.active[:], buffers.seeds[:], buffers.indices[:] = True, 7, np.arange(rows)
    batch.reset()
    return batch, buffers


def test_with_no_last_observation_the_one_before_stands_in_and_never_the_next_episodes():
    batch, buffers = started(EnvConfig(id="vector_envs:PufferShaped", kwargs={"truncates": True}), 3)
    for _ in range(5):
        batch.step()
    assert buffers.truncated.all()
    assert (buffers.final_observations[:, 1].tolist(), buffers.observations[:, 1].tolist()) == ([4] * 3, [0] * 3)


def test_a_batch_of_the_wrong_shape_is_named():
    class Lopsided(vector_envs.PufferShaped):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards[:1], *rest

    with pytest.raises(EnvError, match=r"(?s)env 0 failed in step.*rewards as 3 values.*shape \(1,\)"):
        started(EnvConfig(id=Lopsided), 3)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("task", ["CartPole-v1", "Hopper-v5"])
@pytest.mark.parametrize("repeats", [1, 5])
def test_envpool_trajectories_equal_those_of_a_raw_pool_without_its_reset_steps(task, repeats):
    import envpool

    settings = {"kwargs": {"max_episode_steps": 12}, "wrappers": [{"action_repeat": repeats}] * (repeats > 1)}
    batch, buffers = started(EnvConfig(id=task, backend="envpool", num_envs=3, **settings), 3)
    pools = [envpool.make_gymnasium(task, seed=7 + row, max_episode_steps=12) for row in range(3)]
    latest, endings = [pool.reset()[0][0] for pool in pools], set()
    for step in range(60):
        np.testing.assert_allclose(buffers.observations, latest, rtol=1e-6)
        buffers.actions[:] = np.array([[0], [step % 2], [1]])
        batch.step()
        for row, pool in enumerate(pools):
            action = buffers.actions[row : row + 1].astype(pool.action_space.dtype).reshape(1, *pool.action_space.shape)
            outcome = [0, False, False]
            for _ in range(repeats):
                if not any(outcome[1:]):
                    latest[row], reward, *ending = (batched[0] for batched in pool.step(action)[:4])
                    outcome = [outcome[0] + reward, *ending]
            assert [buffers.rewards[row], buffers.terminated[row], buffers.truncated[row]] == outcome
            if any(outcome[1:]):
                endings.add(bool(outcome[1]))
                np.testing.assert_allclose(buffers.final_observations[row], latest[row], rtol=1e-6)
                latest[row] = pool.step(action)[0][0]
    batch.close()
    assert False in endings
    assert True in endings or task == "Hopper-v5"


def test_under_a_wrapper_an_envpool_episode_ends_on_its_own_info(tmp_path):
    env = {"id": "Acrobot-v1", "backend": "envpool", "kwargs": {"max_episode_steps": 9}, "wrappers": ["clip_reward"]}
    _, metrics = train_small(tmp_path, env, log={"info_keys": ["elapsed_step"]}, train={"total_steps": 600}, **ALONE)
    assert {row["info"]["elapsed_step"] for row in metrics} == {9}


def test_an_envpool_run_repeats_and_its_policy_plays_gymnasiums_env(tmp_path):
    env, settings = (
        {"id": "CartPole-v1", "backend": "envpool"},
        {"train": {"total_steps": 15_000}, "ppo": {"minibatch_size": 32}},
    )
    (result, metrics), (_, again) = (train_small(tmp_path / name, env, **settings, **ALONE) for name in "ab")
    assert metrics == again
    policy, real = evopuffer.load_policy(result.run_dir), gymnasium.make("CartPole-v1")
    assert play(policy, 3).mean() > 150
    observation, _ = real.reset(seed=0)
    for _ in range(100):
        observation, _, terminated, *_ = real.step(policy.act(observation))
        assert not terminated


def test_evaluation_has_its_own_env_settings_and_fitness_keeps_the_training_ones(tmp_path):
    env = probe("Constant", max_episode_steps=100) | {
        "num_envs": 1,
        "evaluation": {"kwargs": {"reward": 2.0, "max_episode_steps": 150}},
    }
    result, metrics = train_small(
        tmp_path,
        env,
        **SHORT | {"train": {"total_steps": 8000}, "evolution": {"generations": 50, "pooling": False}},
    )
    assert any(row["evaluation_episodes"] for row in metrics)
    assert {row["fitness"] for row in metrics} == {100}
    assert result.score == evopuffer.evaluate(tmp_path, 3).mean == play(evopuffer.load_policy(tmp_path), 1) == 300
    assert read_rows(tmp_path / "generations.jsonl")[-1]["worker_restarts"] == 0
