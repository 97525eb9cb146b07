"""Upgrades whatever an earlier release stored to the newest format. No other module knows an earlier format.

Each public function takes plain data as it was read, and returns an upgraded copy. The values here are those of the
releases, and must not follow today's defaults. Some fields were added without a new format number, so a step fills
in only what is missing. docs/contributing.md says how to add a format.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_hexdigest

from evopuffer.config.secrets import holds_secret
from evopuffer.errors import warn_once

POLICY_FORMAT = 8
CHECKPOINT_FORMAT = 10
RUN_FORMAT = 6
"""The format of a run folder is also that of its configs and its summary."""

Record = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
_Step = Callable[[Record, Arrays], None]

_FIRST_WITH_CHECKSUM = {"policy": 4, "checkpoint": 5, "run": 2}

# Before these settings existed, a run behaved as if it had these values.
_EARLIER_SETTINGS: dict[str, Record] = {
    "env": {"action_scale": None},
    "network": {"first_layer_init": "orthogonal", "log_std_init": 0.0},
    "ppo": {
        "critic_epochs": 0,
        "critic_lr_scale": 1.0,
        "reuse_rollouts": 0,
        "noise_correlation": 0.0,
        "bound_coef": 0.0,
        "bootstrap_truncation": True,
    },
}
_LATER_GENES = (
    "horizon",
    "sequence_length",
    "value_clip_range",
    "max_grad_norm",
    "target_kl",
    "reuse_rollouts",
    "noise_correlation",
    "critic_lr_scale",
    "critic_epochs",
    "width",
    "depth",
    "activation",
)
_FORMAT_1_CODECS = {"action_bounds": "rescale", "action_mask": "none", "image_layout": "flat"}
_LATER_ROW_FIELDS: dict[str, Record] = {
    "metrics.jsonl": {
        "island": 0,
        "stage": 0,
        "capped_episodes": 0,
        "cost": None,
        "episode_length": None,
        "explained_variance": None,
        "kept_fraction": None,
        "action_std": None,
        "info": {},
        "env_genes": {},
        "multipliers": {},
        "q_critic": False,
    },
    "generations.jsonl": {
        "schedule_share": 1,
        "worker_restarts": 0,
        "stage": 0,
        "gate": None,
        "validation": None,
        "reviews": [],
        "ranges": {},
    },
}
_LATER_SUMMARY_FIELDS: Record = {
    "deterministic": True,
    "stage": None,
    "final_stage": None,
    "warning": None,
    "diagnosis": [],
    "reason": None,
    "score_info": {},
    "finalists": [],
    "challengers": [],
    "findings": [],
    "was_improving": None,
    "improvement": None,
    "constraints": {},
    "env_genes": {},
    "ranges": {},
    "score_worst_tenth": None,
    "validation_steps": 0,
    "profile": {},
    "logs": {},
}


def needs_checksum(kind: Literal["policy", "checkpoint", "run"], version: int | None) -> bool:
    """Return whether a file of this format is damaged if it has no checksum. A version of None is unknown."""
    return version is None or version >= _FIRST_WITH_CHECKSUM[kind]


def upgraded_policy(header: Record, tensors: Arrays) -> tuple[Record, Arrays]:
    steps = [_policy_1, _add_box_bounds, _policy_3, _policy_4, _policy_5, _unchanged, _unchanged]
    return _upgraded(header, tensors, steps)


def upgraded_checkpoint(state: Record, tensors: Arrays) -> tuple[Record, Arrays]:
    """`tensors` may be empty, for a reader of the state alone."""
    steps = [_checkpoint_1, _add_box_bounds, _unchanged, _checkpoint_4, _checkpoint_5, _checkpoint_6, _checkpoint_7]
    return _upgraded(state, tensors, [*steps, _unchanged, _checkpoint_9])


def upgraded_run_config(settings: Record, version: int | None) -> Record:
    """Upgrade a run's config.yaml, or the config in a checkpoint. This warns of any secret that it leaves out."""
    if version is None or version < 4:
        settings = _with_earlier_challengers(settings if version == 3 else _run_config_2(settings))
    return _run_config_5(settings) if version is None or version < 6 else settings


def _run_config_5(settings: Record) -> Record:
    """Before run format 6, there was no Q-critic, and competition had neither a magnet nor mixed play."""
    settings = deepcopy(settings)
    _fill(_section(settings, "ppo"), {"magnet_coef": 0.0})
    _fill(_section(_section(settings, "evolution"), "genes"), {"magnet_coef": "frozen", "q_critic": "frozen"})
    _fill(_section(settings, "agents"), {"mixed_play": False})
    # The default of `self_play` has changed, and only competition may have another value than the default.
    if _section(settings, "agents").get("mode") != "competitive":
        _section(settings, "agents").pop("self_play", None)
    return settings


def _with_earlier_challengers(settings: Record) -> Record:
    """Before run format 4, a challenger could try only a long horizon or more noise, and only in a long run."""
    settings = deepcopy(settings)
    evolution = _section(settings, "evolution")
    _fill(evolution, {"restart_after": 125_000})
    restarts = {"return_horizon": {"choices": ["long"]}, "exploration": {"choices": ["noise"]}}
    _fill(_section(evolution, "genes"), restarts | {"memory": "frozen", "action_repeat": "frozen"})
    return settings


def _run_config_2(settings: Record) -> Record:
    settings = _upgraded_winner_config(settings)
    population, evolution = _section(settings, "population"), _section(settings, "evolution")
    # Successive halving and shared rollouts are gone. A pooled population was one island, whatever its size.
    population.pop("final_size", None)
    evolution.pop("shared_rollouts", None)
    evolution["pooling"] = evolution.get("pooling") is True
    _fill(population, {"island_size": population.get("size", 4) if evolution["pooling"] else 1})
    _fill(evolution, {"max_cost": None})
    _fill(_section(evolution, "genes"), dict.fromkeys(_LATER_GENES, "frozen"))
    return settings


def upgraded_config_file(settings: Record, first_line: str) -> Record:
    """Upgrade a file that is to start a new run, if its first line shows that an earlier release wrote it."""
    if re.match(r"# evopuffer (run|config) format [1-5]\b", first_line):
        settings = _run_config_5(settings)
    if first_line.startswith(("# evopuffer run format 1", "# evopuffer run format 2")):
        settings = _run_config_2(settings)
        population = _section(settings, "population")
        # Fewer than 8 members are one island by default. Without the key, an override can still switch pooling.
        if population.get("island_size") in range(8):
            del population["island_size"]
        return settings
    # The first releases began best/config.yaml and best/replay.yaml with their description.
    if first_line.startswith(("# evopuffer config, xxh64:", "# One agent, on a new seed,")):
        return _run_config_5(_upgraded_winner_config(settings))
    return settings


def upgraded_summary(summary: Record) -> Record:
    if summary["format_version"] >= RUN_FORMAT:
        return summary
    summary = deepcopy(summary)
    last = summary["generations"]
    _fill(summary, _LATER_SUMMARY_FIELDS | {"winner_generation": last})
    for finalist in summary["finalists"]:
        _fill(finalist, {"origin": "member", "generation": last, "deterministic": True, "unscored": 0})
        _fill(finalist, {"violation": 0.0, "inputs": None})
    return summary


def upgraded_row(log_name: str, row: Record) -> Record:
    """Rows have no format number, since a resume appends to a log that an earlier release began."""
    row = dict(row)
    _fill(row, _LATER_ROW_FIELDS.get(log_name, {}))
    if row.get("gate"):
        row["gate"] = {"reads_success": False, "is_stuck": False} | row["gate"]
    return row


def winner_origin(summary: Record | None) -> tuple[int, int]:
    """Return the member and the generation of a winner up to policy format 3, which only the summary recorded."""
    return (summary["winner"], summary["winner_generation"]) if summary else (0, 0)


def _upgraded(record: Record, tensors: Arrays, steps: Sequence[_Step]) -> tuple[Record, Arrays]:
    """`steps[n - 1]` changes a copy from format n to format n + 1."""
    remaining = steps[record["format_version"] - 1 :]
    if remaining:
        record, tensors = deepcopy(record), dict(tensors)
    for step in remaining:
        step(record, tensors)
        record["format_version"] += 1
    return record, tensors


def _unchanged(record: Record, tensors: Arrays) -> None:
    """The next format only added fields whose defaults are right for this one."""


def _policy_1(header: Record, tensors: Arrays) -> None:
    """Format 2 added trunks, and the other kinds of spaces."""
    _fill(header["env"], {"image_layout": "flat"})
    for group in header["groups"].values():
        _fill(group, _FORMAT_1_CODECS | {"trunk": None, "encoder_kwargs": {}})


def _policy_3(header: Record, tensors: Arrays) -> None:
    """Format 4 has agents, a central critic and genes, and lets the normalizer's epsilon shrink with the variance."""
    _fill(header, {"agents": {}, "genes": {}})
    for group in header["groups"].values():
        _fill(group, {"state_size": 0, "has_fixed_epsilon": True})


def _policy_4(header: Record, tensors: Arrays) -> None:
    """Format 5 added the scale of actions and the units of values, and compresses observations in place of clipping."""
    _fill(header["env"], {"action_scale": None})
    for group in header["groups"].values():
        _fill(group, {"action_scale": None, "critic_only": [], "compresses": False})
        _fill(group, {"reward_scale": None, "value_offset": 0.0})


def _policy_5(header: Record, tensors: Arrays) -> None:
    """Format 6 has the same keys for every policy, and one rule for the epsilon."""
    _fill(header, dict.fromkeys(("member", "generation", "pick", "stage", "stage_number")) | {"deterministic": True})
    for name, group in header["groups"].items():
        _fold_fixed_epsilon(group, tensors, f"{name}/observations.variance")


def _checkpoint_1(state: Record, tensors: Arrays) -> None:
    """Format 2 added trunks, and the other kinds of spaces."""
    _fill(state["spaces"], _FORMAT_1_CODECS)
    for _, model in _models(state):
        is_discrete, size = model["head"]["discrete"], model["head"]["size"]
        model["head"] = {"choices": [size] if is_discrete else [], "dimensions": 0 if is_discrete else size}
        model["head"]["squashed"] = []
        model["trunk"] = None


def _checkpoint_4(state: Record, tensors: Arrays) -> None:
    """Format 5 has what policy format 4 has, and past winners. It keeps the logs beside the checkpoints."""
    if "groups" not in state["spaces"]:
        state["spaces"] = {"groups": {"agent": state["spaces"]}, "agents": {}}
        for name in list(tensors):
            if name.startswith(("observation_space", "action_space")):
                tensors[f"spaces/agent/{name}"] = tensors.pop(name)
    for name, text in state["logs"].items():
        # The text had no checksum, so parsing it is the only check that it can get.
        for line in text.splitlines():
            json.loads(line)
        content = text.encode()
        state["logs"][name] = {"size": len(content), "checksum": xxh64_hexdigest(content), "text": text}
    _fill(state, {"pool": []})
    _fill(state["progress"], {"has_seen_reward": True})
    for codecs in state["spaces"]["groups"].values():
        _fill(codecs, {"state_size": 0})
    for _, model in _models(state):
        _fill(model, {"state": 0})
    for _, moments in _moments(state):
        _fill(moments, {"has_fixed_epsilon": True})


def _checkpoint_5(state: Record, tensors: Arrays) -> None:
    """Format 6 has what policy format 5 added, and keeps the winner apart from the members."""
    for codecs in state["spaces"]["groups"].values():
        _fill(codecs, {"action_scale": None, "critic_only": []})
    for _, model in _models(state):
        _fill(model["head"], {"bounds": []})
    for _, moments in _moments(state):
        _fill(moments, {"compresses": False, "reward_scale": 1.0, "value_offset": 0.0})
    progress, state["kept"] = state["progress"], {}
    # A winner that is not of the last generation is only in the checkpoint that it won in.
    if progress["winner"] is not None and progress.get("winner_generation") is None:
        winner = progress["winner"]
        state["kept"]["winner"] = deepcopy(state["members"][progress["numbers"].index(winner)])
        tensors |= {f"kept/winner/{name}": array for name, array in tensors.items() if name.startswith(f"{winner}/")}


def _checkpoint_6(state: Record, tensors: Arrays) -> None:
    """Format 7 has one search for every kind of population, and one rule for the epsilon."""
    state["config"] = _run_config_2(state["config"])
    for prefix, moments in _moments(state):
        _fold_fixed_epsilon(moments, tensors, f"{prefix}/variance")
    progress = state["progress"]
    progress["search"] = _search_state(progress, state["config"]["evolution"]["pooling"])
    for name in ("births", "last_birth", "scheduled", "averages"):
        progress.pop(name, None)
    _rename(progress, confirmed="target_lower_bound", is_supplied="fitness_is_from_callback")
    _rename(progress, wished_genes="gene_overrides")
    if progress["unfinished"]:
        _rename(progress["unfinished"], tallies="statistic_sums", unspent="idle_steps")


def _checkpoint_7(state: Record, tensors: Arrays) -> None:
    """Format 8 has recipes. A restart that is under way goes on as the choice that it stood for."""
    state["config"] = _with_earlier_challengers(state["config"])
    for block in state["progress"]["search"]["blocks"]:
        _rename(block, last_merge="last_shape")
        restarts = block.pop("restarts", 0)
        for island in block["islands"]:
            if (challenge := island.get("challenge")) and challenge.pop("kind") == "restart":
                is_long = restarts == 1 or block["islands"][0].get("began")
                gene, value = ("return_horizon", "long") if is_long else ("exploration", "noise")
                challenge.update(changes={gene: value}, is_restart=True, began=island.get("began", 0))
                island["recipe"] = {gene: value}


def _checkpoint_9(state: Record, tensors: Arrays) -> None:
    state["config"], state["replay"] = _run_config_5(state["config"]), {}


def _search_state(progress: Record, is_pooled: bool) -> Record:
    """A pooled population becomes one block. Without pooling each member does, even if halving has dropped others.

    A member whose shape was on trial needs no record, since the search gives every other shape an island at its start.
    """
    numbers, old = progress["numbers"], progress.get("search", {})
    leader, last_birth = progress.get("leader", 0), progress.get("last_birth", 0)
    search = {
        "evidence": {str(number): old.get("evidence", {}).get(str(number), 0.0) for number in numbers},
        "changes_made": progress.get("scheduled", 0),
    }
    if not is_pooled:
        return search | {
            "blocks": [{"islands": [{"number": number, "members": [number], "leader": number}]} for number in numbers],
            "leading_block": numbers.index(leader) if leader in numbers else 0,
            "islands_made": max(numbers) + 1,
            "copies": progress["births"],
            "last_copy": last_birth,
        }
    # There were no islands until the first selection.
    islands = old["lineages"] or [{"numbers": numbers, "leader": leader}]
    for number, island in enumerate(islands):
        _rename(island, numbers="members")
        challenge = {"kind": "restart", "wins": island.pop("wins", 0), "leads": island.pop("leads", [])}
        island.update(number=number, last_birth=last_birth, challenge=challenge if number else None)
    search["progress"] = max((at for island in islands for at, _ in island.get("curve", ())), default=0)
    return search | {"blocks": [{"islands": islands, "restarts": old["restarts"]}], "islands_made": len(islands)}


def _models(state: Record) -> Iterator[tuple[str, Record]]:
    """Yield the description of every model in a checkpoint, after the prefix of its tensors' names."""
    members = [("", member) for member in state["members"]]
    members += [("pool/", member) for member in state.get("pool", [])]
    members += [(f"kept/{role}/", member) for role, member in state.get("kept", {}).items()]
    for prefix, member in members:
        for group, model in member["groups"].items():
            yield f"{prefix}{member['number']}/{group}", model


def _moments(state: Record) -> Iterator[tuple[str, Record]]:
    for prefix, model in _models(state):
        for field in ("observation_moments", "return_moments"):
            if model[field] is not None:
                yield f"{prefix}/{field}", model[field]


def _fold_fixed_epsilon(description: Record, tensors: Arrays, name: str) -> None:
    """Change a variance v that had 1e-8 added, so that adding min(1e-8, v / 100) gives the same sum."""
    if description.pop("has_fixed_epsilon", False) and name in tensors:
        variance = tensors[name]
        tensors[name] = np.where(variance >= 1e-6, variance, (variance + 1e-8) / 1.01)


def _add_box_bounds(record: Record, tensors: Arrays) -> None:
    """Format 3, of policies and of checkpoints, says which sides of a Box are bounded."""
    for box in [name.removesuffix(".low") for name in tensors if name.endswith(".low")]:
        tensors.setdefault(f"{box}.bounded_below", np.asarray(tensors[f"{box}.low"] > -np.inf))
        tensors.setdefault(f"{box}.bounded_above", np.asarray(tensors[f"{box}.high"] < np.inf))


def _upgraded_winner_config(settings: Record) -> Record:
    """The winner's configs list all of the learner's settings, and leave out those of the search."""
    settings = deepcopy(settings)
    for name, values in _EARLIER_SETTINGS.items():
        _fill(_section(settings, name), values)
    # Earlier releases saved some tracker options that a run is now refused, such as a URL with a token.
    options = _section(_section(settings, "log"), "options")
    for tracker in options:
        arguments = _section(options, tracker)
        secrets = sorted(name for name, value in arguments.items() if holds_secret(name, value))
        if secrets:
            warn_once(f"log.options.{tracker} has a secret in {', '.join(secrets)}, which is left out of the run")
            options[tracker] = {name: value for name, value in arguments.items() if name not in secrets}
    return settings


def _section(settings: Record, name: str) -> Record:
    """Return a section to edit. One that a user has spoilt is left for the config's own checks to report."""
    section = settings.setdefault(name, {})
    return section if isinstance(section, dict) else {}


def _rename(record: Record, **new_names: str) -> None:
    for old, new in new_names.items():
        if old in record:
            record[new] = record.pop(old)


def _fill(record: Record, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key not in record:
            record[key] = deepcopy(value)
