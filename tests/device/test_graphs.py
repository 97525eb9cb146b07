"""A rollout on the device waits for nothing, and its steps and the gradient steps can be captured and replayed."""

import gc
import json
import re
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evopuffer.errors import ConfigError
from evopuffer.learners.engine import Engine
from evopuffer.learners.torch import graphs
from evopuffer.learners.torch.collect import DeviceCollector
from evopuffer.learners.torch.graphs import Graphed
from evopuffer.learners.torch.link import DeviceLink

from device_envs import devices, needs_cuda, on_device
from helpers import small_config, train_small
from learning import (
    collect_and_update,
    started_training,
)

CASES = {
    "mlp": {"env": "tensor/cartpole"},
    "lstm": {"env": on_device("Match", masked=True, late=True), "network": {"recurrent": "lstm", "lstm_size": 4}},
    "box": {"env": on_device("Faulty")},
    "images": {"env": on_device("Spot"), "network": {"latent": 8}},
}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class RefusesHostOperands(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        # A number that has been wrapped in a tensor travels with the kernel's launch.
        assert not any(own.is_cpu and own.dim() for own in tensors_in(args, kwargs, result)), f"{operation} moves data"
        return result


class RefusesHostData(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor), "a tensor is made from the host's data"
        if function.__name__ in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            assert not any(isinstance(own, list | np.ndarray) for own in indices), "an index comes from the host"
        # The meta device has no generators.
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "generator"})


@contextmanager
def without_transfers():
    """On the meta device tensors have no values, so any read of one fails by itself."""
    with (
        RefusesHostOperands(),
        RefusesHostData(),
        mock.patch.object(DeviceLink, "to_device", side_effect=AssertionError),
    ):
        yield


@pytest.mark.parametrize("sections", CASES.values(), ids=CASES)
def test_the_steps_of_a_rollout_make_no_transfer_and_read_no_value(sections):
    config = small_config(**sections, population={"size": 2}, ppo={"horizon": 4})
    with mock.patch("torch.Generator", return_value=torch.Generator()), started_training(config, "meta") as training:
        training.collector._build_steps(training.policies["agent"])
        with without_transfers(), mock.patch.object(DeviceCollector, "_read_back") as read_back:
            training.collect(0)
        read_back.assert_called_once_with(4)
        with pytest.raises(RuntimeError, match="meta tensor"):
            training.collector._read_back(4)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x[[0, 1]],
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x + torch.tensor([1.0], device=x.device),
    ],
)
def test_the_check_for_transfers_catches_each_kind(fault):
    on_meta = torch.zeros(3, device="meta")
    with pytest.raises((AssertionError, RuntimeError)), without_transfers():
        fault(on_meta)


@needs_cuda
@pytest.mark.parametrize("name", ["mlp", "box", "images"])
def test_cuda_itself_sees_no_synchronization_in_a_rollout(name):
    with started_training(small_config(**CASES[name]), "cuda") as training:
        # A step's capture compares its replay with it, which has to wait.
        collect_and_update(training)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with mock.patch.object(DeviceCollector, "_read_back"):
                training.collect(0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not graphs.eager_steps


class Recording(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: the same operations again, on the same memory, with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            is_by_position = operation == torch.ops.aten.index.Tensor and all(
                own.dtype != torch.bool for own in tensors_in(args[1])
            )
            if not is_by_position:
                raise RuntimeError(f"{operation} waits for the device")
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Detached aliases keep their shapes, whatever is later done to the originals in place.
            self.calls.append(
                torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.Tensor.detach, (operation, args, kwargs or {}, result)
                )
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def graphs_on(device, is_on):
    """Yield the list of the steps that have been captured."""
    captured, real_capture = [], graphs.capture

    def capture(step, on):
        captured.append(step)
        if device == "cuda":
            return real_capture(step, on)
        with Recording() as recording:
            step()
        return recording.replay

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs, "has_graphs", return_value=is_on))
        stack.enter_context(mock.patch.multiple(graphs, capture=capture, eager_steps=set()))
        yield captured


@devices
@pytest.mark.parametrize("sections", CASES.values(), ids=CASES)
def test_a_search_that_replays_graphs_is_the_search_that_runs_eagerly(tmp_path, device, sections):
    evolution = {"generations": 4, "noise_gate": 0}
    settings = {"ppo": {"horizon": 8, "minibatch_size": 64}, "population": {"size": 2}, "evolution": evolution}
    results = []
    for is_on in (False, True):
        with graphs_on(device, is_on) as captured:
            train = {"device": device, "total_steps": 700}
            results.append(train_small(tmp_path / str(is_on), **sections, **settings, train=train)[1])
            assert not graphs.eager_steps
    assert len(captured) > 3
    # A graph's minibatches are padded to fixed widths, which changes the rounding.
    for eager, replayed in zip(*results, strict=True):
        assert (replayed["genes"], replayed["gradient_steps"]) == (eager["genes"], eager["gradient_steps"])
        names = "fitness", "value_loss", "policy_loss", "entropy"
        assert [replayed[name] for name in names] == pytest.approx([eager[name] for name in names], rel=1e-3, abs=1e-4)


@devices
@pytest.mark.parametrize(("fault", "message"), [("counts", "its replay gave another result"), ("reads", "")])
def test_a_step_that_cannot_be_replayed_warns_once_and_runs_eagerly(capsys, device, fault, message):
    total, calls = torch.zeros(1, device=device), [0]

    def step():
        calls[0] += 1
        return total.add_(float(calls[0] <= 2) + 1 if fault == "counts" else total.sum().item() + 1)

    with graphs_on(device, True):
        graphed = Graphed("adding", step, [total], DeviceLink(total.device))
        for _ in range(4):
            graphed()
    assert total.item() == {"counts": 2 + 2 + 1 + 1, "reads": 1 + 2 + 4 + 8}[fault]
    assert capsys.readouterr().err.count(f"adding runs without a CUDA graph, which is slower: {message}") == 1


@devices
@pytest.mark.parametrize("place", ["torch.Tensor.clone", "evopuffer.learners.torch.graphs.capture"])
def test_a_step_whose_graph_does_not_fit_in_memory_runs_eagerly(capsys, device, place):
    total = torch.zeros(1, device=device)
    with graphs_on(device, True), mock.patch(place, side_effect=torch.OutOfMemoryError):
        graphed = Graphed("adding", total.add_, [total], DeviceLink(total.device))
        results = [graphed(torch.full_like(total, term)).item() for term in (1, 10, 100)]
    assert results == [1, 11, 111]
    assert capsys.readouterr().err.count("the GPU has no memory for one") == 1


@devices
def test_a_run_that_fits_only_without_graphs_does_without_and_a_larger_one_is_refused(tmp_path, capsys, device):
    open_torch, links = Engine._open_torch, []

    def train_with(free_gb):
        def open_small_gpu(engine):
            open_torch(engine)
            engine.device_bytes = free_gb * 1e9
            links.append(engine._link)

        # The plan is for the widest network that mutation could make.
        sections = {"evolution": {"architecture": {"max_width": 2048, "rate": 0.01}}, "population": {"size": 2}}
        train, ppo = {"device": device, "total_steps": 9000}, {"minibatch_size": 4096, "horizon": 8}
        with mock.patch.object(Engine, "_open_torch", open_small_gpu):
            env = {"id": "tensor/cartpole", "num_envs": 256}
            train_small(tmp_path / str(free_gb), env, **sections, ppo=ppo, train=train)
        return links[-1].has_room_for_graphs, "so it runs without them" in capsys.readouterr().err

    with pytest.raises(ConfigError, match=r"of GPU memory, and has 0\.1 GB; it would fit with") as refusal:
        train_with(0.1)
    needed = float(re.search(r"need ([\d.]+) GB", str(refusal.value))[1])
    assert train_with(needed + 0.1) == (False, True)
    assert train_with(2 * needed) == (True, False)


class StandInForCuda:
    """Models how PyTorch's graphs own memory. cuBLAS keeps one workspace, which destroying any graph gives up."""

    def __init__(self):
        self.workspace = self.capturing = None
        cuda = self

        class Graph:
            def pool(self):
                return self.memory

            def replay(self):
                assert self.workspace is cuda.workspace or self.workspace["pool"] is self.memory, "freed memory"
                return self.memory

            def __del__(self):
                cuda.workspace = None

        self.patches = {"CUDAGraph": Graph, "graph": self.graph, "current_stream": mock.Mock(), "Stream": mock.Mock()}
        self.patches |= {"device": nullcontext, "stream": nullcontext}

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode=None):
        self.capturing, graph.memory = graph, pool or object()
        yield
        self.capturing = None

    def multiply(self):
        self.workspace = self.workspace or {"pool": self.capturing and self.capturing.memory}
        if self.capturing:
            self.capturing.workspace = self.workspace

    def clear(self):
        self.workspace = None


def test_graphs_share_their_memory_and_need_no_other(monkeypatch):
    cuda = StandInForCuda()
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cuda.clear, raising=False)
    with mock.patch.multiple(torch.cuda, **cuda.patches), mock.patch.object(graphs, "_live_graphs", graphs.WeakSet()):
        kept, destroyed = (graphs.capture(cuda.multiply, torch.device("meta")) for _ in range(2))
        memory = destroyed()
        del destroyed
        assert kept() is memory


@needs_cuda
def test_a_cuda_graph_writes_to_no_other_tensor_after_another_graph_is_destroyed():
    # cuBLAS needs its workspace for a long sum with a small result.
    rows, product = torch.randn(2**16, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
    kept, destroyed = (graphs.capture(lambda: torch.mm(rows.T, rows, out=product), rows.device) for _ in range(2))
    del destroyed
    gc.collect()
    torch.cuda.empty_cache()
    others = [torch.zeros(2**20, device="cuda") for _ in range(64)]
    product.zero_()
    kept()
    assert not any(other.any() for other in others)
    torch.testing.assert_close(product.double(), rows.double().T @ rows.double(), rtol=1e-3, atol=0.1)


@devices
def test_a_cnn_goes_on_learning_while_its_genes_and_its_shape_change(tmp_path, device):
    """Each change destroys graphs, while those of the other members and of evaluation go on being replayed."""
    evolution = {"pooling": False, "generations": 8, "noise_gate": 0, "architecture": {"rate": 1}}
    sections = {"evolution": evolution, "population": {"size": 3}, "network": {"latent": 8}}
    ppo = {"learning_rate": 3e-3, "horizon": 8, "gamma": 0.5, "reuse_rollouts": 0, "epochs": 4}
    fitness = {"source": "evaluation", "score_episodes": 32}
    with graphs_on(device, True):
        env, train = on_device("Spot") | {"num_envs": 16}, {"device": device, "total_steps": 7000}
        result, metrics = train_small(tmp_path, env, **sections, ppo=ppo, fitness=fitness, train=train)
        assert not graphs.eager_steps
    assert len({json.dumps(row["genes"]) for row in metrics}) > 3
    assert '"architecture"' in (tmp_path / "lineage.jsonl").read_text()
    assert result.score == 1
