"""`evolution.genes`: which settings are searched, and over what."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    TypeAdapter,
    ValidationError,
    model_serializer,
    model_validator,
)

from evopuffer.config.section import Section
from evopuffer.config.values import (
    ActivationName,
    Count,
    Depth,
    Epochs,
    NonNegative,
    Number,
    Positive,
    SequenceLength,
    Share,
    Width,
    reason_of,
)

FROZEN = "frozen"
SHAPE_GENES = ("width", "depth", "activation")
"""They shape the founders. From there on, architecture mutation does."""


def _scale_name(value: Any) -> Any:
    return "".join(value.lower().replace("\N{MINUS SIGN}", "-").split()) if isinstance(value, str) else value


class Gene(Section):
    """A range on a scale, or choices. The values of a setting that takes whole numbers are ints."""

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
    def _can_be_spanned(self) -> Self:
        if self.choices:
            if self.model_fields_set & {"min", "max", "scale"}:
                raise ValueError("give either choices, or min, max and scale")
        elif self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is larger than max ({self.max:g})")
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


def _values_are(setting: Any) -> AfterValidator:
    """A gene takes only values that its setting would."""
    adapter = TypeAdapter(setting)

    def checked(name: str, value: Any) -> Any:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{name} {reason_of(error.errors()[0])} (got {str(value)[:40]})") from None

    def validate(gene: Gene) -> Gene:
        if gene.choices:
            return gene.model_copy(update={"choices": sorted({checked("each choice", each) for each in gene.choices})})
        return gene.model_copy(update={"min": checked("min", gene.min), "max": checked("max", gene.max)})

    return AfterValidator(validate)


def _by_halving(gene: Gene) -> Gene:
    """Members step together, so each horizon has to fit a whole number of times into the next."""
    if gene.choices:
        return gene
    choices = [gene.max]
    while choices[0] % 2 == 0 and choices[0] // 2 >= gene.min:
        choices.insert(0, choices[0] // 2)
    if len(choices) == 1 and gene.min < gene.max:
        raise ValueError(f"its values are max and halves of it, and {gene.max} has no whole half of {gene.min} or more")
    return Gene(choices=choices, frozen=gene.frozen)


def _range(low: float, high: float, scale: Literal["linear", "log", "1-x"] = "log", frozen: bool = False) -> Any:
    return Field(Gene(min=low, max=high, scale=scale, frozen=frozen))


class GenesConfig(Section):
    model_config = Section.model_config | {"validate_default": True}

    learning_rate: Annotated[Gene, _values_are(Positive)] = _range(3e-4, 1e-2)
    """Under a schedule, a gene is its start and scales all of it."""
    gamma: Annotated[Gene, _values_are(Share)] = _range(0.97, 0.999, "1-x")
    """See [evolution.md](evolution.md#genes) for the forms that a gene takes."""
    gae_lambda: Annotated[Gene, _values_are(Share)] = _range(0.8, 0.99, "1-x")
    """As `ppo.gae_lambda`."""
    entropy_coef: Annotated[Gene, _values_are(NonNegative)] = _range(1e-4, 3e-2)
    """As `ppo.entropy_coef`."""
    clip_range: Annotated[Gene, _values_are(Positive)] = _range(0.1, 0.4)
    """As `ppo.clip_range`."""
    value_coef: Annotated[Gene, _values_are(NonNegative)] = _range(0.25, 1.0)
    """As `ppo.value_coef`."""
    epochs: Annotated[Gene, _values_are(Epochs)] = _range(2, 12)
    """As `ppo.epochs`."""
    minibatch_size: Annotated[Gene, _values_are(Count)] = _range(64, 512)
    """At most a whole rollout."""
    horizon: Annotated[Gene, _values_are(Count), AfterValidator(_by_halving)] = _range(32, 256, frozen=True)
    """`max` and its halves down to `min`, or choices that each divide the next."""
    sequence_length: Annotated[Gene, _values_are(SequenceLength)] = _range(4, 64, frozen=True)
    """Only with an LSTM."""
    value_clip_range: Annotated[Gene, _values_are(Positive)] = _range(0.1, 10.0, frozen=True)
    """As `ppo.value_clip_range`."""
    max_grad_norm: Annotated[Gene, _values_are(Positive)] = _range(0.25, 5.0, frozen=True)
    """As `ppo.max_grad_norm`."""
    target_kl: Annotated[Gene, _values_are(Positive)] = _range(0.01, 0.2, frozen=True)
    """As `ppo.target_kl`."""
    width: Annotated[Gene, _values_are(Width)] = _range(32, 128, frozen=True)
    """Of a founder's hidden layers."""
    depth: Annotated[Gene, _values_are(Depth)] = _range(1, 3, "linear", frozen=True)
    """A founder's number of hidden layers."""
    activation: Annotated[Gene, _values_are(ActivationName)] = Gene(choices=["relu", "tanh"], frozen=True)
    """A founder's activation. It takes only choices."""

    def searched(self) -> dict[str, Gene]:
        return {name: gene for name, gene in self if not gene.frozen}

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
    """Naming a gene thaws it, and a bound or scale that is left out is the default's."""
    if isinstance(given, str) and given.strip().lower() == FROZEN:
        given = {FROZEN: True}
    given = {} if given is None else given
    if not isinstance(given, dict) or given.get("choices") is not None:
        return given
    given = {key: value for key, value in given.items() if key != "choices"}
    return {name: getattr(default, name) for name in default.model_fields_set - {FROZEN}} | given


PPO_GENES = tuple(name for name in GenesConfig.model_fields if name not in SHAPE_GENES)
