"""What a member's learning costs, as arithmetic. A clock would make runs unrepeatable."""

import math
from collections.abc import Iterable

from evopuffer.config.ppo import PPOConfig
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.member import Genes, Member
from evopuffer.policy.network import NetworkSpec

# The loss, and the handling of a sample, take about as long as this many multiplications whatever the network.
_PER_SAMPLE = 4000


def relative_cost(member: Member, ppo: PPOConfig, start: Blueprints) -> float:
    """1 is a member with the config's epochs and networks."""
    return _cost(member.genes, member.specs.values(), ppo) / _cost({}, (each.spec for each in start.values()), ppo)


def _cost(genes: Genes, specs: Iterable[NetworkSpec], ppo: PPOConfig) -> float:
    return genes.get("epochs", ppo.epochs) * sum(_PER_SAMPLE + _multiplications(spec) for spec in specs)


def _multiplications(spec: NetworkSpec) -> int:
    """Of one forward pass: a weight is used once, and a convolution's at every place of its output."""
    total = 0
    for name, shape in spec.shapes().items():
        _, kind, *place = (*name.split("."), "")
        uses = 1
        if spec.trunk and kind == "conv":
            uses = math.prod(spec.trunk.maps(int(place[0]))[int(place[1]) + 1][1:])
        total += uses * math.prod(shape)
    return total
