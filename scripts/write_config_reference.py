"""Rewrite the tables of docs/config.md from the schema. A test fails if they are out of date."""

import argparse
import json
from pathlib import Path
from typing import Any

from evopuffer.config.loading import settings
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
MARKER = "<!-- The rest is written by scripts/write_config_reference.py. -->\n"


def reference() -> str:
    defaults = Config(env=EnvConfig(id="unset")).model_dump(mode="json")
    lines = []
    for path, field in settings():
        if len(path) == 1:
            lines += ["", f"## {path[0]}", "", "| key | default | meaning |", "| --- | --- | --- |"]
        elif field.description:
            value: Any = defaults
            for name in path:
                value = value[name]
            # Validation has resolved some settings whose default is `auto`.
            value = "auto" if field.default == "auto" else value
            default = "required" if field.is_required() else "`" + json.dumps(value).replace('"', "") + "`"
            lines.append(f"| `{'.'.join(path[1:])}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + reference())
