"""The population across processes. The main one holds all of it between generations, and deals it out."""

from collections.abc import Mapping, Sequence
from typing import Any

from evopuffer.checkpoint.members import pack_members, unpack_members
from evopuffer.cluster.group import MAIN, Cluster
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Member

Met = dict[int, dict[str, Inputs]]
"""By member and agent group, observations that it has lately met."""


def deal(cluster: Cluster, everyone: Sequence[Member]) -> list[Member]:
    """This process's members. `everyone` is read only on the main process."""
    if not cluster.is_main:
        return unpack_members(cluster.receive(MAIN))[0]
    for rank in cluster.others:
        cluster.send(rank, pack_members(everyone[cluster.positions(rank, len(everyone))]))
    return list(everyone[cluster.positions(MAIN, len(everyone))])


def broadcast(cluster: Cluster, everyone: Sequence[Member]) -> list[Member]:
    """The main process's members, on every process."""
    if not cluster.is_main:
        return unpack_members(cluster.receive(MAIN))[0]
    message = pack_members(everyone) if cluster.others else b""
    for rank in cluster.others:
        cluster.send(rank, message)
    return list(everyone)


def gather(cluster: Cluster, own: Sequence[Member], observations: Met) -> tuple[list[Member], Met]:
    """On the main process, every member with its observations; on the others, nothing."""
    if not cluster.is_main:
        arrays = {
            f"{number}/{group}/{name}": each
            for number, groups in observations.items()
            for group, met in groups.items()
            for name, each in met._asdict().items()
        }
        cluster.send(MAIN, pack_members(own, arrays))
        return [], {}
    members, met = list(own), dict(observations)
    for rank in cluster.others:
        theirs, arrays = unpack_members(cluster.receive(rank))
        members += theirs
        for member in theirs if arrays else ():
            met[member.number] = {
                group: Inputs._make(arrays[f"{member.number}/{group}/{name}"] for name in Inputs._fields)
                for group in member.learners
            }
    return members, met


def by_member(cluster: Cluster, own: Mapping[int, Any]) -> dict[int, Any]:
    """JSON values by member number, from every process to every process."""
    return dict(sorted(pair for pairs in cluster.exchange(list(own.items())) for pair in map(tuple, pairs)))
