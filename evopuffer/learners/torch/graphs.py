"""Replays a step as a CUDA graph, which launches all of its kernels in one call.

A graph repeats the kernels that were captured, on the same memory. A step therefore keeps all that it changes in
tensors that outlive it, writes those in place, and never reads a tensor's value on the host.

Only acting and the gradient step are graphs. They are nearly all of the launches, and the rest of an update can then
select its samples plainly.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor

from evopuffer.envs.failures import cause_of
from evopuffer.errors import warn
from evopuffer.gpu import explaining_out_of_memory, repeatable_arithmetic
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.networks.encoder import standard_torch_settings

Step = Callable[[], None]
Shapes = tuple[torch.Size, ...]

# A step has a few sizes of batch. Any further sizes come from callers whose batches vary, and would not be replayed.
_MOST_GRAPHS = 4

eager_steps: set[str] = set()
"""The names of the steps whose capture has failed in this process. They are not tried again."""
_live_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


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

    def __init__(self, name: str, function: Callable[..., Tensor], changed: Sequence[Tensor], link: DeviceLink) -> None:
        """`changed` lists every tensor that the function writes in place."""
        self._name, self._function, self._changed, self._link = name, function, changed, link
        self._results: dict[Shapes, Tensor] = {}
        self._graphs: dict[Shapes, tuple[list[Tensor], Step]] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        if not has_graphs(self._link) or self._name in eager_steps:
            return self._function(*arguments)
        shapes = tuple(argument.shape for argument in arguments)
        if shapes in self._graphs:
            inputs, replay = self._graphs[shapes]
            _copy(arguments, inputs)
            replay()
        elif shapes in self._results:
            self._call_and_capture(shapes, arguments)
        else:
            result = self._function(*arguments)
            if len(self._results) < _MOST_GRAPHS:
                self._results[shapes] = torch.empty_like(result)
            return result
        return self._results[shapes]

    def _call_and_capture(self, shapes: Shapes, arguments: Sequence[Tensor]) -> None:
        """Whatever goes wrong with the capture, the function has had the effect of one eager call."""
        result = self._results[shapes]
        changed = [*self._changed, result]

        def step() -> None:
            result.copy_(self._function(*inputs))

        try:
            inputs, before, expected = ([tensor.clone() for tensor in own] for own in (arguments, changed, changed))
        except torch.OutOfMemoryError:
            self._go_on_eagerly("the GPU has no memory for one")
            result.copy_(self._function(*arguments))
            return
        step()
        _copy(changed, expected)
        try:
            _copy(before, changed)
            replay = capture(step, self._link.device)
            _copy(before, changed)
            replay()
            if all(map(_is_close, changed, expected)):
                self._graphs[shapes] = inputs, replay
            else:
                self._go_on_eagerly("its replay gave another result")
        except torch.OutOfMemoryError:
            self._go_on_eagerly("the GPU has no memory for one")
        except RuntimeError as error:
            self._go_on_eagerly(cause_of(error).splitlines()[0])
        _copy(expected, changed)

    def _go_on_eagerly(self, reason: str) -> None:
        eager_steps.add(self._name)
        self._graphs.clear()
        warn(f"{self._name} runs without a CUDA graph, which is slower: {reason}")


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def has_graphs(link: DeviceLink) -> bool:
    return link.device.type == "cuda" and link.has_room_for_graphs


def capture(step: Step, device: torch.device) -> Step:
    """Return a function that replays the step. The step is also run once, to set up cuBLAS on the capturing stream."""
    stream, graph = _capturing_stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device), _without_garbage_collection():
        # Graphs replay one after another and keep nothing in their memory, so they can all have the same.
        # A pool ends with its last graph, so one is held here until the new one has joined it.
        other = next(iter(_live_graphs), None)
        pool = other.pool() if other else None
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            # Other threads, such as those of a JAX env, may go on using the GPU.
            with _own_cublas_workspace(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                step()
        torch.cuda.current_stream().wait_stream(stream)
    _live_graphs.add(graph)
    return graph.replay


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's memory.

    The stream's workspace would be freed when any graph is destroyed (pytorch#193402), while others still write to it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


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
    """Graphs can share their memory only if one stream has captured them."""
    return torch.cuda.Stream(device)


def _is_close(tensor: Tensor, expected: Tensor) -> bool:
    if tensor.is_floating_point():
        return torch.allclose(tensor, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    return torch.equal(tensor, expected)
