"""Joins the cluster, and sends members and trajectories between the processes of a run.

Every message goes to or from the main process, which holds the whole population between generations.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from evopuffer.errors import Stopped
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Member
from evopuffer.pbt.mutation import CalibrationBatches
from evopuffer.ppo.frames import planes_from_arrays, planes_to_arrays
from evopuffer.ppo.replay import Steps
from evopuffer.ppo.rollout import Trajectory
from evopuffer.run.cluster import MAIN, Cluster, is_alone
from evopuffer.storage.encoding import pack_members, tensor_bytes, unpack_members


@contextmanager
def join_cluster() -> Iterator[Cluster]:
    if is_alone():
        yield Cluster()
        return
    # The import is late so that a run of one process on the fused learner starts without torch.
    from evopuffer.run.torch_distributed import LaunchedCluster

    cluster = LaunchedCluster()
    failed = True
    try:
        yield cluster
        failed = False
    except Stopped as stop:
        failed = not stop.agreed
        raise
    finally:
        cluster.leave(failed)


def scatter(cluster: Cluster, everyone: Sequence[Member]) -> list[Member]:
    """Divide the members among the processes, and return this one's. Only the main process reads `everyone`."""
    if not cluster.is_main:
        return unpack_members(cluster.receive(MAIN))[0]
    for rank in cluster.others:
        cluster.send(rank, pack_members([everyone[p] for p in cluster.positions(rank)]))
    return [everyone[p] for p in cluster.positions(MAIN)]


def broadcast(cluster: Cluster, everyone: Sequence[Member]) -> list[Member]:
    """Return the main process's members on every process."""
    if not cluster.is_main:
        return unpack_members(cluster.receive(MAIN))[0]
    message = pack_members(everyone) if cluster.others else b""
    for rank in cluster.others:
        cluster.send(rank, message)
    return list(everyone)


def broadcast_steps(cluster: Cluster, steps: Steps | None) -> Steps | None:
    """Return the main process's steps of a replay on every process."""
    if not cluster.is_main:
        arrays = safetensors.numpy.load(cluster.receive(MAIN))
        return Steps(**arrays) if arrays else None
    message = tensor_bytes(steps._asdict() if steps and cluster.others else {})
    for rank in cluster.others:
        cluster.send(rank, message)
    return steps


def gather(
    cluster: Cluster, own_members: Sequence[Member], calibration: Mapping[int, CalibrationBatches]
) -> tuple[list[Member], dict[int, CalibrationBatches]]:
    """Return all members and their calibration batches on the main process, and nothing on the others."""
    if not cluster.is_main:
        arrays = {
            f"{number}/{group}/{name}": array
            for number, groups in calibration.items()
            for group, batch in groups.items()
            for name, array in batch._asdict().items()
        }
        cluster.send(MAIN, pack_members(own_members, arrays))
        return [], {}
    members, all_calibration = list(own_members), dict(calibration)
    for rank in cluster.others:
        received, arrays = unpack_members(cluster.receive(rank))
        members += received
        for member in received if arrays else ():
            all_calibration[member.number] = {
                group: Inputs._make(arrays[f"{member.number}/{group}/{name}"] for name in Inputs._fields)
                for group in member.models
            }
    return members, all_calibration


def gather_steps(
    cluster: Cluster, own: Mapping[int, Mapping[str, Trajectory]], groups: Iterable[str]
) -> dict[int, dict[str, Trajectory]]:
    """Return every member's trajectory of each agent group on the main process. The others get only their own."""
    everyone = {number: dict(steps) for number, steps in own.items()}
    for group in groups:
        if not cluster.is_main:
            cluster.send(MAIN, _pack_trajectories({number: steps[group] for number, steps in own.items()}))
            continue
        for rank in cluster.others:
            for number, steps in _unpack_trajectories(cluster.receive(rank)).items():
                everyone.setdefault(number, {})[group] = steps
    return everyone


def exchange_by_member(cluster: Cluster, own_values: Mapping[int, Any]) -> dict[int, Any]:
    """Merge every process's JSON values, keyed by member number, and return them on every process."""
    return dict(sorted(pair for pairs in cluster.exchange(list(own_values.items())) for pair in map(tuple, pairs)))


def exchange_trajectories(
    cluster: Cluster, own: Mapping[int, Trajectory], islands: Sequence[Sequence[int]]
) -> dict[int, Trajectory]:
    """Return the trajectories that other processes hold of this one's islands. Both are by position in the population.

    Every process with members must call this. Nothing is sent unless some island is divided among processes.
    """
    wanted: dict[int, set[int]] = {}
    for rank in range(cluster.size):
        positions = set(cluster.positions(rank))
        wanted[rank] = {p for island in islands if positions.intersection(island) for p in island} - positions
    ranks = [rank for rank in cluster.others if wanted[rank]]
    if cluster.rank in ranks:
        shared = own.keys() & set().union(*wanted.values())
        cluster.send(MAIN, _pack_trajectories({position: own[position] for position in shared}))
        return _unpack_trajectories(cluster.receive(MAIN))
    if not cluster.is_main:
        return {}
    everyone = dict(own)
    for rank in ranks:
        everyone |= _unpack_trajectories(cluster.receive(rank))
    for rank in ranks:
        cluster.send(rank, _pack_trajectories({position: everyone[position] for position in wanted[rank]}))
    return {position: everyone[position] for position in wanted[MAIN]}


def _pack_trajectories(by_position: Mapping[int, Trajectory]) -> bytes:
    arrays = {}
    for p, trajectory in by_position.items():
        for name, field in trajectory._asdict().items():
            arrays[f"{p}/{name}"] = array = field if isinstance(field, np.ndarray) else field.cpu().numpy()
            if array.dtype == object:
                parts = zip(("", "/bytes", "/ends"), planes_to_arrays(array), strict=True)
                arrays |= {f"{p}/{name}{suffix}": part for suffix, part in parts}
    return tensor_bytes(arrays)


def _unpack_trajectories(message: bytes) -> dict[int, Trajectory]:
    arrays = safetensors.numpy.load(message)

    def field(key: str) -> NDArray[Any]:
        if f"{key}/bytes" not in arrays:
            return arrays[key]
        return planes_from_arrays(arrays[key], arrays[f"{key}/bytes"], arrays[f"{key}/ends"])

    positions = {int(name.partition("/")[0]) for name in arrays}
    return {p: Trajectory._make(field(f"{p}/{name}") for name in Trajectory._fields) for p in positions}
