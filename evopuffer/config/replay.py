"""`evolution.schedule`: changes of genes and shape at set points of a run."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from evopuffer.config.genes import PPO_GENES, SHAPE_GENES, GenesConfig
from evopuffer.config.section import Section
from evopuffer.config.values import Share, Width, Widths, one_message, reason_of
from evopuffer.errors import suggestion


class ShapeChange(Section):
    """As lineage.jsonl records it."""

    operation: Annotated[str, Field(max_length=40)]
    network: Annotated[str, Field(max_length=40)]
    to: Annotated[Width | Widths, one_message("should be a size, or a list of widths")]
    group: str | None = None
    """In an env with several agents. Without one, the change is for every group."""


def valid_genes(genes: dict[str, Any]) -> dict[str, Any]:
    for name in genes.keys() - set(PPO_GENES):
        if name in SHAPE_GENES:
            raise ValueError(f"{name} shapes only the founders; a schedule changes a network under `shape`")
        raise ValueError(f"'{name[:40]}' is not a gene.{suggestion(name, PPO_GENES)}")
    try:
        checked = GenesConfig.model_validate({name: {"choices": [value]} for name, value in genes.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{problem['loc'][0]}{reason_of(problem).removeprefix('each choice')}") from None
    return {name: getattr(checked, name).largest for name in genes}


class Change(Section):
    at: Share
    genes: Annotated[dict[str, Any], AfterValidator(valid_genes)] = Field(default_factory=dict)
    shape: Annotated[list[ShapeChange], Field(max_length=64)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_within_the_run(self) -> Self:
        if self.at in (0, 1):
            raise ValueError("`at` should be above 0 and below 1; `ppo` and `network` give the start")
        return self
