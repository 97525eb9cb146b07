"""The searched hyperparameters (`evolution.genes` and `env_genes`), and their changes in `evolution.schedule`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    TypeAdapter,
    ValidationError,
    create_model,
    model_serializer,
    model_validator,
)

from evopuffer.activations import ACTIVATIONS
from evopuffer.config.ppo import HYPERPARAMETERS, Hyperparameter
from evopuffer.config.values import (
    DERIVED,
    ActivationName,
    Count,
    Depth,
    EmptyDictIfNull,
    Fraction,
    Number,
    Section,
    Text,
    Width,
    Widths,
    one_message,
    reason_of,
)
from evopuffer.errors import suggestion

FROZEN = "frozen"
# Each choice is built once before training.
_MOST_ENV_CHOICES = 32

SHAPE_GENES = ("width", "depth", "activation")
"""These genes shape only the initial networks. After that, architecture mutation changes them."""

RETURN_HORIZONS: dict[str, dict[str, float]] = {
    "immediate": {"gamma": 0.0},
    "short": {"gamma": 0.8},
    "long": {"gamma": 0.9995, "gae_lambda": 0.99},
    "episode": {"gamma": 0.9999, "gae_lambda": 1.0},
}
# Leaving one of these out is not the same as typing its default range. A recipe may set the first ones beyond that, the
# next are not searched where steps are cheap, and the last follow competition.
_DERIVED_GENES = (
    *("gamma", "gae_lambda", "horizon", "novelty_coef"),
    *("epochs", "reuse_rollouts", "critic_epochs"),
    *("entropy_coef", "magnet_coef"),
)
RECIPE_GENES = ("return_horizon", "memory", "action_repeat", "exploration", "q_critic")
"""These genes are searched between islands, by challengers. They take only choices."""


def _scale_name(value: Any) -> Any:
    return "".join(value.lower().replace("\N{MINUS SIGN}", "-").split()) if isinstance(value, str) else value


class Gene(Section):
    """The search space of one setting: a range on a scale, or choices. An integer setting's values are ints."""

    min: Number = 0
    max: Number = 0
    scale: Annotated[Literal["linear", "log", "1-x"], BeforeValidator(_scale_name)] = "linear"
    choices: Annotated[list[Any], Field(min_length=1, max_length=1000)] | None = None
    frozen: StrictBool = False

    @property
    def largest(self) -> Any:
        return self.choices[-1] if self.choices else self.max

    def nearest(self, value: float) -> float:
        if self.choices:
            return min(self.choices, key=lambda choice: abs(choice - value))
        return min(max(value, self.min), self.max)

    @model_validator(mode="before")
    @classmethod
    def _has_a_known_form(cls, data: Any) -> Any:
        # A bare list could be meant as a range or as choices.
        if not isinstance(data, dict | Gene):
            raise ValueError(f"should be {{min: ..., max: ...}}, {{choices: [...]}} or {FROZEN}")
        return data

    @model_validator(mode="after")
    def _range_fits_scale(self) -> Self:
        if self.choices:
            if self.model_fields_set & {"min", "max", "scale"}:
                raise ValueError("give either choices, or min, max and scale")
        elif self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is larger than max ({self.max:g}); set both, the lower as min")
        elif self.scale == "log" and self.min <= 0:
            raise ValueError(f"a log scale cannot reach 0, and min is {self.min:g}; raise it, or set scale to linear")
        elif self.scale == "1-x" and self.max >= 1:
            raise ValueError(f"a 1-x scale cannot reach 1, and max is {self.max:g}; lower it, or set scale to linear")
        return self

    @model_serializer
    def _as_typed(self) -> JsonValue:
        if self.frozen:
            return FROZEN
        return {"choices": self.choices} if self.choices else {"min": self.min, "max": self.max, "scale": self.scale}


def _validated_as(setting: Any) -> AfterValidator:
    """Return a validator that allows a gene only the values that the type `setting` allows."""
    adapter = TypeAdapter(setting)

    def checked(name: str, value: Any) -> Any:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{name} {reason_of(error.errors()[0])} (got {str(value)[:40]})") from None

    def validate(gene: Gene) -> Gene:
        if gene.choices:
            return gene.model_copy(update={"choices": sorted({checked("each choice", item) for item in gene.choices})})
        return gene.model_copy(update={"min": checked("min", gene.min), "max": checked("max", gene.max)})

    return AfterValidator(validate)


def _horizon_choices(gene: Gene) -> Gene:
    """Turn a range into `max` and its halves. Members step together, so each horizon has to divide the next."""
    if gene.choices:
        return gene
    choices = [gene.max]
    while choices[0] % 2 == 0 and choices[0] // 2 >= gene.min:
        choices.insert(0, choices[0] // 2)
    if len(choices) == 1 and gene.min < gene.max:
        raise ValueError(f"its values are max and halves of it, and {gene.max} has no whole half of {gene.min} or more")
    return Gene(choices=choices, frozen=gene.frozen)


def _choices_of(setting: Any) -> list[Any]:
    def has_choices(gene: Gene) -> Gene:
        if not gene.choices:
            raise ValueError(f"should be {{choices: [...]}} or {FROZEN}")
        return gene

    return [AfterValidator(has_choices), _validated_as(setting)]


def _range(low: float, high: float, scale: Literal["linear", "log", "1-x"] = "log", frozen: bool = False) -> Any:
    return Field(Gene(min=low, max=high, scale=scale, frozen=frozen))


def _field_for(name: str, row: Hyperparameter) -> Any:
    checks: list[Any] = [_validated_as(row.values), *([AfterValidator(_horizon_choices)] if name == "horizon" else [])]
    checks += [DERIVED] * (name in _DERIVED_GENES)
    default = Gene(min=row.low, max=row.high, scale=row.scale, frozen=row.frozen)
    return Annotated[Gene, *checks], Field(default, description=row.note or f"The search space of `ppo.{name}`.")


_PPOGenes: Any = create_model(
    "_PPOGenes", __base__=Section, **{name: _field_for(name, row) for name, row in HYPERPARAMETERS.items()}
)


_HORIZON_CHOICES = _choices_of(Literal["immediate", "short", "long", "episode"])
_MEMORY_CHOICES = _choices_of(Literal["frames", "lstm"])
_REPEAT_CHOICES = _choices_of(Annotated[Count, Field(ge=2, le=256)])
_EXPLORATION_CHOICES = _choices_of(Literal["less_noise", "noise", "novelty"])
_Q_CRITIC_CHOICES = _choices_of(Literal["replay"])


class GenesConfig(_PPOGenes):  # type: ignore[misc]
    """A gene for each of HYPERPARAMETERS, three for the shape of the initial networks, and the RECIPE_GENES."""

    model_config = Section.model_config | {"validate_default": True}

    width: Annotated[Gene, _validated_as(Width)] = _range(32, 128, frozen=True)
    """The width of the hidden layers in the initial population."""
    depth: Annotated[Gene, _validated_as(Depth)] = _range(1, 3, "linear", frozen=True)
    """The number of hidden layers in the initial population."""
    activation: Annotated[Gene, _validated_as(ActivationName)] = Gene(choices=sorted(ACTIVATIONS), frozen=True)
    """The activation in the initial population. This gene takes only choices."""

    return_horizon: Annotated[Gene, *_HORIZON_CHOICES, DERIVED] = Gene(choices=sorted(RETURN_HORIZONS))
    """The [horizons](search.md#recipes) that a challenger may try. `auto` is all that your other genes allow."""
    memory: Annotated[Gene, *_MEMORY_CHOICES] = Gene(choices=["frames", "lstm"])
    """The kinds of [memory](search.md#recipes) that a challenger may try."""
    action_repeat: Annotated[Gene, *_REPEAT_CHOICES] = Gene(choices=[4, 8, 16])
    """For how many steps a challenger may [hold its actions](search.md#recipes)."""
    exploration: Annotated[Gene, *_EXPLORATION_CHOICES, DERIVED] = Gene(choices=["less_noise", "noise", "novelty"])
    """The [ways to explore](search.md#recipes) that a challenger may try. `auto` is less_noise, noise, novelty."""
    q_critic: Annotated[Gene, *_Q_CRITIC_CHOICES, DERIVED] = Gene(choices=["replay"])
    """Whether a challenger may try a [Q-critic](search.md#recipes). `auto` is frozen if steps are cheap or many."""

    def searched(self) -> dict[str, Gene]:
        """Return the genes that are searched among members, which are all but the frozen ones and RECIPE_GENES."""
        return {name: gene for name, gene in self if not gene.frozen and name not in RECIPE_GENES}

    @model_validator(mode="before")
    @classmethod
    def _completed_by_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: _completed(gene, cls.model_fields[name].default) if name in cls.model_fields else gene
            for name, gene in data.items()
        }


def _completed(given: Any, default: Gene) -> Any:
    """Fill in the bounds and scale that a gene leaves out. Naming a gene in the config also unfreezes it."""
    if isinstance(given, str) and given.strip().lower() == FROZEN:
        given = {FROZEN: True}
    given = {} if given is None else given
    if not isinstance(given, dict) or given.get("choices") is not None:
        return given
    given = {key: value for key, value in given.items() if key != "choices"}
    return {key: getattr(default, key) for key in default.model_fields_set - {FROZEN}} | given


def _has_a_whole_space(given: Any) -> Any:
    """An env's argument has no default range to complete one from."""
    if isinstance(given, dict) and not ({"min", "max"} <= given.keys() or "choices" in given):
        raise ValueError("should be {min: ..., max: ...} or {choices: [...]}")
    return given


def _can_be_searched(gene: Gene) -> Gene:
    choices = gene.choices or []
    if not all(
        isinstance(choice, int | str) or (isinstance(choice, float) and math.isfinite(choice)) for choice in choices
    ):
        raise ValueError("each choice should be a finite number, a word, true or false")
    if len(choices) > _MOST_ENV_CHOICES:
        raise ValueError(f"has {len(choices)} choices, and the most is {_MOST_ENV_CHOICES}; give a range")
    if gene.frozen or (len(set(choices)) < 2 and gene.min == gene.max):
        raise ValueError("has nothing to search; give its one value in env.kwargs")
    return gene


EnvGenes = Annotated[
    dict[Text, Annotated[Gene, BeforeValidator(_has_a_whole_space), AfterValidator(_can_be_searched)]],
    Field(max_length=32),
    EmptyDictIfNull,
]
EnvGeneValues = dict[str, bool | int | float | str]
"""Values of some of `evolution.env_genes`. The others are as the config has them."""


class ShapeChange(Section):
    """One architecture mutation, in the form that lineage.jsonl records."""

    operation: Annotated[str, Field(max_length=40)]
    network: Annotated[str, Field(max_length=40)]
    to: Annotated[Width | Widths, one_message("should be a size, or a list of widths")]
    group: str | None = None
    """The agent group whose network changes, in a multi-agent env. None changes every group's."""


def valid_genes(genes: dict[str, Any]) -> dict[str, Any]:
    if "novelty_coef" in genes:
        raise ValueError("novelty_coef is the same for a whole island, so only the config or the search sets it")
    for name in genes.keys() - set(HYPERPARAMETERS):
        if name in SHAPE_GENES:
            raise ValueError(f"{name} shapes only the initial population; a schedule changes a network under `shape`")
        if name in RECIPE_GENES:
            raise ValueError(f"{name} is chosen for a whole island, by the search or by the config")
        raise ValueError(f"'{name[:40]}' is not a gene.{suggestion(name, HYPERPARAMETERS)}")
    try:
        checked = GenesConfig.model_validate({name: {"choices": [value]} for name, value in genes.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{problem['loc'][0]}{reason_of(problem).removeprefix('each choice')}") from None
    return {name: getattr(checked, name).largest for name in genes}


class Change(Section):
    at: Fraction
    genes: Annotated[dict[str, Any], AfterValidator(valid_genes)] = Field(default_factory=dict)
    shape: Annotated[list[ShapeChange], Field(max_length=64)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_within_the_run(self) -> Self:
        if self.at in (0, 1):
            raise ValueError("`at` should be above 0 and below 1; `ppo` and `network` give the start")
        return self
