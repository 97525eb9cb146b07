"""Stores a rollout's images. Each distinct plane (one channel) is kept once, so frame stacking costs nothing extra.

Planes are told apart by their hash, so it does not matter whether a wrapper or the simulator has stacked them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import lz4.block
import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from evopuffer.envs.spaces.observations import Image, Pixels

Compression = Literal["none", "zstd", "lz4"]

PlaneIds = NDArray[np.int32]
"""An observation's images are stored as the number that each of their planes has in a FrameStore."""

Planes = NDArray[Any]
"""The stored bytes of each plane, as objects. Unlike PlaneIds, they stay valid after their FrameStore is cleared."""

_THREADS = 2

# Every store shares this pool. Its threads start at the first use.
_compression_pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="evopuffer-frames")


class _Zstd(threading.local):
    """Each thread gets its own zstd contexts, since they are not thread-safe."""

    def __init__(self) -> None:
        self.compressor, self.decompressor = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()


_zstd = _Zstd()

_CODECS: dict[str, tuple[Callable[[bytes], bytes], Callable[[bytes], bytes]]] = {
    "zstd": (lambda raw: _zstd.compressor.compress(raw), lambda packed: _zstd.decompressor.decompress(packed)),
    "lz4": (lz4.block.compress, lz4.block.decompress),
}


class FrameStore:
    """Planes are told apart by a 128-bit hash, so the store need not know how frames were stacked.

    Compression runs on threads while the envs step, and decompression on whichever threads read.
    """

    def __init__(self, images: tuple[Image, ...], compression: Compression) -> None:
        sizes = [image.nbytes // image.channels for image in images for _ in range(image.channels)]
        ends = np.cumsum(sizes, dtype=np.int64).tolist()
        self._slices = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        self.planes_per_row, self.row_bytes = len(sizes), sum(sizes)
        self._codec = _CODECS.get(compression)
        self.compresses = self._codec is not None
        self._planes: list[bytes] = []
        self._numbers: dict[bytes, int] = {}
        self._jobs: list[Future[None]] = []

    def clear(self) -> None:
        self._wait_for_compression()
        self._planes, self._numbers, self._jobs = [], {}, []

    def add(self, pixels: Pixels) -> PlaneIds:
        if not self._slices:
            return np.zeros((len(pixels), 0), np.int32)
        ids, first_new = [], len(self._planes)
        for row in (array.data for array in np.ascontiguousarray(pixels)):
            for plane in self._slices:
                ids.append(self._numbers.setdefault(xxh3_128_digest(row[plane]), len(self._planes)))
                if ids[-1] == len(self._planes):
                    self._planes.append(bytes(row[plane]))
        if self._codec and len(self._planes) > first_new:
            self._jobs.append(_compression_pool.submit(self._compress, first_new, len(self._planes)))
        return np.array(ids, np.int32).reshape(len(pixels), self.planes_per_row)

    def read(self, ids: PlaneIds) -> Pixels:
        """Return the pixels of some observations."""
        return self.decode(self.planes(ids))

    def planes(self, ids: PlaneIds) -> Planes:
        if not self._planes:
            return ids
        self._wait_for_compression()
        return np.array([self._planes[number] for number in ids.ravel().tolist()], object).reshape(ids.shape)

    def decode(self, planes: Planes) -> Pixels:
        """Return the pixels of some observations. Several threads may decode at once."""
        stored = planes.ravel().tolist()
        if self._codec:
            decompressed = {plane: self._codec[1](plane) for plane in set(stored)}
            stored = [decompressed[plane] for plane in stored]
        return np.frombuffer(bytearray().join(stored), np.uint8).reshape(len(planes), self.row_bytes)

    @property
    def nbytes(self) -> int:
        self._wait_for_compression()
        # Python adds about 180 bytes a plane: objects for the plane and its hash, a list entry and a dict entry.
        return sum(map(len, self._planes)) + 180 * len(self._planes)

    def _compress(self, first: int, end: int) -> None:
        assert self._codec is not None
        for number in range(first, end):
            # The result is copied, since a library may return a short view of a buffer as long as the input.
            self._planes[number] = bytes(memoryview(self._codec[0](self._planes[number])))

    def _wait_for_compression(self) -> None:
        for job in self._jobs:
            job.result()
        self._jobs = []


def planes_to_arrays(planes: Planes) -> tuple[PlaneIds, NDArray[np.uint8], NDArray[np.int64]]:
    """Return planes in a form that can be sent: their numbers, the bytes of the distinct ones, and where each ends."""
    numbers: dict[bytes, int] = {}
    ids = np.array([numbers.setdefault(plane, len(numbers)) for plane in planes.ravel().tolist()], np.int32)
    content = np.frombuffer(b"".join(numbers), np.uint8)
    return ids.reshape(planes.shape), content, np.cumsum(list(map(len, numbers)), dtype=np.int64)


def planes_from_arrays(ids: PlaneIds, content: NDArray[np.uint8], ends: NDArray[np.int64]) -> Planes:
    distinct = np.array([plane.tobytes() for plane in np.split(content, ends[:-1])], object)
    return distinct[ids]
