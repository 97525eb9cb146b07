"""The choice of device, and the defaults that follow a large batch."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import evopuffer
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.resolver import EnvFacts, resolve
from evopuffer.envs.lookup import find_adapters
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import templates_for
from evopuffer.run.cluster import Cluster
from evopuffer.run.devices import choose_device
from evopuffer.run.env_facts import measure_env

from helpers import ROOT, free_port

CNN = {"env.id": "pixel_envs:Catch"}


def config_of(settings):
    return load_settings({"env": {"id": "CartPole-v1"}}, by_key_path(settings))


def chosen(settings, gpus=1, processes=1):
    config, cluster = config_of(settings), Cluster()
    cluster.cores, cluster.exchange = 8, lambda value: [value] * processes
    if processes > 1:
        cluster.size, cluster.local_world_size, cluster.gpus, cluster.gpu = (
            processes,
            processes,
            gpus,
            "cuda:1" if gpus else None,
        )
    with mock.patch("evopuffer.run.devices._gpu_count", return_value=gpus):
        return choose_device(config, cluster, templates_for(config.network, find_adapters(config).training.agent_spec))


@pytest.mark.parametrize(("processes", "gpu"), [(1, "cuda"), (2, "cuda:1")])
@pytest.mark.parametrize(
    ("settings", "takes_gpu", "reason"),
    [
        ({}, False, "networks this small"),
        ({"env.num_envs": 1024}, True, "this large"),
        ({"network.hidden": [512, 512]}, True, "this large"),
        ({"network.recurrent": "lstm"}, False, "networks this small"),
        ({"network.recurrent": "lstm", "network.lstm_size": 512}, True, "this large"),
        (CNN, True, "a CNN"),
        ({"env.id": "tensor/cartpole"}, True, "the env runs there"),
        ({"train.device": "cuda"}, True, "set by train.device"),
        (CNN | {"train.device": "cpu"}, False, "set by train.device"),
        ({"train.engine": "fused", "network.hidden": [512, 512]}, False, "fused"),
    ],
)
def test_a_gpu_is_taken_where_it_should_be_faster(settings, takes_gpu, reason, processes, gpu):
    device = chosen(settings, 2, processes)
    assert device.name == (gpu if takes_gpu else "cpu")
    assert reason in device.reason


@pytest.mark.parametrize("processes", [1, 2])
def test_without_a_gpu_auto_says_so(processes):
    assert chosen(CNN, 0, processes) == ("cpu", "no GPU is available")


@pytest.mark.parametrize(
    ("settings", "gpus", "processes", "message"),
    [
        (
            CNN,
            2,
            4,
            r"more processes \(4\) than GPUs \(2\); lower the launcher's --num_processes",
        ),
        ({"train.device": "cuda:0"}, 2, 2, "every process on one GPU"),
        ({"train.device": "cuda:1"}, 1, 1, "PyTorch finds 1 CUDA devices"),
        ({"train.device": "cuda", "train.engine": "fused"}, 1, 1, "only on the CPU"),
    ],
)
def test_a_gpu_that_cannot_be_had_is_refused(settings, gpus, processes, message):
    with pytest.raises(ConfigError, match=message):
        chosen(settings, gpus, processes)


@pytest.mark.parametrize(
    ("settings", "islands"),
    [
        ({}, [4] * 4),
        ({"env.id": "tensor/cartpole"}, [2] * 4),
        ({"population.size": 8}, [2] * 4),
        ({"population.size": 32}, [4] * 8),
        ({"population.size": 8, "population.island_size": 8}, [8]),
    ],
)
def test_each_of_four_gpus_gets_whole_islands_unless_the_config_says_otherwise(settings, islands):
    config = resolve(load_config({"env": {"id": "CartPole-v1"}}, by_key_path(settings)), gpus=4)
    assert list(map(len, config.population.islands())) == islands
    assert config.evolution.share_across_processes


WITH_TWO_GPUS = """
import types, torch
from evopuffer.run.distributed import join_cluster
torch.cuda.is_available, torch.cuda.device_count, torch.cuda.set_device = lambda: True, lambda: 2, print
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=device)
with join_cluster() as cluster:
    print(torch.distributed.get_backend(), cluster.gpus, cluster.exchange(cluster.gpu))
"""


def test_processes_with_gpus_need_neither_nccl_nor_a_local_rank():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", WITH_TWO_GPUS]
    started = [
        subprocess.Popen(command, env=os.environ | meeting | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    for rank, process in enumerate(started):
        assert process.communicate(timeout=60)[0].endswith(f"cuda:{rank}\ngloo 2 ['cuda:0', 'cuda:1']\n")


@pytest.mark.parametrize(
    ("settings", "envs", "horizon", "minibatch"),
    [
        ({}, 2, 128, 128),
        ({"env.num_envs": 1024}, 1024, 32, 4096 * 32 // 8),
        ({"env.num_envs": 1024, "ppo.horizon": 16}, 1024, 16, 4096 * 16 // 8),
        ({"env.num_envs": 1024, "ppo.minibatch_size": 100}, 1024, 32, 100),
        ({"env.id": "tensor/cartpole", "train.total_steps": 10**5}, 16, 32, 256),
        ({"env.id": "tensor/cartpole"}, 64, 32, 512),
        ({"env.id": "tensor/cartpole", "train.total_steps": 10**9}, 8192, 32, 65_536),
        ({"env.id": "gymnax/CartPole-v1", "train.total_steps": 10**9, "population.size": 64}, 256, 32, 2048),
    ],
)
def test_defaults_follow_the_batch(settings, envs, horizon, minibatch):
    config = config_of(settings)
    assert (config.env.num_envs, config.ppo.horizon, config.ppo.minibatch_size) == (envs, horizon, minibatch)


@pytest.mark.parametrize(
    ("is_native", "steps", "members", "envs", "passes", "rate"),
    [
        (False, 10**6, 4, 2, 14, 3e-4),
        (True, 10**5, 4, 2, 14, 1e-3),
        (True, 10**6, 2, 32, 3, 2e-3),
        (True, 10**9, 2, 128, 3, 3e-4),
    ],
)
def test_a_native_env_with_steps_to_spare_gets_fewer_passes(is_native, steps, members, envs, passes, rate):
    config = resolve(
        load_config({"env": {"id": "any"}, "train": {"total_steps": steps}}), EnvFacts(is_native=is_native)
    )
    assert (config.population.size, config.env.num_envs, config.ppo.passes(is_mlp=True)) == (members, envs, passes)
    assert config.ppo.learning_rate == (rate, 0)
    assert config.evolution.genes.epochs.largest == (2 if passes == 3 else 10)


def test_a_run_finds_out_that_a_users_env_is_native(tmp_path):
    env = {"id": str(ROOT / "envs/templates/single_agent.py")}
    with evopuffer.Trainer({"env": env, "train": {"run_dir": tmp_path}}, quiet=True) as trainer:
        generation = next(trainer.generations())
    assert [member.genes["reuse_rollouts"] for member in generation.members] == [0, 0]
    assert generation.steps % (64 * 32) == 0


@pytest.mark.parametrize(
    ("settings", "gpus", "members"),
    [({}, 0, 1), ({}, 1, 4), ({"train.device": "cpu"}, 1, 1), ({"evolution.gene_rate": 0.5}, 0, 4)],
)
def test_images_on_a_cpu_get_one_agent_unless_the_config_describes_a_search(settings, gpus, members):
    typed = load_config({}, by_key_path(CNN | settings))
    with mock.patch("evopuffer.run.devices._gpu_count", return_value=gpus):
        facts = measure_env(typed, find_adapters(resolve(typed)).training, find_adapters, Cluster())
    config = resolve(typed, facts)
    assert (config.population.size, config.batch_envs) == (members, 8)
