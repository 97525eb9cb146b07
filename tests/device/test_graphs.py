"""A rollout on the device waits for nothing, and its steps and the gradient steps can be captured and replayed."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        with pytest.raises(NotImplementedError, match="meta tensor"):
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
        graphed = Graphed("adding", step, [total], total.device)
        for _ in range(4):
            graphed()
    assert total.item() == {"counts": 2 + 2 + 1 + 1, "reads": 1 + 2 + 4 + 8}[fault]
    assert capsys.readouterr().err.count(f"adding runs without a CUDA graph, which is slower: {message}") == 1
