"""A curriculum's stages and its gate, in words."""

import json
import math
from collections.abc import Mapping, Sequence

from evopuffer.config.curriculum import CurriculumConfig, Stage, range_of
from evopuffer.config.names import short_name
from evopuffer.config.values import wrapper_parts
from evopuffer.training.gate import Reading

_LONGEST = 44


def stage_title(course: Sequence[Stage], number: int) -> str:
    stage = course[number]
    parts = [short_name(stage.id)] if stage.id else []
    parts += [f"{name} {_shown(value)}" for name, value in _own_values(course, stage).items()]
    changes = ", ".join(parts + [short_name(wrapper_parts(entry)[0]) for entry in stage.wrappers]) or "the env as it is"
    shown = changes if len(changes) <= _LONGEST else changes[: _LONGEST - 3] + "..."
    return f"stage {number} of 0-{len(course) - 1}: {shown}"


def _own_values(course: Sequence[Stage], stage: Stage) -> Mapping[str, object]:
    """Those that are the same on every stage tell none apart."""
    own, *every = (each.parameters | each.options | each.kwargs for each in (stage, *course))
    return {name: value for name, value in own.items() if any(each.get(name) != value for each in every)} or own


def _shown(value: object) -> str:
    return " to ".join(map(json.dumps, range_of(value) or [value]))


def shortfall(course: Sequence[Stage], number: int) -> str | None:
    if number >= len(course) - 1:
        return None
    return f"the curriculum is NOT finished: the score is from stage {number}, and the final is {len(course) - 1}"


def gate_line(reading: Reading, curriculum: CurriculumConfig) -> str:
    if not reading.episodes:
        return "waiting for every env to end another episode"
    text = f"{curriculum.gate} {'rate ' * bool(curriculum.info_key)}{reading.mean:.3g}"
    if reading.threshold is not None:
        bound = f", lower bound {reading.lower_bound:.3g}" if math.isfinite(reading.lower_bound) else ""
        text += f"{bound}, threshold {reading.threshold:g}"
    streaks = {"passed": reading.passes, "collapsed": reading.failures}
    return text + "".join(f"; {name} {count} of {curriculum.patience}" for name, count in streaks.items() if count)
