"""Which members learn together on a CPU, where padding is paid for in full.

One stack makes every member as wide and deep as the largest, for as many steps as the busiest. A stack each pays for
every call once per member. Crews are merged, the best pair first, for as long as that is predicted to be cheaper.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

from evopuffer.engines.protocol import Batch
from evopuffer.engines.stacked.stack import padded_spec
from evopuffer.policy.network import NetworkSpec

Crew = tuple[int, ...]

# A micro-batch's calls take as long as this many weights do, each on one sample.
_CALLS = 6e6
# Adam's work on a weight, and a sample's besides its weights, in the same unit.
_ADAM = 40
_PER_SAMPLE = 2000
# Pairs are compared only within runs of this many members, so that planning stays linear.
_MOST_COMPARED = 16


def crews_for(specs: Sequence[NetworkSpec], batches: Sequence[Batch | None]) -> list[Crew]:
    """Of the members that have a batch, the dearest crew first. If one stack of all is as cheap, that is the one."""
    steps = {p: len(batch.bounds) - 1 for p, batch in enumerate(batches) if batch}
    sizes = {p: len(batch.order) / steps[p] for p, batch in enumerate(batches) if batch}

    @cache
    def cost(crew: Crew) -> float:
        weights, learning = padded_spec([specs[p] for p in crew]).parameter_count, [p for p in crew if p in steps]

        def cost_at(size: float) -> float:
            count = max(steps[p] * -(-sizes[p] // size) for p in learning)
            return count * (_CALLS + len(crew) * (weights * _ADAM + (weights + _PER_SAMPLE) * size))

        return min(map(cost_at, {sizes[p] for p in learning}))

    everyone = tuple(range(len(specs)))
    if len({(specs[p], steps[p], sizes[p]) for p in steps}) < 2 and len(steps) in (0, len(specs)):
        return [everyone]
    alike, crews = sorted(steps, key=lambda p: cost((p,))), []
    for first in range(0, len(alike), _MOST_COMPARED):
        own: list[Crew] = [(p,) for p in alike[first : first + _MOST_COMPARED]]
        while savings := {(a, b): cost(a) + cost(b) - cost(a + b) for a, b in combinations(own, 2)}:
            a, b = max(savings, key=savings.__getitem__)
            if savings[a, b] <= 0:
                break
            own = [*(crew for crew in own if crew not in (a, b)), a + b]
        crews += own
    return [everyone] if cost(everyone) <= sum(map(cost, crews)) else sorted(crews, key=cost, reverse=True)
