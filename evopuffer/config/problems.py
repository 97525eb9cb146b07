"""Validation failures as short messages that name the key, its place and the likely fix."""

import reprlib
from collections.abc import Iterator, Mapping

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import GenesConfig
from evopuffer.config.replay import Change, ShapeChange
from evopuffer.config.schema import Config
from evopuffer.config.section import Section
from evopuffer.config.values import reason_of
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import suggestion

_MOST_SHOWN = 8
# What other libraries call our settings; spelling alone would not find these.
_OTHER_NAMES = {
    "lr": "ppo.learning_rate",
    "n_steps": "ppo.horizon",
    "num_steps": "ppo.horizon",
    "batch_size": "ppo.minibatch_size",
    "vf_coef": "ppo.value_coef",
    "ent_coef": "ppo.entropy_coef",
    "net_arch": "network.hidden",
    "pop_size": "population.size",
    "maximum": "curriculum.max",
}


def settings(section: type[Section] = Config, path: KeyPath = ()) -> Iterator[tuple[KeyPath, FieldInfo]]:
    """Every key of the schema, sections included, in order."""
    for name, field in section.model_fields.items():
        yield (*path, name), field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, (*path, name))


def describe_problems(error: ValidationError, places: Mapping[KeyPath, str]) -> str:
    problems = error.errors()
    # A key is usually missing because it is misspelt, and the misspelling is the better message.
    problems = [problem for problem in problems if problem["type"] != "missing"] or problems
    lines = [_describe(problem, places) for problem in problems[:_MOST_SHOWN]]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"and {len(problems) - _MOST_SHOWN} more")
    return "\n".join(lines)


def _describe(problem: ErrorDetails, places: Mapping[KeyPath, str]) -> str:
    key = tuple(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "missing" and key[0] == "env":
        return "env.id is required: name an env, as in `evopuffer train CartPole-v1`, or give --config"
    if problem["type"] == "extra_forbidden":
        # An override of a misspelt section is known to `places` only by its whole key.
        if key not in places:
            key = next((given for given in places if given[: len(key)] == key), key)
        message = f"unknown key '{'.'.join(key)[:100]}'.{_nearest(key)}"
    else:
        given = "" if isinstance(problem["input"], dict) else f" (got {reprlib.repr(problem['input'])})"
        # A conflict between sections has no key of its own, and names the ones at fault.
        message = f"{'.'.join(key)}: {reason_of(problem)}{given}".removeprefix(": ")
    if key[:2] == ("evolution", "schedule") and len(problem["loc"]) > 2:
        message = f"in entry {int(problem['loc'][2]) + 1} of the schedule, {message}"
    if key[:2] == ("curriculum", "stages") and len(problem["loc"]) > 2:
        message = f"in stage {problem['loc'][2]}, {message}"
    return f"{places[key]}: {message}" if key in places else message


def _nearest(key: KeyPath) -> str:
    known = [path for path, _ in settings()]
    dotted = ".".join(key)
    if "." in key[-1] and tuple(dotted.split(".")) in known:
        return " In a file, each part of a dotted key goes on its own indented line."
    if key[:2] == ("evolution", "schedule"):
        return suggestion(key[-1], [*Change.model_fields, *ShapeChange.model_fields])
    if key[:2] == ("curriculum", "stages"):
        return suggestion(key[-1], Stage.model_fields) or f" A stage takes {', '.join(Stage.model_fields)}."
    if key[:2] == ("evolution", "genes") and key[2] not in GenesConfig.model_fields:
        meant = _OTHER_NAMES.get(key[2], key[2]).removeprefix("ppo.")
        close = suggestion(meant, GenesConfig.model_fields).replace(" '", " 'evolution.genes.")
        return close or f" The genes are {', '.join(GenesConfig.model_fields)}."
    if key[-1] in _OTHER_NAMES and "genes" not in key:
        return f" Did you mean '{_OTHER_NAMES[key[-1]]}'?"
    for path in known:
        if path[-1] == key[-1]:
            return f" Did you mean '{'.'.join(path)}'?"
    return suggestion(dotted, (".".join(path) for path in known))
