"""Builders that several test files share."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import evopuffer
from evopuffer.config.genes import RECIPE_GENES
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.spaces.actions import Head
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import new_network
from evopuffer.networks.spec import NetworkSpec, templates_for
from evopuffer.pbt.initial import initial_population

ROOT = Path(__file__).resolve().parents[1]
ENGINES = ["fused", "stacked"]
DISCRETE = Head(choices=(3,))
CONTINUOUS = Head(dimensions=2)
# The bounds lie to one side of a new actor's means, so that the bound loss has a part in every gradient.
BOUNDED = Head(dimensions=3, bounds=((0, 1.0, 3.0), (2, -4.0, -1.5)))
MIXED = Head(choices=(4, 2, 3), dimensions=3, squashed=(0, 2))

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, pipes, terminals or permissions")
# Windows has no SIGKILL, and a test that sends it is skipped there.
SIGKILL = getattr(signal, "SIGKILL", signal.SIGABRT)


def random_network(rng, head=DISCRETE, actor=(16, 16), critic=None, activation="tanh", inputs=5, trunk=None, state=0):
    """A network with no zero or tiny tensor, in which a wrong gradient could hide."""
    spec = NetworkSpec(inputs, head, tuple(actor), tuple(critic or actor), activation, trunk, state)
    network = new_network(spec, NetworkConfig(first_layer_init="orthogonal", log_std_init=0), rng)
    weights = {
        name: tensor
        + (
            0.5 / np.sqrt(tensor[0].size if tensor.ndim == 4 else tensor.shape[-1]) * rng.standard_normal(tensor.shape)
        ).astype(np.float32)
        for name, tensor in network.weights.items()
    }
    return replace(network, weights=weights)


def plain_inputs(features):
    """For a network with no trunk."""
    return Inputs(features, np.zeros((len(features), 0), np.uint8), np.zeros((len(features), 0, 2, 0), np.float32))


def first_generation(config):
    agent_spec = find_adapters(config).training.agent_spec
    templates = templates_for(config.network, agent_spec)
    return initial_population(config, agent_spec, templates), templates


def assert_same_tensors(actual, expected, **tolerances):
    """Exactly the same unless tolerances are given."""
    assert set(actual) == set(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], err_msg=name, **{"rtol": 0, **tolerances})


FEW_PASSES = {"critic_epochs": 0, "minibatch_size": 512}
"""PPO settings for a test that needs no learning. On the stacked engine, time goes with the number of minibatches."""
FIXED_SHAPES = {"architecture": {"rate": 0}}
"""Evolution settings for a test that needs no change of shape. They spare a new process the import of AgileRL."""
NO_RECIPES = {"genes": dict.fromkeys(RECIPE_GENES, "frozen")}
"""Evolution settings under which the only challengers are shapes."""
COPYING = {"pooling": False, "noise_gate": 0}
"""Evolution settings for a test that needs many children. In every generation a member becomes a copy of another."""


def small_config(run_dir=None, env="native/cartpole", **sections):
    """The default search, in a run of a second or so. Each keyword is a section whose keys are merged in."""
    config = {
        "env": {"num_envs": 4, "workers": 0} | ({"id": env} if isinstance(env, str) else env),
        "population": {"size": 4},
        "network": {"hidden": [16, 16]},
        "ppo": {"horizon": 32, "minibatch_size": 128, "target_kl": None},
        "q_critic": {"updates_per_step": 0.03},
        "evolution": {"generations": 5},
        "fitness": {"pick_episodes": 2, "score_episodes": 4},
        "train": {"total_steps": 10_000, "threads": 1, "run_dir": run_dir and str(run_dir)},
    }
    return sections | {name: keys | sections.get(name, {}) for name, keys in config.items()}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run_command(*arguments, cwd, **options):
    command = [sys.executable, "-m", "evopuffer", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False, **options)


def with_path(folder):
    """The environment for a process that is to import from there first."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def play(policy, episodes, first_seed=0):
    """Greedy returns from a plain loop over the policy's own env."""
    returns = []
    with policy.make_env() as env:
        for episode in range(episodes):
            observation, info = env.reset(seed=first_seed + episode)
            policy.reset()
            total, ended = 0.0, False
            while not ended:
                mask = env.unwrapped.action_masks() if hasattr(env.unwrapped, "action_masks") else None
                observation, reward, terminated, truncated, info = env.step(policy.act(observation, mask, info=info))
                total, ended = total + reward, terminated or truncated
            returns.append(total)
    return np.array(returns)


def play_game(policy, episodes):
    """The same for several agents: the sums of their returns."""
    env, returns = policy.make_env(), []
    for seed in range(episodes):
        start, total = env.reset(seed=seed), 0.0
        policy.reset()
        while env.agents and start:
            observations, infos = start
            actions = policy.act({agent: observations[agent] for agent in env.agents}, info=infos)
            observations, rewards, _, _, infos = env.step(actions)
            start, total = (observations, infos), total + sum(rewards.values())
        while env.agents:
            observation, reward, terminated, truncated, _ = env.last()
            agent, total = env.agent_selection, total + reward
            env.step(None if terminated or truncated else policy.act({agent: observation})[agent])
        returns.append(total)
    return returns


def train_small(run_dir, env="native/cartpole", **sections):
    """Train quietly, and return the result and the rows of metrics.jsonl."""
    result = evopuffer.train(small_config(run_dir, env, **sections), quiet=True)
    return result, read_rows(result.run_dir / "metrics.jsonl")


def probe(name, **kwargs):
    """The `env` section for one of probe_envs.py."""
    return {"id": f"probe_envs:{name}-v0", "kwargs": kwargs}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_config(path, config):
    path.write_text(json.dumps(config))
    return path


def checkpoints(run_dir):
    return sorted(path for path in Path(run_dir).glob("checkpoints/*-generation-*") if not path.suffix)


def assert_resumes_exactly(run_dir, copy, kept):
    """Resume a copy of a finished run that has only its first `kept` checkpoints."""
    shutil.copytree(run_dir, copy)
    assert len(checkpoints(copy)) > kept + 1
    for path in checkpoints(copy)[kept:]:
        shutil.rmtree(path)
    (copy / "summary.json").unlink()
    evopuffer.resume(copy, quiet=True)
    for name in ("metrics.jsonl", "best/policy.safetensors"):
        assert (copy / name).read_bytes() == (run_dir / name).read_bytes()


@contextmanager
def background(*command, **options):
    """A Python process that can import the probe envs. It and its group are killed if it outlives the test."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT / "tests"}
    with subprocess.Popen([sys.executable, *map(str, command)], start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in (*psutil.Process(process.pid).children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


@contextmanager
def in_a_terminal(*command, **options):
    """Yield a Python process in a terminal of 24 by 80, and the descriptor by which to read and type there."""
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    environment = {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": environment | {"TERM": "xterm"}}
    with background(*command, **streams | options) as process:
        os.close(theirs)
        yield process, ours
    os.close(ours)


def read_terminal(terminal, until=None):
    """Read until that text has appeared, or else until the process has closed the terminal."""
    output = b""
    with suppress(OSError):
        while not (until and until in output) and (chunk := os.read(terminal, 4096)):
            output += chunk
    return output


def train_on_defaults(run_dir, name, steps, kwargs=None, quiet=True, **sections):
    """Train on one of awkward_envs.py with the default search and learner, and return the run's summary."""
    config = {
        "env": {"id": f"awkward_envs:{name}", "kwargs": kwargs or {}, "workers": 0},
        "evolution": FIXED_SHAPES,
        "train": {"total_steps": steps, "run_dir": str(run_dir), "threads": 1},
    }
    evopuffer.train(sections | {name: keys | sections.get(name, {}) for name, keys in config.items()}, quiet=quiet)
    return json.loads(Path(run_dir, "summary.json").read_text())


def free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]
