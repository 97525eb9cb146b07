"""The `curriculum` section, and its expansion into a list of complete stages."""

import math
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    StrictInt,
    model_serializer,
    model_validator,
)

from evopuffer.config.arguments import Argument, Arguments, ByName, given_under, hidden
from evopuffer.config.values import (
    CodeName,
    Count,
    EmptyDictIfNull,
    EmptyIfNull,
    Fraction,
    Integer,
    Nullable,
    Number,
    Section,
    Text,
    Word,
    Wrappers,
    one_message,
)

MAX_STAGES = 1000
RANGE_MOVES = 10
"""An end of one of `curriculum.ranges` goes from its start to its limit in at most this many moves."""
_MOST_RANGES = 256
_ONLY_FOR_STAGES = ("parameter", "stages", "start", "step", "max", "gate", "patience", "max_steps", "review_share")

Ends = tuple[float, float]


def _whole_number(value: Any) -> Any:
    """An env may need an integer, so a quoted "2" must not become 2.0."""
    return int(value) if isinstance(value, str) else value


_GIVEN_WITH_THE_STAGES = given_under("curriculum.stages")
_Level = Annotated[Number | None, Nullable]
_Steps = Annotated[Annotated[Integer, Field(ge=1, le=10**15)] | None, Nullable]
_Amount = Annotated[StrictInt, Field(gt=-(2**53), lt=2**53), BeforeValidator(_whole_number)] | Number
_Amounts = Annotated[
    _Amount | list[_Amount] | None, one_message("should be a number, or a list with one for each parameter"), Nullable
]
_ReviewShare = Annotated[
    Annotated[Literal["auto"], Word] | Annotated[Fraction, Field(le=0.9)],
    one_message("should be auto, or from 0 to 0.9"),
]
_Names = Annotated[
    Text | Annotated[list[Text], Field(min_length=1, max_length=64)] | None,
    one_message("should be a name, or a list of names"),
    Nullable,
]


def range_of(value: Any) -> tuple[Any, Any] | None:
    """Return the bounds of a value that is written `{min: a, max: b}`, perhaps with `scale: log`, or else None."""
    is_range = isinstance(value, dict) and value.keys() - ({"scale"} if is_log(value) else set()) == {"min", "max"}
    return (value["min"], value["max"]) if is_range else None


def is_log(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("scale"), str) and value["scale"] == "log"


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _checked_ranges(value: Any) -> Any:
    if bounds := range_of(value):
        if not all(is_number(bound) and abs(bound) < 2**53 for bound in bounds):
            raise ValueError("a range's min and max should be finite numbers")
        if bounds[0] > bounds[1]:
            raise ValueError(f"a range's min ({bounds[0]:g}) is larger than its max ({bounds[1]:g})")
        if is_log(value) and bounds[0] <= 0:
            raise ValueError(f"a range with scale: log needs a min above 0, not {bounds[0]:g}")
    elif isinstance(value, list | tuple):
        for item in value:
            _checked_ranges(item)
    return value


_Value = Annotated[Argument, AfterValidator(_checked_ranges), _GIVEN_WITH_THE_STAGES]


class Stage(Section):
    """One stage of a curriculum, as changes to the `env` section. docs/curriculum.md explains the keys."""

    value: _Value = None
    parameters: ByName[_Value] = Field(default_factory=dict)
    options: ByName[_Value] = Field(default_factory=dict)
    kwargs: Annotated[Arguments, _GIVEN_WITH_THE_STAGES] = Field(default_factory=dict)
    id: Annotated[CodeName | None, Nullable] = None
    wrappers: Annotated[Wrappers, _GIVEN_WITH_THE_STAGES] = Field(default_factory=list)
    shaped_fitness: StrictBool = False
    threshold: _Level = None
    demote_below: _Level = None
    max_steps: _Steps = None

    @property
    def has_ranges(self) -> bool:
        return any(map(range_of, [*self.parameters.values(), *self.options.values()]))

    @property
    def is_automatic(self) -> bool:
        """Whether the gate decides for itself when to leave this stage."""
        return self.threshold is None and self.max_steps is None

    def with_ranges(self, ranges: Mapping[str, Ends]) -> Self:
        """Return a copy in which some ranges have other ends. A range of whole numbers remains one."""

        def changed(name: str, value: Any) -> Any:
            if name not in ranges:
                return value
            kind = type(value["min"] + value["max"])
            return value | {"min": kind(ranges[name][0]), "max": kind(ranges[name][1])}

        parts = {"parameters": self.parameters, "options": self.options}
        return self.model_copy(update={key: {n: changed(n, v) for n, v in own.items()} for key, own in parts.items()})

    def at_bound(self, end: int) -> Self:
        """Return a copy with every range fixed at its min (`end` is 0) or its max (`end` is 1)."""

        def fixed(values: dict[str, Any]) -> dict[str, Any]:
            return {name: (range_of(value) or (value, value))[end] for name, value in values.items()}

        return self.model_copy(update={"parameters": fixed(self.parameters), "options": fixed(self.options)})

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        unset = {name for name in fields if getattr(self, name) == fields[name].get_default(call_default_factory=True)}
        return {name: value for name, value in serialize(self).items() if name not in unset}


class Range(Section):
    """A parameter that is drawn for each episode, from a range that grows out from `start` toward `min` and `max`."""

    start: Annotated[_Amount, one_message("should be a number")]
    min: Annotated[_Amount, one_message("should be a number")]
    max: Annotated[_Amount, one_message("should be a number")]

    @property
    def values_by_end(self) -> tuple[list[float], list[float]]:
        """The values that its low end and its high end move through."""
        return self._values_toward(self.min), self._values_toward(self.max)

    @property
    def at_limits(self) -> dict[str, Any]:
        """The range as a stage would give it. Uniform draws from a wide one would hardly ever come near `start`."""
        low, high = (values[-1] for values in self.values_by_end)
        return {"min": low, "max": high} | ({"scale": "log"} if low > 0 and type(low) is float else {})

    def _values_toward(self, limit: float) -> list[float]:
        spaced = np.geomspace if self.min > 0 else np.linspace
        between = spaced(self.start, limit, RANGE_MOVES + 1)[1:-1].tolist()
        if all(type(value) is int for value in (self.start, self.min, self.max)):
            return list(dict.fromkeys([self.start, *map(round, between), limit]))
        return list(dict.fromkeys(map(float, [self.start, *(between if limit != self.start else []), limit])))

    @model_validator(mode="after")
    def _starts_within_its_limits(self) -> Self:
        if self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) should be below max ({self.max:g})")
        if not self.min <= self.start <= self.max:
            raise ValueError(f"start ({self.start:g}) lies outside its range, from {self.min:g} to {self.max:g}")
        return self


class CurriculumConfig(Section):
    parameter: _Names = None
    """The env setting that a stage's `value` sets, or a list of them. See [curriculum.md](curriculum.md)."""
    via: Annotated[Literal["parameters", "options", "kwargs"], Word] = "parameters"
    """How the value reaches the env: through `parameters` (an attribute or setter), reset `options` or `kwargs`."""
    stages: Annotated[list[Stage], Field(max_length=MAX_STAGES), EmptyIfNull] = Field(default_factory=list)
    """The stages, from the easiest to the final one. Without stages or `start`, there is no curriculum."""
    start: _Amounts = None
    """The parameter's first value. `start`, `step` and `max` generate the stages, in place of `stages`."""
    step: _Amounts = None
    """The amount that each promotion adds to the parameter. It may be negative."""
    max: _Amounts = None
    """The parameter's value on the final stage."""
    ranges: Annotated[dict[Text, Range], Field(max_length=_MOST_RANGES), EmptyDictIfNull] = Field(default_factory=dict)
    """In place of stages, parameters whose [ranges grow](curriculum.md#ranges), each with `start`, `min` and `max`."""
    threshold: _Level = None
    """The score that promotion requires. A stage may give its own. With `null`, the gate decides for itself."""
    gate: Annotated[Literal["best", "mean"], Word] = "best"
    """Whether the gate (the test for promotion) reads the `best` member's score or the population's `mean`."""
    info_key: Annotated[Text | None, Nullable] = None
    """The gate reads the last value of this entry of `info`, such as `is_success`. `null` reads the fitness."""
    confidence: Annotated[Number, Field(ge=0.5, lt=1)] = 0.95
    """Confidence level of the one-sided lower bound that has to reach the threshold. 0.5 uses the mean itself."""
    patience: Count = 2
    """How many generations in a row have to pass for a promotion, or to fail for a demotion."""
    demote_below: _Level = None
    """Go back a stage when the gate's mean stays below this. A stage may give its own."""
    max_steps: _Steps = None
    """Promote regardless of score after this many env steps of the population on a stage. A stage may give its own."""
    review_share: _ReviewShare = "auto"
    """The fraction of training episodes on earlier stages. `auto` is [what they still teach](curriculum.md#reviews)."""

    @property
    def has_automatic_stages(self) -> bool:
        return any(stage.is_automatic for stage in self.resolved_stages()[:-1])

    @property
    def has_fixed_reviews(self) -> bool:
        return self.review_share not in ("auto", 0)

    def resolved_stages(self) -> list[Stage]:
        """Return the stages with each `value` moved under `via`, and with the section's limits as their defaults.

        `ranges` make one stage, in which they are at their limits.
        """
        if self.ranges:
            limits = {name: own.at_limits for name, own in self.ranges.items()}
            return [self._resolved(0, Stage().model_copy(update={self.via: limits}))]
        stages = self.stages if self.start is None else [Stage(value=value) for value in self._stepped_values()]
        return [self._resolved(number, stage) for number, stage in enumerate(stages)]

    @property
    def _names(self) -> list[str]:
        return [self.parameter] if isinstance(self.parameter, str) else self.parameter or []

    def _broadcast(self, value: Any, what: str) -> list[Any]:
        """Return one entry for each parameter. A single value is repeated."""
        if isinstance(self.parameter, str) or not isinstance(value, list | tuple):
            return [value] * len(self._names)
        if len(value) != len(self._names):
            raise ValueError(f"{what} has {len(value)} entries for {len(self._names)} parameters")
        return list(value)

    def _stepped_values(self) -> list[Any]:
        keys = ("start", "step", "max")
        if isinstance(self.parameter, str) and any(isinstance(getattr(self, key), list) for key in keys):
            raise ValueError("start, step and max should be numbers, since there is one parameter")
        ranges = zip(*(self._broadcast(getattr(self, key), key) for key in keys), strict=True)
        sequences = [_value_sequence(*bounds) for bounds in ranges]
        by_stage = [[values[min(i, len(values) - 1)] for values in sequences] for i in range(max(map(len, sequences)))]
        return [values[0] if isinstance(self.parameter, str) else values for values in by_stage]

    def _resolved(self, number: int, stage: Stage) -> Stage:
        limits = ("threshold", "demote_below", "max_steps")
        changes = {name: getattr(self, name) for name in limits if getattr(stage, name) is None}
        if stage.value is not None:
            if not self._names:
                raise ValueError(f"stage {number} has a value, but there is no curriculum.parameter for it to set")
            values = dict(zip(self._names, self._broadcast(stage.value, f"the value of stage {number}"), strict=True))
            changes |= {"value": None, self.via: values | getattr(stage, self.via)}
        return stage.model_copy(update=changes)

    @model_validator(mode="after")
    def _hide_secret_values(self) -> Self:
        """A stage does not know the name of the parameter that its `value` sets."""
        stages = []
        for stage in self.stages:
            value = stage.value
            if isinstance(value, list | tuple) and isinstance(self.parameter, list):
                value = type(value)(map(hidden, [*self._names, *[None] * len(value)], value))
            else:
                for name in self._names:
                    value = hidden(name, value)
            stages.append(stage if value == stage.value else Stage.model_validate(dict(stage) | {"value": value}))
        self.stages[:] = stages
        return self

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.ranges:
            self._check_ranges()
        elif given := [key for key in ("start", "step", "max") if getattr(self, key) is not None]:
            if self.stages:
                raise ValueError(f"give stages or start, step and max, but not both stages and {given[0]}")
            if missing := [key for key in ("parameter", "start", "step", "max") if getattr(self, key) is None]:
                raise ValueError(f"{given[0]} needs {' and '.join(missing)} too")
        elif self.stages and self.parameter and all(stage.value is None for stage in self.stages):
            raise ValueError("no stage has a value for the parameter")
        elif not self.stages and (unused := self._keys_in_use):
            raise ValueError(f"{unused[0]} needs stages, or start, step and max, or ranges")
        stages = self.resolved_stages()
        for number, stage in enumerate(stages):
            _check_limits(number, stage, is_final=number == len(stages) - 1)
        return self

    @property
    def _keys_in_use(self) -> list[str]:
        return [key for key in self.model_dump(exclude_defaults=True) if key != "review_share" or self.review_share]

    def _check_ranges(self) -> None:
        if unused := [key for key in self._keys_in_use if key in _ONLY_FOR_STAGES]:
            raise ValueError(f"{unused[0]} is for stages, and ranges take their place; remove one of them")
        if self.via == "kwargs":
            raise ValueError("ranges are drawn for each episode, so via should be parameters or options")
        if self.demote_below is not None and (self.threshold is None or self.demote_below > self.threshold):
            raise ValueError("with ranges, demote_below needs a threshold that is at least as high")


def _check_limits(number: int, stage: Stage, is_final: bool) -> None:
    if stage.shaped_fitness and not stage.wrappers:
        raise ValueError(f"stage {number} has shaped_fitness, but no wrappers")
    if any(map(_contains_range, stage.kwargs.values())):
        raise ValueError(f"stage {number} has a range, which kwargs cannot take; use a parameter or an option")
    for name, value in (stage.parameters | stage.options).items():
        if _contains_range(value) and not range_of(value):
            raise ValueError(f"stage {number} has a range inside '{name}', and only a whole value can be one")
    if is_final:
        return
    if number and None not in (stage.threshold, stage.demote_below) and stage.demote_below > stage.threshold:  # type: ignore[operator]
        raise ValueError(f"stage {number} has demote_below above its threshold")


def _contains_range(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return bool(range_of(value)) or any(map(_contains_range, parts))


def _value_sequence(start: float, step: float, end: float) -> list[float]:
    """Return the values from `start` to `end`. The last is `end` itself, even if that is less than a step away."""
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"steps of {step:g} never lead from {start:g} to {end:g}")
    if (count := (end - start) / step - 1e-9) > MAX_STAGES - 1:
        raise ValueError(f"steps of {step:g} from {start:g} to {end:g} make more than {MAX_STAGES:,} stages")
    values = [*(start + index * step for index in range(math.ceil(count))), end]
    # Floats are rounded, so that three steps of 0.1 make 0.3.
    return values if all(type(value) is int for value in values) else [float(f"{value:.12g}") for value in values]
