"""Replays a step as a CUDA graph, which launches all of its kernels in one call.

A graph repeats the kernels that were captured, on the same memory. A step therefore takes no arguments, keeps all
that it changes in tensors that outlive it, writes those in place, and never reads a tensor's value on the host.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from evopuffer.envs.failures import cause_of
from evopuffer.errors import warn
from evopuffer.gpu import explaining_out_of_memory, repeatable_arithmetic
from evopuffer.networks.encoder import standard_torch_settings

Step = Callable[[], None]

eager_steps: set[str] = set()
"""The names of the steps whose capture has failed in this process. They are not tried again."""


@contextmanager
def engine_settings() -> Iterator[None]:
    """All of the engine's work runs under these, whatever an env or a program has set for PyTorch."""
    with standard_torch_settings(), repeatable_arithmetic(), explaining_out_of_memory():
        yield


class GraphedStep:
    """A step that is captured at its first call, and replayed from then on if that gives what the eager step gave."""

    def __init__(self, name: str, step: Step, changed: Sequence[Tensor], may_capture: bool = True) -> None:
        """`changed` lists every tensor that the step writes."""
        self._name, self._step, self._changed = name, step, changed
        self._replay: Step | None = None
        self._awaits_capture = may_capture and has_graphs(changed[0].device)

    def __call__(self) -> None:
        if self._replay:
            self._replay()
            return
        with engine_settings(), torch.no_grad():
            if self._awaits_capture and self._name not in eager_steps:
                self._awaits_capture = False
                self._step_and_capture()
            else:
                self._step()

    def _step_and_capture(self) -> None:
        before = self._copies()
        self._step()
        expected = self._copies()
        try:
            self._restore(before)
            replay = capture(self._step, self._changed[0].device)
            self._restore(before)
            replay()
            problem = None if all(map(_is_close, self._changed, expected)) else "its replay gave another result"
        except RuntimeError as error:
            problem = cause_of(error).splitlines()[0]
        self._restore(expected)
        if problem:
            eager_steps.add(self._name)
            warn(f"{self._name} runs without a CUDA graph, which is slower: {problem}")
        else:
            self._replay = replay

    def _copies(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._changed]

    def _restore(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._changed, values, strict=True):
            tensor.copy_(value)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Step, device: torch.device) -> Step:
    """Return a function that replays the step. The step is also run once, to set up cuBLAS on the capturing stream."""
    stream, graph = _capturing_stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            # Other threads, such as those of a JAX env, may go on using the GPU.
            with (
                _without_garbage_collection(),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                step()
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, so all captures use the same one."""
    return torch.cuda.Stream(device)


def _is_close(tensor: Tensor, expected: Tensor) -> bool:
    if tensor.is_floating_point():
        return torch.allclose(tensor, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    return torch.equal(tensor, expected)
