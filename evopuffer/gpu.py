"""What all work on a GPU has in common: repeatable arithmetic, and a clear error when its memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from evopuffer.errors import EvopufferError

OUT_OF_MEMORY = (
    "the GPU ran out of memory; lower env.num_envs, ppo.horizon, ppo.minibatch_size or ppo.reuse_rollouts. The last "
    "checkpoint, if any, is whole: go on from it with train.warm_start, or resume with --train.device cpu"
)

_REPEATABLE: list[tuple[Any, str, Any]] = [
    (torch.backends.cudnn, "deterministic", True),
    (torch.backends.cudnn, "benchmark", False),
    # TF32 keeps 10 bits of a product, which would put PPO's ratio off by about 1e-3 before any step.
    (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
    (torch.backends.mkldnn.matmul, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
]


@contextmanager
def repeatable_arithmetic() -> Iterator[None]:
    """Use deterministic kernels in full float32 until the block ends. An env in this process keeps its own settings."""
    before = [getattr(backend, name) for backend, name, _ in _REPEATABLE]
    # PyTorch has an older interface to TF32 too, which raises when it is read and disagrees with the newer one.
    older = "highest", True
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    _set_arithmetic("highest", False, [value for _, _, value in _REPEATABLE])
    try:
        yield
    finally:
        _set_arithmetic(*older, before)


def _set_arithmetic(matmul_precision: str, cudnn_uses_tf32: bool, values: list[Any]) -> None:
    torch.set_float32_matmul_precision(matmul_precision)
    torch.backends.cudnn.allow_tf32 = cudnn_uses_tf32
    for (backend, name, _), value in zip(_REPEATABLE, values, strict=True):
        setattr(backend, name, value)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # JAX has no class of its own for this error.
        if isinstance(error, torch.OutOfMemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
            raise EvopufferError(OUT_OF_MEMORY) from error
        raise
