"""Replays a step as a CUDA graph, which launches all of its kernels in one call.

A graph repeats the kernels that were captured, on the same memory. A step therefore keeps all that it changes in
tensors that outlive it, writes those in place, and never reads a tensor's value on the host.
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
Shapes = tuple[torch.Size, ...]

# A step has a few sizes of batch. Any further sizes come from callers whose batches vary, and would not be replayed.
_MOST_GRAPHS = 4

eager_steps: set[str] = set()
"""The names of the steps whose capture has failed in this process. They are not tried again."""


@contextmanager
def torch_settings() -> Iterator[None]:
    """All of the learner's work runs under these, whatever an env or a program has set for PyTorch."""
    with standard_torch_settings(), repeatable_arithmetic(), explaining_out_of_memory(), torch.no_grad():
        yield


class Graphed:
    """A function of tensors that is captured at its second call with the same shapes, and replayed from then on.

    On a GPU, the next call with those shapes overwrites the result. A replay that differs from the eager call is
    not used.
    """

    def __init__(
        self, name: str, function: Callable[..., Tensor], changed: Sequence[Tensor], device: torch.device
    ) -> None:
        """`changed` lists every tensor that the function writes in place."""
        self._name, self._function, self._changed, self._device = name, function, changed, device
        self._results: dict[Shapes, Tensor] = {}
        self._graphs: dict[Shapes, tuple[list[Tensor], Step]] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not has_graphs(self._device) or self._name in eager_steps:
            return self._function(*arguments)
        shapes = tuple(argument.shape for argument in arguments)
        if shapes in self._graphs:
            inputs, replay = self._graphs[shapes]
            _copy(arguments, inputs)
            replay()
        elif shapes in self._results:
            self._call_and_capture(shapes, [argument.clone() for argument in arguments])
        else:
            result = self._function(*arguments)
            if len(self._results) < _MOST_GRAPHS:
                self._results[shapes] = torch.empty_like(result)
            return result
        return self._results[shapes]

    def _call_and_capture(self, shapes: Shapes, inputs: list[Tensor]) -> None:
        result = self._results[shapes]
        changed = [*self._changed, result]

        def step() -> None:
            result.copy_(self._function(*inputs))

        before = [tensor.clone() for tensor in changed]
        step()
        expected = [tensor.clone() for tensor in changed]
        try:
            _copy(before, changed)
            replay = capture(step, self._device)
            _copy(before, changed)
            replay()
            problem = None if all(map(_is_close, changed, expected)) else "its replay gave another result"
        except RuntimeError as error:
            problem = cause_of(error).splitlines()[0]
        _copy(expected, changed)
        if problem:
            eager_steps.add(self._name)
            warn(f"{self._name} runs without a CUDA graph, which is slower: {problem}")
        else:
            self._graphs[shapes] = inputs, replay


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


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
