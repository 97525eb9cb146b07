"""Rewrite the tables of docs/config.md from the schema. A test fails if they are out of date."""

import argparse
import json
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from evopuffer.config.genes import Gene
from evopuffer.config.loading import load_settings, settings
from evopuffer.config.values import DERIVED

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
MARKER = "<!-- The rest is written by scripts/write_config_reference.py. -->\n"

COMMON = (
    "env.id",
    "env.kwargs",
    "env.wrappers",
    "train.total_steps",
    "train.max_seconds",
    "train.target_fitness",
    "train.seed",
    "train.run_dir",
    "population.size",
    "network.hidden",
    "network.recurrent",
    "fitness.info_key",
    "agents.mode",
    "log.info_keys",
    "log.trackers",
)
HEADER = ["", "| key | default | meaning |", "| --- | --- | --- |"]


def reference() -> str:
    usual, competitive = (
        load_settings({"env": {"id": "unset"}, "agents": {"mode": mode}}).model_dump(mode="json")
        for mode in ("cooperative", "competitive")
    )
    lines, common = [], {}
    for path, field in settings():
        if len(path) == 1:
            lines += ["", f"## {path[0]}", *(["", field.description] if field.description else HEADER)]
        elif field.description:
            default, in_competition = _default(path, field, usual), _default(path, field, competitive)
            if in_competition != default and path != ("agents", "mode") and DERIVED not in field.metadata:
                default += f"; in competition {in_competition}"
            row = f"| {default} | {field.description}{_range_if_named(path[-1], field)} |"
            if ".".join(path) in COMMON:
                common[".".join(path)] = row
            else:
                lines.append(f"| `{'.'.join(path[1:])}` {row}")
    first = ["", "## Common settings", *HEADER, *(f"| `{key}` {common[key]}" for key in COMMON)]
    return "\n".join(first + lines) + "\n"


def _default(path: tuple[str, ...], field: FieldInfo, resolved: Any) -> str:
    if field.is_required():
        return "required"
    value = _written(reduce(getitem, path, resolved))
    return f"`auto`: {value}" if DERIVED in field.metadata and value != "`auto`" else value


def _range_if_named(name: str, field: FieldInfo) -> str:
    gene = field.default
    # The novelty bonus belongs to a whole island, so its gene cannot be given a range.
    if not (isinstance(gene, Gene) and gene.frozen and not gene.choices) or name == "novelty_coef":
        return ""
    return f" If you name it, it goes from {gene.min:g} to {gene.max:g}."


def _written(value: Any) -> str:
    return "`" + json.dumps(value).replace('"', "") + "`"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + reference())
