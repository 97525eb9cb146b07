"""Who learns from whose steps, and getting them there. Members sit in a ring, and borrow from the next few."""

from collections.abc import Mapping, Sequence

import safetensors.numpy

from evopuffer.checkpoint.members import tensor_bytes
from evopuffer.cluster.group import MAIN, Cluster
from evopuffer.config.schema import Config
from evopuffer.policy.network import NetworkSpec
from evopuffer.rollout.trail import Trail, side_by_side


def lender_count(config: Config, spec: NetworkSpec, size: int) -> int:
    """None behind a trunk: there learning is the cost, and an LSTM's state would not be the borrower's."""
    lends = config.evolution.strategy == "tournament" and spec.trunk is None
    return min(config.evolution.shared_rollouts, size - 1) if lends else 0


def exchange_trails(cluster: Cluster, own: Sequence[Trail], size: int, lenders: int) -> list[Trail]:
    """For each member of this process, its lenders' trails. Every process that holds a member has to call this."""

    def held(rank: int) -> range:
        return range(size)[cluster.positions(rank, size)]

    def lenders_of(position: int) -> list[int]:
        return [(position + step) % size for step in range(1, lenders + 1)]

    trails = dict(zip(held(cluster.rank), own, strict=True))
    if cluster.is_main:
        ranks = [rank for rank in cluster.others if held(rank)]
        for rank in ranks:
            trails |= _unpacked(cluster.receive(rank))
        for rank in ranks:
            wanted = {lender for position in held(rank) for lender in lenders_of(position)} - set(held(rank))
            cluster.send(rank, _packed({lender: trails[lender] for lender in wanted}))
    else:
        # The rest of its members lend only to one another.
        cluster.send(MAIN, _packed({position: trails[position] for position in held(cluster.rank)[:lenders]}))
        trails |= _unpacked(cluster.receive(MAIN))
    return [side_by_side([trails[lender] for lender in lenders_of(position)]) for position in held(cluster.rank)]


def _packed(trails: Mapping[int, Trail]) -> bytes:
    return tensor_bytes({f"{p}/{name}": each for p, trail in trails.items() for name, each in trail._asdict().items()})


def _unpacked(message: bytes) -> dict[int, Trail]:
    arrays = safetensors.numpy.load(message)
    positions = {int(name.partition("/")[0]) for name in arrays}
    return {p: Trail._make(arrays[f"{p}/{name}"] for name in Trail._fields) for p in positions}
