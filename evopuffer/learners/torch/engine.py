"""The stacked engine: one batched forward and backward pass serves all the members of a shape bucket.

MLPs and LSTMs of any shapes share a bucket, by padding. Convolutions share one only if their shapes match.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.envs.spaces.observations import Pixels
from evopuffer.learners.torch.batching import DeviceLink, as_columns
from evopuffer.learners.torch.bucket import ShapeBucket
from evopuffer.learners.torch.extra_loss import ExtraLoss
from evopuffer.learners.torch.graphs import engine_settings
from evopuffer.learners.torch.network import StackInputs
from evopuffer.networks.encoder import Encoder
from evopuffer.networks.member import Network
from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.objective import Batch, Result, Update


class StackedEngine:
    name = "stacked"

    def __init__(
        self,
        device: str,
        threads: int,
        encoder: Encoder | None = None,
        bf16: bool = False,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        self.device, self.link = device, DeviceLink(torch.device(device))
        self.device_bytes = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else None
        self._threads, self._encoder, self._bf16, self._extra_loss = threads, encoder, bf16, extra_loss
        self._pool: ThreadPoolExecutor | None = None
        self._specs: list[NetworkSpec] = []
        self.buckets: list[ShapeBucket] = []
        self.positions: list[list[int]] = []
        """The positions of each bucket's members. Both lists stay the same objects until a shape changes."""
        self.is_out_of_time: Callable[[], bool] = lambda: False
        self._callers_threads = torch.get_num_threads()
        torch.set_num_threads(threads)
        # glibc hands freed activations back to the system, and every pass then waits for new pages. Once it has seen a
        # block this large freed, it keeps twice as much.
        torch.empty(30 * 2**20, dtype=torch.uint8)

    @engine_settings()
    def load(self, networks: Sequence[Network]) -> None:
        if self._specs == (specs := [network.spec for network in networks]):
            for bucket, positions in zip(self.buckets, self.positions, strict=True):
                bucket.reload([networks[p] for p in positions])
            return
        by_key: dict[Hashable, list[int]] = {}
        for p, spec in enumerate(specs):
            by_key.setdefault(self._bucket_key(spec, p), []).append(p)
        self._specs, self.positions, self.buckets = specs, list(by_key.values()), []
        for positions in self.positions:
            in_bucket = [networks[p] for p in positions]
            self.buckets.append(ShapeBucket(in_bucket, self.link, self._encoder, self._bf16, self._extra_loss))
        # `_order` sorts members by bucket, and `_inverse_order` undoes that.
        self._order = np.concatenate(self.positions)
        self._inverse_order = np.argsort(self._order)
        self._is_in_order = bool((np.diff(self._order) > 0).all())
        self._divide_threads()

    @engine_settings()
    def infer(self, features: Floats, pixels: Pixels | None = None, recurrent_state: Floats | None = None) -> Floats:
        arrays: list[NDArray[Any]] = (
            [features] if pixels is None or recurrent_state is None else [features, pixels, recurrent_state]
        )
        tensors = self.link.to_device(*(arrays if self._is_in_order else [array[self._order] for array in arrays]))
        sizes = [len(positions) for positions in self.positions]
        by_bucket = list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))
        outputs = self.link.to_host(self._for_each_bucket(lambda i: self.buckets[i].infer(by_bucket[i])))
        return outputs if self._is_in_order else outputs[self._inverse_order]

    def outputs(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        outputs = self.infer(np.ascontiguousarray(self._as_columns(features).mT))
        return {p: outputs[p, : len(rows)] for p, rows in features.items()}

    @engine_settings()
    def values(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        (bucket,) = self.buckets
        (columns,) = self.link.to_device(self._as_columns(features))
        with torch.no_grad():
            on_device = bucket.forward(StackInputs(columns), runs_actor=False).values
        assert on_device is not None
        values = self.link.to_host(on_device)
        return {p: values[p, : len(rows)] for p, rows in features.items()}

    def in_groups(self, job: Callable[[list[int]], Result], costs: Mapping[int, float]) -> list[Result]:
        return [job(list(costs))]

    @engine_settings()
    def update(self, batches: Sequence[Batch | None]) -> list[Update]:
        return self._train(batches, is_critic_only=False)

    @engine_settings()
    def fit_critics(self, batches: Sequence[Batch | None]) -> list[Update]:
        return self._train(batches, is_critic_only=True)

    @engine_settings()
    def unload(self) -> list[Network]:
        networks = [network for bucket in self.buckets for network in bucket.unload()]
        return [networks[index] for index in self._inverse_order]

    def close(self) -> None:
        self._stop_pool()
        torch.set_num_threads(self._callers_threads)

    def _as_columns(self, features: Mapping[int, Floats]) -> Floats:
        return as_columns([features.get(p) for p in range(len(self._specs))])

    def _train(self, batches: Sequence[Batch | None], is_critic_only: bool) -> list[Update]:
        by_bucket = [[batches[p] for p in positions] for positions in self.positions]
        costs = [
            bucket.steps.shape[1] * sum(len(batch.order) for batch in work if batch)
            for bucket, work in zip(self.buckets, by_bucket, strict=True)
        ]
        trained = self._for_each_bucket(
            lambda i: self.buckets[i].train(by_bucket[i], is_critic_only, self.is_out_of_time), costs
        )
        outcomes = self.link.to_host(trained)[self._inverse_order].astype(np.float64)
        for bucket, positions in zip(self.buckets, self.positions, strict=True):
            bucket.count_steps(outcomes[positions, 0], is_critic_only)
        return [Update.of(row) for row in outcomes]

    def _bucket_key(self, spec: NetworkSpec, position: int) -> Hashable:
        if spec.trunk is None:
            return None
        # Convolutions already saturate a CPU core, so they gain more from a thread each than from a batched call.
        if spec.trunk.encoder or (spec.trunk.images and self.device == "cpu"):
            return position
        return replace(spec.trunk, lstm=0), bool(spec.actor), bool(spec.critic)

    def _divide_threads(self) -> None:
        self._stop_pool()
        workers = min(len(self.buckets), self._threads) if self.device == "cpu" else 1
        torch.set_num_threads(self._threads // workers)
        if workers > 1:
            # The pool has to be new, since a thread fixes its PyTorch thread count when it first runs.
            self._pool = ThreadPoolExecutor(workers, thread_name_prefix="evopuffer")

    def _stop_pool(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _for_each_bucket(self, job: Callable[[int], Tensor], costs: Sequence[int] | None = None) -> Tensor:
        """Run the job for each bucket, and concatenate the results along the member axis."""
        indices = range(len(self.buckets))
        if self._pool is None:
            return torch.cat([job(index) for index in indices]) if len(indices) > 1 else job(0)
        # The most expensive jobs start first, so that the threads finish close together.
        order = sorted(indices, key=lambda i: -costs[i] if costs else i)
        futures = {index: self._pool.submit(job, index) for index in order}
        return torch.cat([futures[index].result() for index in indices])
