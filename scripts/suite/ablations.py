"""The default population with one rule of its search switched off: by a setting, or by replacing a name in the code."""

from typing import Any

from evopuffer.pbt.proposals import Proposer

from .methods import Method

_indicated = Proposer._indicated


def _patched(label: str, name: str, value: Any) -> Method:
    return Method(label, patches={f"evopuffer.pbt.{name}": value})


def _frozen(*genes: str) -> Method:
    return Method(f"{', '.join(genes)} frozen", {f"evolution.genes.{gene}": "frozen" for gene in genes})


def _nothing(*_: Any) -> Any:
    return {}


def _never_clear(proposer: Proposer) -> Any:
    return (proposal._replace(is_clear=False) for proposal in _indicated(proposer))


ABLATIONS = {
    "equal_members": _patched("equal members, with their own critics", "initial._VARIATIONS", ({},) * 4),
    "no_children": Method("no member replaced", {"evolution.replace_share": 0}),
    "no_shapes": Method("no change of shape", {"evolution.architecture.rate": 0}),
    "fixed_passes": _frozen("epochs", "critic_epochs", "reuse_rollouts"),
    "fixed_entropy": _frozen("entropy_coef"),
    "fixed_discounts": _frozen("gamma", "gae_lambda"),
    "no_signs": _patched("no diagnostics, only guesses", "proposals.Proposer._indicated", _nothing),
    "no_early_trials": _patched("no challenger before a stall", "proposals.Proposer._indicated", _never_clear),
    "no_guesses": _patched("no guesses", "proposals.Proposer._guesses", _nothing),
    "no_restarts": _patched("challengers keep the weights, but for an LSTM", "recipes._ON_NEW_WEIGHTS", ("lstm",)),
    "no_factors": _patched("challengers keep the optimizer's genes", "search.starting_factors", _nothing),
    "no_recipes": _patched("no recipes", "proposals.allowed_choices", _nothing),
}
