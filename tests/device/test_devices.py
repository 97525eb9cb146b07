"""The choice of device, and the defaults that follow a large batch."""

from unittest import mock

import pytest

from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_settings
from evopuffer.envs.lookup import find_adapters
from evopuffer.errors import ConfigError
from evopuffer.networks.spec import templates_for
from evopuffer.run.cluster import Cluster
from evopuffer.run.devices import choose_device, shares_across_processes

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


def test_processes_share_steps_only_on_cpus_unless_the_config_asks():
    assert [shares_across_processes(config_of({}), on_gpu) for on_gpu in (False, True)] == [True, False]
    assert not shares_across_processes(config_of({"env.id": "tensor/cartpole"}), False)
    assert shares_across_processes(config_of({"evolution.share_across_processes": True}), True)


@pytest.mark.parametrize(
    ("settings", "envs", "horizon", "minibatch"),
    [
        ({}, 2, 128, 128),
        ({"env.num_envs": 1024}, 1024, 32, 4096 * 32 // 8),
        ({"env.num_envs": 1024, "ppo.horizon": 16}, 1024, 16, 4096 * 16 // 8),
        ({"env.num_envs": 1024, "ppo.minibatch_size": 100}, 1024, 32, 100),
        ({"env.id": "tensor/cartpole"}, 16, 32, 256),
        ({"env.id": "tensor/cartpole", "train.total_steps": 10**9}, 1024, 32, 16_384),
        ({"env.id": "gymnax/CartPole-v1", "train.total_steps": 10**9, "population.size": 64}, 64, 32, 1024),
    ],
)
def test_defaults_follow_the_batch(settings, envs, horizon, minibatch):
    config = config_of(settings)
    assert (config.env.num_envs, config.ppo.horizon, config.ppo.minibatch_size) == (envs, horizon, minibatch)
