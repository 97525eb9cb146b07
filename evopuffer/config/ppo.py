"""The `ppo` section, and the table of the hyperparameters that evolution can search."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import StrictBool

from evopuffer.config.values import (
    DERIVED,
    AutoOrBool,
    Correlation,
    Count,
    CriticEpochCount,
    CriticEpochs,
    Epochs,
    Fraction,
    NonNegative,
    Nullable,
    Positive,
    ReusedRollouts,
    RolloutCount,
    Schedule,
    Section,
    SequenceLength,
    schedule_ends,
)

# Under `reuse_rollouts: auto`, a step is trained on up to this many times in all. A pass costs far more with a trunk.
_MLP_PASSES = 8
_TRUNK_PASSES = 6
_MLP_CRITIC_EPOCHS = 3

PLAIN_PPO = {
    "critic_epochs": 0,
    "critic_lr_scale": 1.0,
    "reuse_rollouts": 0,
    "noise_correlation": 0.0,
    "bound_coef": 0.0,
}
"""These values switch off what evopuffer adds to the usual update of one agent."""
PLAIN_NETWORK = {"first_layer_init": "orthogonal", "log_std_init": 0.0}


class PPOConfig(Section):
    learning_rate: Annotated[Schedule, DERIVED] = (3e-4, 0.0)
    """Adam's step size, or its linear schedule `[start, end]`. `auto` [follows the budget](learner.md#defaults)."""
    critic_lr_scale: Positive = 4.0
    """The critic's MLP learns at this many times the learning rate."""
    gamma: Fraction = 0.99
    """Discount factor."""
    gae_lambda: Fraction = 0.95
    """The lambda of generalized advantage estimation (GAE)."""
    horizon: Annotated[Count, DERIVED] = 128
    """Steps per env per rollout. `auto` is 128, or [less in a short run or a large batch](learner.md#defaults)."""
    minibatch_size: Annotated[Count, DERIVED] = 128
    """Samples per gradient step, at most a whole rollout. `auto` [follows the budget](learner.md#defaults)."""
    epochs: Epochs = 2
    """Passes over the samples in each update."""
    critic_epochs: CriticEpochs = "auto"
    """Passes that [fit the critic alone](learner.md#defaults) before those. `auto` is 3 or fewer."""
    reuse_rollouts: ReusedRollouts = "auto"
    """Earlier rollouts that an update also learns from. `auto` is [as many as suit the epochs](learner.md#defaults)."""
    sequence_length: SequenceLength = 16
    """With an LSTM, the number of steps in truncated backpropagation through time."""
    clip_range: Schedule = 0.2
    """PPO clips the probability ratio to within this distance of 1. It is a number or `[start, end]`."""
    value_clip_range: Annotated[Schedule | None, Nullable] = None
    """How far a value may move in `critic_epochs`, and again in `epochs`: a number, `[start, end]` or `null`."""
    entropy_coef: Annotated[NonNegative, DERIVED] = 5e-3
    """Weight of the entropy bonus. `auto` is 0.005, or 0.1 in [competition](multi_agent.md#mixed-play)."""
    magnet_coef: Annotated[NonNegative, DERIVED] = 0
    """Weight of the pull toward the policy as its generation began. `auto` is 0, or 0.5 in competition."""
    noise_correlation: Correlation = 0.95
    """While rewards are sparse, the [correlation in time](learner.md#exploration) of some envs' action noise."""
    novelty_coef: NonNegative = 0
    """The largest [bonus for a novel state](learner.md#exploration), as a fraction of the best reward."""
    value_coef: NonNegative = 0.5
    """Weight of the value loss, which is half the squared error."""
    bound_coef: NonNegative = 0.02
    """Weight of the loss that [brings back a mean action](learner.md#action-bounds) that lies far beyond its bound."""
    max_grad_norm: Annotated[Positive | None, Nullable] = 0.5
    """Limit on the norm of a member's whole gradient. `null` turns it off."""
    target_kl: Annotated[Positive | None, Nullable] = 0.1
    """A member's update stops at the first minibatch whose KL estimate exceeds this. `null` turns it off."""
    bootstrap_truncation: AutoOrBool = "auto"
    """Whether a truncated episode is valued as if it went on. `auto` [finds that out](learner.md#time-limits)."""
    normalize_observations: Annotated[StrictBool, DERIVED] = True
    """Standardize Box observations by running statistics. `auto` is `true`, unless the start is an SB3 model."""
    normalize_rewards: StrictBool = True
    """[Centre rewards and scale them](learner.md#rewards) by the deviation of the member's discounted return."""

    def reused_rollouts(self, is_mlp: bool) -> int:
        """Return `reuse_rollouts` as a number, for separate MLPs or for a network with a trunk."""
        if self.reuse_rollouts != "auto":
            return self.reuse_rollouts
        return max((_MLP_PASSES if is_mlp else _TRUNK_PASSES) // self.epochs - 1, 0)

    def critic_epochs_for(self, is_mlp: bool) -> int:
        """Return `critic_epochs` as a number, for separate MLPs or for a network with a trunk."""
        if self.critic_epochs != "auto":
            return self.critic_epochs
        return _MLP_CRITIC_EPOCHS if is_mlp else 0

    def passes(self, is_mlp: bool) -> float:
        """Return how often each step is trained on in all. A pass of the critic alone counts as half."""
        return (self.epochs + self.critic_epochs_for(is_mlp) / 2) * (1 + self.reused_rollouts(is_mlp))

    def initial_gene(self, name: str, is_mlp: bool = True) -> float | None:
        """Return a setting as a gene's value: the start of a schedule, or None for a limit that is switched off."""
        automatic = {"reuse_rollouts": self.reused_rollouts, "critic_epochs": self.critic_epochs_for}
        setting = automatic[name](is_mlp) if name in automatic else getattr(self, name)
        return None if setting is None else schedule_ends(setting)[0]

    def with_genes(self, genes: Mapping[str, float]) -> Self:
        """Return a copy with the genes' values. For a schedule, a gene sets the start and scales the end with it."""

        def setting(old: Any, gene: float) -> Any:
            return (gene, gene * old[1] / old[0]) if isinstance(old, tuple) else gene

        return self.model_copy(update={name: setting(getattr(self, name), gene) for name, gene in genes.items()})


class Hyperparameter(NamedTuple):
    """A setting of PPOConfig that can be a gene. The terminal shows it under `heading`, in `format`."""

    values: Any
    """The type that each value of the gene must have."""
    low: float
    high: float
    heading: str
    format: str
    scale: Literal["linear", "log", "1-x"] = "log"
    frozen: bool = False
    """Whether the gene is left out of the search unless a config names it."""
    note: str = ""
    """What the config reference says of the gene."""


HYPERPARAMETERS = {
    "learning_rate": Hyperparameter(
        Positive, 1e-4, 4e-3, "rate", ".1e", note="With a schedule, the gene sets its start and scales its end."
    ),
    # Early fitness favours a low gamma even where it later fails, so its range starts high.
    "gamma": Hyperparameter(Fraction, 0.95, 0.9999, "gamma", ".4g", "1-x", note="With `auto`, a recipe may go beyond."),
    "gae_lambda": Hyperparameter(Fraction, 0.8, 0.99, "lambda", ".2f", "1-x", note="`auto` is as for `gamma`."),
    "entropy_coef": Hyperparameter(NonNegative, 1e-3, 3e-2, "entropy", ".1e", note="`auto` is higher in competition."),
    "magnet_coef": Hyperparameter(
        NonNegative, 0.3, 1.0, "magnet", ".2f", frozen=True, note="With `auto`, it is searched only in competition."
    ),
    # Plain PPO needs the upper half of this range. With reuse, `evolution.max_cost` ends it sooner.
    "epochs": Hyperparameter(Epochs, 1, 10, "ep", "d", note="`auto` keeps the config's value if steps are cheap."),
    "reuse_rollouts": Hyperparameter(RolloutCount, 0, 5, "reuse", "d", "linear", note="`auto` is as for `epochs`."),
    "critic_epochs": Hyperparameter(
        CriticEpochCount, 0, 4, "critic ep", "d", "linear", note="`auto` is as for `epochs`."
    ),
    "critic_lr_scale": Hyperparameter(Positive, 1.0, 10.0, "critic", ".1f", frozen=True),
    "horizon": Hyperparameter(
        Count,
        32,
        256,
        "horizon",
        "d",
        frozen=True,
        note="`max` and its halves, or choices that each divide the next. With `auto`, only a recipe sets it.",
    ),
    "minibatch_size": Hyperparameter(
        Count, 64, 512, "batch", "d", frozen=True, note="A minibatch is at most a whole rollout."
    ),
    "sequence_length": Hyperparameter(SequenceLength, 4, 64, "seq", "d", frozen=True, note="This gene needs an LSTM."),
    "clip_range": Hyperparameter(Positive, 0.1, 0.4, "clip", ".2f", frozen=True),
    "value_clip_range": Hyperparameter(Positive, 0.1, 10.0, "vclip", ".2g", frozen=True),
    "noise_correlation": Hyperparameter(Correlation, 0.5, 0.99, "corr", ".2f", "1-x", frozen=True),
    "novelty_coef": Hyperparameter(
        NonNegative,
        0.01,
        0.3,
        "novelty",
        ".2g",
        frozen=True,
        note="With `auto` the `exploration` gene may set this, and with `frozen` nothing does.",
    ),
    "value_coef": Hyperparameter(NonNegative, 0.25, 1.0, "value", ".2f", frozen=True),
    "max_grad_norm": Hyperparameter(Positive, 0.25, 5.0, "norm", ".2g", frozen=True),
    "target_kl": Hyperparameter(Positive, 0.01, 0.2, "kl", ".2g", frozen=True),
}
