"""The config sections of population-based training: `population`, `evolution` and `fitness`."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from evopuffer.config.genes import Change, EnvGenes, GenesConfig
from evopuffer.config.values import (
    DERIVED,
    AutoOrBool,
    Count,
    Depth,
    EmptyIfNull,
    Fraction,
    Integer,
    NonNegative,
    Nullable,
    Number,
    Section,
    Text,
    Width,
    Word,
    WordOrNone,
)


class PopulationConfig(Section):
    size: Annotated[Count, Field(le=1024), DERIVED] = 4
    """Number of members. `auto` is [usually one island](search.md#islands) with pooling, and 8 without."""
    island_size: Annotated[Count, Field(le=1024), DERIVED] = 4
    """Members that learn from one batch and average their actors. `auto` is 4, 2 with cheap steps, or 1."""

    def islands(self, members: int | None = None) -> list[range]:
        """Return the positions of the islands that a run starts with. A remainder joins the first of them.

        `members` replaces `size` for a stored run that has fewer members than it began with.
        """
        members = members or self.size
        return even_parts(members, max(members // self.island_size, 1))


def even_parts(total: int, parts: int) -> list[range]:
    """Divide `range(total)` into parts whose lengths differ by at most one, the longest first."""
    length, extra = divmod(total, parts)
    return [range(i * length + min(i, extra), (i + 1) * length + min(i + 1, extra)) for i in range(parts)]


class ArchitectureConfig(Section):
    rate: Fraction = 0.5
    """The fraction of island copies that change shape. A stalled island also tries one after 0.1 / rate of a run."""
    min_width: Width = 16
    """Mutation narrows no layer below this, and widens first any hidden layer that starts below it."""
    max_width: Width = 256
    """Mutation widens no hidden layer or LSTM beyond this."""
    min_depth: Depth = 1
    """Mutation leaves at least this many hidden layers."""
    max_depth: Depth = 4
    """Mutation adds no hidden layer beyond this many."""
    min_channels: Width = 8
    """Mutation leaves a convolution at least this many channels."""
    max_channels: Width = 96
    """Mutation gives a convolution no more channels than this."""
    max_convolutions: Depth = 4
    """Mutation adds no convolution beyond this many."""
    max_kernel: Annotated[Count, Field(le=64)] = 6
    """Mutation grows no kernel beyond this."""
    max_latent: Width = 512
    """Mutation widens the latent layer no further than this."""

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        for name in ("width", "depth", "channels"):
            if (least := getattr(self, f"min_{name}")) > (most := getattr(self, f"max_{name}")):
                raise ValueError(f"min_{name} ({least}) is larger than max_{name} ({most})")
        return self


class WeightsConfig(Section):
    noise: Fraction = 0
    """Size of the noise added to a child's actor weights, as a fraction of each layer's root mean square."""
    dormant: Annotated[Fraction, Field(lt=1)] = 0
    """Reset a child's hidden units whose activations vary less than this fraction of their layer's mean (ReDo)."""


class EvolutionConfig(Section):
    strategy: Annotated[Literal["tournament", "random_search", "none"], WordOrNone] = "tournament"
    """`tournament` selects and mutates. `random_search` only draws initial genes. `none` uses the config's values."""
    pooling: Annotated[AutoOrBool, DERIVED] = "auto"
    """Whether a tournament's members [learn from one batch](search.md#islands), and average their actors."""
    generations: Annotated[Count, DERIVED] = 20
    """About how many generations the budget is cut into. `auto` is 20, or more with pooling or a curriculum."""
    tournament_size: Count = 2
    """A parent is the best of this many draws from the top half."""
    elites: Annotated[Integer, Field(ge=0)] = 1
    """How many of the best members are never replaced. The leader is kept even at 0."""
    replace_share: Fraction = 0.25
    """The fraction of an island's members, and of the islands, rounded up, that may be replaced after a generation."""
    noise_gate: NonNegative = 2.0
    """A member is replaced, or loses the lead, only if its rival is this many standard errors ahead."""
    patience: Annotated[Count | None, Nullable] = None
    """After this many generations without a replacement, rank by mean and replace the worst. `null` never does."""
    gene_rate: Fraction = 0.4
    """Chance that each of a child's genes mutates. Above 0, at least one does."""
    restart_after: Annotated[Annotated[Integer, Field(ge=0)] | None, Nullable] = 0
    """A [challenger](search.md#challengers) may start on new weights after this many steps. `null` never does."""
    share_across_processes: Annotated[StrictBool, DERIVED] = True
    """Whether an island that is [divided among processes](speed.md#several-processes) sends its steps."""
    max_cost: Annotated[Annotated[Number, Field(ge=1)] | None, Nullable] = 3
    """No mutation or drawn gene raises a member's [compute](search.md#genes) above this many times the config's."""
    schedule: Annotated[list[Change], Field(max_length=1000), EmptyIfNull] = Field(default_factory=list)
    """With `strategy: none`, changes of genes and architecture to [replay](search.md#the-winner)."""
    env_genes: EnvGenes = Field(default_factory=dict)
    """Arguments of the env's constructor to [search](objectives.md#genes-of-the-env), each with a range or choices."""
    genes: GenesConfig = GenesConfig()
    architecture: ArchitectureConfig = ArchitectureConfig()
    weights: WeightsConfig = WeightsConfig()

    @property
    def searches(self) -> bool:
        """Whether members get genes other than the config's values."""
        return self.strategy != "none"

    @model_validator(mode="after")
    def _schedule_can_be_followed(self) -> Self:
        if self.schedule and self.strategy != "none":
            raise ValueError(f"a schedule takes the place of a search, so strategy should be none, not {self.strategy}")
        for before, after in pairwise(self.schedule):
            if after.at < before.at:
                raise ValueError(f"the schedule goes back from {before.at:g} to {after.at:g}")
        return self


class FitnessConfig(Section):
    source: Annotated[Literal["training", "evaluation"], Word] = "training"
    """`training` scores the training episodes, at no cost. `evaluation`, as with env genes, plays greedy ones."""
    info_key: Annotated[Text | None, Nullable] = None
    """Score an episode by this entry of `info`, such as `is_success`, in place of its return."""
    info_reduce: Annotated[Literal["last", "sum"], Word] = "last"
    """Whether an episode's score is the `last` value of `info_key` or the `sum` of its values."""
    minimize: StrictBool = False
    """With `info_key`, the score is a cost: lower is better, and `train.target_fitness` is an upper limit."""
    episodes: Count = 64
    """The most training episodes that a fitness averages, rounded up to the same number from each env."""
    min_episodes: Annotated[Count, DERIVED] = 2
    """With fewer training episodes than this, evaluation makes up the rest. `auto` is 2, or 4 without pooling."""
    evaluation_episodes: Count = 8
    """With `source: evaluation`, each member's most episodes after a generation. Env genes make the default 16."""
    pick_episodes: Annotated[Integer, Field(ge=0, le=1_000_000)] = 16
    """The fewest episodes that the last finalists play to [pick the winner](search.md#the-winner). 0 is no pick."""
    target_episodes: Annotated[Count, Field(ge=2)] = 64
    """Fresh greedy episodes that confirm `train.target_fitness`. They take at most a tenth of the budget."""
    score_episodes: Count = 100
    """Episodes, on fresh seeds, that give the winner's reported score."""
    max_episode_steps: Annotated[Count | None, Nullable] = None
    """Evaluation episodes are cut off here. `null` is the env's time limit, or 10,000 without one."""

    @property
    def sign(self) -> int:
        """A search always maximizes this times the score. Whatever a user sees or gives is the score itself."""
        return -1 if self.minimize else 1

    @model_validator(mode="after")
    def _minimizes_a_cost(self) -> Self:
        if self.minimize and not self.info_key:
            raise ValueError("minimize needs info_key, the entry of info that is the cost; PPO maximizes the reward")
        return self
