"""Stepping envs in worker processes, tested on real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import evopuffer
from evopuffer.config.ppo import PLAIN_PPO
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import Buffers, BufferShape
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.stepping import BufferGroupPlan, Command, EnvTimeout, SerialStepper, Watchdog
from evopuffer.envs.vec_env import best_worker_count, measure_step_seconds
from evopuffer.envs.workers import WorkerPool
from evopuffer.errors import EnvError

import probe_envs
from helpers import (
    FIXED_SHAPES,
    SIGKILL,
    alive,
    background,
    needs_posix,
    probe,
    read_rows,
    small_config,
    train_small,
    wait_until,
    write_config,
)
from learning import batches_learned_from

BUFFER_GROUPS = [np.array([0, 2, 4, 6]), np.array([1, 3, 5])]


def started_stepper(env, workers):
    adapter = find_adapter(EnvConfig(**env))
    shape, plans = BufferShape.of(adapter.agent_spec, 7), [BufferGroupPlan(adapter, rows) for rows in BUFFER_GROUPS]
    stepper = WorkerPool(shape, plans, workers, 60, 2) if workers else SerialStepper(Buffers(shape), plans, 60)
    stepper.buffers.active[:], stepper.buffers.seeds[:] = True, 100 + np.arange(7)
    run_both_groups(stepper, Command.RESET)
    return closing(stepper)


def run_both_groups(stepper, command):
    stepper.send(command, 0)
    stepper.send(command, 1)
    stepper.wait(0)
    stepper.wait(1)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_trajectories_equal_those_of_the_raw_envs(env_id, workers):
    envs = [gymnasium.make(env_id, max_episode_steps=20) for _ in range(7)]
    latest = [env.reset(seed=100 + row)[0] for row, env in enumerate(envs)]
    rng = np.random.default_rng(0)
    with started_stepper({"id": env_id, "kwargs": {"max_episode_steps": 20}}, workers) as stepper:
        buffers = stepper.buffers
        for _ in range(70):
            np.testing.assert_array_equal(buffers.observations, latest)
            buffers.actions[:, 0] = rng.integers(2, size=7) if env_id == "CartPole-v1" else rng.uniform(-1, 1, 7)
            run_both_groups(stepper, Command.STEP)
            for row, (env, raw) in enumerate(zip(envs, buffers.actions, strict=True)):
                latest[row], *outcome, _ = env.step(int(raw[0]) if env_id == "CartPole-v1" else 2 * raw)
                assert [buffers.rewards[row], buffers.terminated[row], buffers.truncated[row]] == outcome
                if any(outcome[1:]):
                    np.testing.assert_array_equal(buffers.final_observations[row], latest[row])
                    latest[row] = env.reset()[0]


def test_the_final_observation_is_copied_before_the_reset():
    with started_stepper(probe("SameArray", max_episode_steps=3), 0) as stepper:
        for _ in range(3):
            run_both_groups(stepper, Command.STEP)
        assert (stepper.buffers.final_observations == 3).all()
        assert (stepper.buffers.observations == 0).all()


def test_a_buffer_group_steps_while_the_trainer_does_something_else():
    with started_stepper(probe("SameArray"), 2) as pool:
        pool.send(Command.STEP, 0)
        wait_until(lambda: (pool.buffers.observations[BUFFER_GROUPS[0]] == 1).all())
        pool.wait(0)
        assert (pool.buffers.observations[BUFFER_GROUPS[1]] == 0).all()


def train_faulty(folder, fault, place, workers, culprit=0):
    probe_envs.Faulty.built = 0
    # An env named by its class is told its index. If every copy failed, either of two workers could report first.
    env = probe("Faulty", fault=fault, place=place, trainer=os.getpid(), culprit=culprit) | {"id": "probe_envs:Faulty"}
    train_small(folder, env | {"workers": workers, "timeout": 60 if fault != "hang" else 4 if workers else 0.5})


@pytest.mark.parametrize("place", ["constructor", "reset", "step"])
@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, r"(?s)env 1 failed in (its )?PLACE.*probe_envs.py.*the simulator caught fire"),
        ("raise", 2, r"(?s)env 1 failed in (its )?PLACE.*probe_envs.py.*the simulator caught fire"),
        ("exit", 2, "env 1 ended with exit code 7"),
        ("kill", 1, "env 1 ended with (signal|exit code) 9"),
        ("hang", 1, "env 1 hung for 4 s"),
        ("hang", 0, "env 1 hung for 0.5 s"),
    ],
    ids=["raise-serial", "raise", "exit", "kill", "hang", "hang-serial"],
)
def test_a_failing_env_is_named_with_the_cause(tmp_path, fault, workers, message, place):
    before = psutil.Process().children()
    with pytest.raises(EnvError, match=message.replace("PLACE", place)):
        train_faulty(tmp_path, fault, place, workers, culprit=1)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("fault", "place", "message"),
    [
        ("nan", None, "env 0 returned NaN or inf in its observation"),
        ("nan", "end", "env 0 returned NaN or inf in its final observation"),
        ("inf", None, "env 0 returned NaN or inf in its reward"),
        ("shape", None, r"(?s)env 0 failed in step.*shape \(2,\) does not fit"),
    ],
)
@pytest.mark.parametrize("is_checked", [True, False], ids=["at start-up", "in training"])
def test_unusable_output_is_named_before_anything_learns(tmp_path, monkeypatch, fault, place, message, is_checked):
    if not is_checked:
        monkeypatch.setattr("evopuffer.runner.warn_of_faults", lambda *arguments: None)
    with pytest.raises(EnvError, match=message):
        train_faulty(tmp_path, fault, place, workers=0)
    assert [log.read_text() for log in tmp_path.glob("metrics.jsonl")] == ([] if is_checked else [""])


def test_an_env_that_hangs_as_it_is_first_looked_at_is_named(tmp_path):
    env = probe("Faulty", fault="hang", place="reset", trainer=0) | {"timeout": 0.5}
    with pytest.raises(EnvError, match=r"env 0 hung for 0\.5 s"):
        train_small(tmp_path, env)


def flaky(folder, fault, failures, **settings):
    (folder / "tokens").mkdir()
    for number in range(failures):
        (folder / "tokens" / str(number)).touch()
    return probe("Flaky", folder=str(folder / "tokens"), fault=fault) | {"workers": 2, **settings}


@pytest.mark.parametrize(("fault", "surplus"), [("raise", 0), ("kill", 0), ("hang", 0), ("exit", 2)])
def test_a_crashed_worker_is_replaced_and_its_episodes_count_for_nothing(tmp_path, capsys, fault, surplus):
    before = psutil.Process().children()
    env = flaky(tmp_path, fault, 2, restarts=2, timeout=5 if fault == "hang" else 60, surplus_envs=surplus)
    result, metrics = train_small(tmp_path / "run", env, fitness={"episodes": 400})

    # A half episode that was kept, or joined to the next, would return something else.
    assert {(row["fitness"], row["fitness_standard_error"]) for row in metrics} == {(10, 0)}
    assert json.loads((result.run_dir / "summary.json").read_text())["worker_restarts"] == 2
    assert read_rows(result.run_dir / "generations.jsonl")[-1]["worker_restarts"] == 2
    assert capsys.readouterr().err.count("its worker is replaced") == 2
    assert psutil.Process().children() == before


def test_an_episode_lost_in_evaluation_is_played_again(tmp_path):
    env = flaky(tmp_path, "exit", 0, restarts=1)
    result, _ = train_small(tmp_path / "run", env | {"workers": "auto"})
    (tmp_path / "tokens" / "one").touch()
    assert evopuffer.evaluate(result.run_dir, 20).returns == [10] * 20
    assert not (tmp_path / "tokens" / "one").exists()


def test_one_crash_too_many_ends_the_run_with_its_last_checkpoint_whole(tmp_path):
    env = flaky(tmp_path, "exit", 2, restarts=1, workers=1, num_envs=1)
    with pytest.raises(EnvError, match=r"env \d+ ended with exit code 7\nall 1 of env.restarts are used up"):
        train_small(
            tmp_path / "run",
            env,
            ppo={"horizon": 10},
            evolution={"generations": 1000, "strategy": "none"},
            train={"total_steps": 1000},
        )
    assert evopuffer.resume(tmp_path / "run", quiet=True).score == 10


def test_surplus_envs_fill_a_rollout_while_one_lags_and_every_trajectory_stays_whole():
    env = {"id": "probe_envs:Uneven", "num_envs": 4, "surplus_envs": 8, "workers": 2}
    ppo = {"horizon": 20, "gamma": 1, "gae_lambda": 1, "normalize_observations": False, "normalize_rewards": False}
    ppo |= PLAIN_PPO
    rollouts, _ = batches_learned_from(small_config(env=env, population={"size": 1}, ppo=ppo), 3)
    indices, times = np.concatenate([samples.features for samples in rollouts]).T
    assert all(4 * 20 - 3 < len(samples.features) <= 4 * 20 for samples in rollouts)
    assert 0 < (indices == 0).sum() < (indices == 3).sum()
    for index in set(indices):
        assert times[indices == index].tolist() == [step % 7 for step in range((indices == index).sum())]
    for samples in rollouts:
        for step, (index, time_then) in enumerate(samples.features):
            if (samples.features[step:] == [index, 6]).all(axis=1).any():
                assert samples.returns[step] == pytest.approx(sum(range(int(time_then) + 1, 8)), abs=1e-3)


@pytest.mark.parametrize("engine", ["fused", "stacked"])
def test_two_workers_at_their_own_pace_give_the_run_that_lockstep_gives(tmp_path, monkeypatch, engine):
    def metrics(workers):
        env = {"id": "CartPole-v1", "workers": workers, "kwargs": {"max_episode_steps": 15}}
        evolution = {"genes": {"horizon": {"min": 16, "max": 32}}, "architecture": {"rate": 0}}
        sections = {"evolution": evolution, "train": {"engine": engine, "total_steps": 4000}}
        return train_small(tmp_path / str(workers), env, **sections)[1]

    in_lockstep = metrics(0)
    monkeypatch.setattr("evopuffer.run.cluster.usable_cores", lambda: {0, 1})
    monkeypatch.delattr("evopuffer.ppo.collect.Collector._step_in_lockstep")
    assert metrics(2) == in_lockstep


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "game_envs:Signal"])
def test_a_trainer_that_steps_half_of_the_envs_gives_the_run_of_one_that_steps_all(tmp_path, monkeypatch, env_id):
    def run(workers):
        env, stepped_here = {"id": env_id, "workers": workers, "num_envs": 2}, set()

        def send(stepper, command, group):
            stepped_here.update(stepper._plans[group].rows.tolist())
            serial_send(stepper, command, group)

        monkeypatch.setattr(SerialStepper, "send", send)
        sections = {"evolution": FIXED_SHAPES, "train": {"total_steps": 6000}}
        result, metrics = train_small(tmp_path / str(workers), env, fitness={"max_episode_steps": 20}, **sections)
        return (result.score, metrics), len(stepped_here)

    serial_send = SerialStepper.send
    # The checks at the start step copies of their own.
    for check in ("runner.warn_of_faults", "runner.refuse_zero_sum_cooperation"):
        monkeypatch.setattr(f"evopuffer.{check}", lambda *arguments: None)
    monkeypatch.setattr("evopuffer.run.cluster.usable_cores", lambda: {0, 1})
    monkeypatch.setattr("evopuffer.envs.vec_env.measure_step_seconds", lambda *arguments: 1.0)
    monkeypatch.setattr("evopuffer.envs.vec_env.best_worker_count", lambda *arguments: 1)
    (alone, all_rows), (shared, own_rows) = run(0), run("auto")
    assert shared == alone
    assert own_rows == all_rows // 2


@needs_posix
def test_a_hang_in_one_long_sleep_is_interrupted():
    with closing(Watchdog(0.1)) as watchdog, pytest.raises(EnvTimeout), watchdog:
        time.sleep(600)


@pytest.mark.parametrize("workers", [0, 1])
@needs_posix
def test_a_run_that_is_suspended_for_longer_than_the_timeout_goes_on(tmp_path, workers):
    env = probe("Gated", folder=str(tmp_path)) | {"workers": workers, "timeout": 4}
    sections = {"population": {"size": 1}, "train": {"total_steps": 1000}}
    config = write_config(tmp_path / "config.yaml", small_config(tmp_path / "run", env, **sections))
    with background("-m", "evopuffer", "train", "--config", config) as trainer:
        wait_until((tmp_path / "waiting").exists)
        everyone = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children()]
        for process in everyone:
            process.suspend()
        time.sleep(5)
        for process in everyone:
            process.resume()
        time.sleep(1)
        (tmp_path / "open").touch()
        printed, errors = trainer.communicate(timeout=90)
    assert trainer.returncode == 0, errors
    assert "scores 10 " in printed


def test_without_posix_calls_a_hang_in_python_code_is_interrupted(tmp_path, monkeypatch):
    monkeypatch.delattr(signal, "pthread_kill", raising=False)
    with pytest.raises(EnvError, match=r"env 1 hung for 0\.5 s"):
        train_faulty(tmp_path, "hang", "step", 0, culprit=1)


@pytest.mark.parametrize("ending", ["finishes", "is killed", "times out"])
def test_without_posix_calls_workers_train_and_leave_nothing_behind(tmp_path, ending):
    children, temporary = tmp_path / "children", tmp_path / "temporary"
    children.mkdir()
    temporary.mkdir()
    env = probe("Parent", folder=str(children), hang=ending != "finishes") | {"workers": 2}
    env |= {"timeout": 5 if ending == "times out" else 600}
    config = small_config(tmp_path / "run", env, population={"size": 1}, train={"total_steps": 2000})
    command = "-m", "evopuffer", "train", "--config", write_config(tmp_path / "config.yaml", config)
    with background(*command, env=os.environ | {"TEST_WITHOUT_POSIX_CALLS": "1", "TMPDIR": str(temporary)}) as trainer:
        wait_until(lambda: any(children.iterdir()))
        if ending == "is killed":
            trainer.kill()
        printed, errors = trainer.communicate(timeout=90)
    assert {"finishes": "scores 10 " in printed, "is killed": not errors, "times out": "hung for 5 s" in errors}[ending]
    wait_until(lambda: not any(alive(int(child.name)) for child in children.iterdir()), seconds=30)
    assert list(temporary.iterdir()) == []


def test_an_env_registered_in_a_script_with_no_main_guard_runs_in_workers(tmp_path):
    script = """
        import gymnasium, evopuffer
        from gymnasium.envs.classic_control import CartPoleEnv
        print("the script ran")

        class Local(CartPoleEnv):
            pass

        gymnasium.register("Local-v0", Local, max_episode_steps=50)
        for workers in (0, 2):
            env = {"id": "Local-v0", "workers": workers, "num_envs": 2}
            train = {"total_steps": 3000, "run_dir": f"run{workers}"}
            evopuffer.train({"env": env, "population": {"size": 1}, "train": train}, quiet=True)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "the script ran\n"
    assert (tmp_path / "run2/metrics.jsonl").read_text() == (tmp_path / "run0/metrics.jsonl").read_text() != ""


@pytest.mark.parametrize("hang", [False, True], ids=["stepping", "hung"])
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, SIGKILL], ids=lambda sent: sent.name)
@needs_posix
def test_a_signal_to_the_trainer_leaves_nothing_behind(tmp_path, sent, hang):
    children = tmp_path / "children"
    children.mkdir()
    shared_memory = set(Path("/dev/shm").glob("*"))
    settings = {"env.kwargs.folder": children, "env.kwargs.hang": hang, "env.workers": 2, "env.num_envs": 2}
    settings |= {"population.size": 2, "train.total_steps": 1e12, "train.run_dir": tmp_path / "run"}
    arguments = [f"--{key}={value}" for key, value in settings.items()]
    with background("-m", "evopuffer", "train", "probe_envs:Parent-v0", *arguments) as trainer:
        wait_until(lambda: len(list(children.iterdir())) >= (2 if hang else 4))
        descendants = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
        # The signal goes to the whole process group, as it does from a terminal.
        os.killpg(trainer.pid, sent)
        if hang and sent == signal.SIGINT:
            # A hung run cannot save. A second Ctrl-C gives up on that; after SIGTERM it gives up by itself.
            time.sleep(2)
            os.killpg(trainer.pid, sent)
        errors = trainer.communicate(timeout=90)[1]

    assert trainer.returncode == (-sent if sent == SIGKILL else 128 + sent)
    assert len(descendants) >= 4
    wait_until(lambda: not any(map(alive, descendants)), seconds=30)
    assert "Traceback" not in errors
    assert set(Path("/dev/shm").glob("*")) <= shared_memory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_buffers_do_not_depend_on_the_size_of_dev_shm():
    with started_stepper({"id": "CartPole-v1"}, 1):
        (worker,) = psutil.Process().children()
        mappings = Path(f"/proc/{worker.pid}/maps").read_text()
    assert "memfd:evopuffer" in mappings
    assert "/dev/shm" not in mappings


@pytest.mark.parametrize(
    ("step_seconds", "envs", "total_steps", "cores", "expected"),
    [
        (1e-6, 64, 10**6, 2, 0),  # A step is cheaper than handing it to a worker.
        (50e-6, 8, 10**6, 2, 1),  # Waking two workers would cost more than the steps, so the trainer takes half.
        (1e-3, 8, 10**6, 2, 2),
        (50e-6, 64, 10**6, 1, 0),
        (50e-6, 64, 5000, 2, 0),  # The run is over before a worker has started.
        (1e-2, 60, 10**6, 16, 15),  # The trainer keeps a core.
        (1e-2, 3, 10**6, 16, 3),
    ],
)
def test_auto_takes_workers_only_where_they_save_time(step_seconds, envs, total_steps, cores, expected):
    assert best_worker_count(step_seconds, envs, total_steps, cores) == expected


def test_auto_measures_the_env_itself(monkeypatch):
    clock = [0.0]

    def slow_outcome(env, action):
        clock[0] += 0.02
        return 0.0, False

    monkeypatch.setattr(probe_envs.Constant, "outcome", slow_outcome)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert measure_step_seconds(find_adapter(EnvConfig(**probe("Constant"))), 60) == pytest.approx(0.02)
