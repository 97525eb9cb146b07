"""The default population with rules of its search switched off: by a setting, or by replacing a name in the code."""

import math
from typing import Any

from evopuffer.pbt.genes import DISCOUNTS
from evopuffer.pbt.initial import _VARIATIONS
from evopuffer.pbt.islands import Island
from evopuffer.pbt.proposals import Proposer

from .methods import Method

_indicated, _has_stalled = Proposer._indicated, Island.has_stalled
_WITHOUT_DISCOUNTS = [{name: own[name] for name in own if name not in DISCOUNTS} for own in _VARIATIONS]


def _patched(label: str, name: str, value: Any) -> Method:
    return Method(label, patches={f"evopuffer.pbt.{name}": value})


def _frozen(*genes: str) -> Method:
    return Method(f"{', '.join(genes)} frozen", {f"evolution.genes.{gene}": "frozen" for gene in genes})


def _nothing(*_: Any) -> Any:
    return {}


def _never_clear(proposer: Proposer) -> Any:
    return (proposal._replace(is_clear=False) for proposal in _indicated(proposer))


def _stalls_only_if_flat(island: Island, progress: float) -> bool:
    return island.is_flat and _has_stalled(island, progress)


ABLATIONS = {
    "equal_members": _patched("equal members, with their own critics", "initial._VARIATIONS", ({},) * 4),
    "equal_discounts": _patched("all members start on one discount", "initial._VARIATIONS", _WITHOUT_DISCOUNTS),
    "no_children": Method("no member replaced", {"evolution.replace_share": 0}),
    "no_shapes": Method("no change of shape", {"evolution.architecture.rate": 0}),
    "no_outliers": _patched("no actor left out of the average", "recombination._OUTLIER_DISTANCE", math.inf),
    "fixed_rate": _frozen("learning_rate"),
    "fixed_passes": _frozen("epochs", "critic_epochs", "reuse_rollouts"),
    "fixed_entropy": _frozen("entropy_coef"),
    "fixed_discounts": _frozen("gamma", "gae_lambda"),
    "no_q_critic": _frozen("q_critic"),
    "no_signs": _patched("no diagnostics, only guesses", "proposals.Proposer._indicated", _nothing),
    "no_early_trials": _patched("no challenger before a stall", "proposals.Proposer._indicated", _never_clear),
    "no_guesses": _patched("no guesses", "proposals.Proposer._guesses", _nothing),
    "no_restarts": _patched("challengers keep the weights, but for an LSTM", "recipes._ON_NEW_WEIGHTS", ("lstm",)),
    "no_factors": _patched("challengers keep the optimizer's genes", "search.starting_factors", _nothing),
    "no_late_stalls": _patched("only a flat island has stalled", "islands.Island.has_stalled", _stalls_only_if_flat),
    "no_recipes": _patched("no recipes", "proposals.allowed_choices", _nothing),
}
