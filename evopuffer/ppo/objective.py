"""The Engine protocol, and the PPO update that every engine must compute.

For each minibatch, with ratio = exp(log_prob - old_log_prob) (Schulman et al., 2017):

    policy loss = -mean(min(ratio * A, clip(ratio, 1 - c, 1 + c) * A))
    value loss  = mean(max((V - R)^2, (old_V + clip(V - old_V, -cv, cv) - R)^2)) / 2
    bound loss  = mean(sum over clipped dimensions of max(distance of the mean beyond a bound / std - 1, 0))
    loss        = policy loss + value_coef * value loss - entropy_coef * mean(entropy) + bound_coef * bound loss

Far beyond a bound, every sample is clipped to the same action, and no advantage could bring the mean back. The bound
loss does, and leaves std alone.

A sample whose action was forced adds 0 to the sums behind the policy's means. Masked actions have a probability
of 0. A squashed Gaussian's log-probability and entropy both include log(1 - tanh(u)^2); the entropy has no
closed form, so it is estimated at the sample, as u = mean + std * z with z held fixed.

The update stops if mean(ratio - 1 - log(ratio)) exceeds `target_kl`, or if the gradient is not finite.
Otherwise the gradient of actor and critic together is clipped by its norm, and Adam takes a step. The
critic's MLP steps at `critic_lr_scale` times the learning rate.

`Engine.fit_critics` is the same update with the value loss alone. It changes only the weights that the actor does not
use, so a shared trunk stays as it is, and the gradient's norm is that of those weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.config.values import schedule_ends
from evopuffer.envs.spaces.observations import Pixels
from evopuffer.jit import routine
from evopuffer.networks.member import Network
from evopuffer.networks.spec import Floats

Result = TypeVar("Result")
Indices = NDArray[np.int64]

BETA_1 = 0.9
BETA_2 = 0.999
ADAM_EPSILON = 1e-5
NORM_EPSILON = 1e-6
MASKED_LOGIT = -1e30
"""The logit of a masked action. It is finite, so that a probability of 0 times its logarithm is 0."""

IMAGES_AT_ONCE = {"cpu": 64, "gpu": 4096}
"""The most images in one forward pass. On a CPU, a larger batch would be slower and take more memory."""

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_FOUR = math.log(4)

STATISTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")


class Settings(NamedTuple):
    """One network's hyperparameters for one update. A limit that is switched off is inf."""

    learning_rate: float
    clip_range: float
    value_clip_range: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    target_kl: float
    critic_lr_scale: float
    bound_coef: float = 0.0


def settings_at(config: PPOConfig, progress: float) -> Settings:
    """Return the hyperparameters that a learner needs, at that point of their schedules."""

    def value(schedule: float | tuple[float, float] | None) -> float:
        if schedule is None:
            return math.inf
        start, end = schedule_ends(schedule)
        return start + (end - start) * progress

    return Settings._make(value(getattr(config, name)) for name in Settings._fields)


class Samples(NamedTuple):
    features: Floats
    actions: Floats
    masks: NDArray[np.bool_]
    """[samples, logits], or no columns if nothing is masked."""
    chosen: NDArray[np.bool_]
    """Whether the policy chose the action. It is false for a forced action."""
    log_probs: Floats
    values: Floats
    advantages: Floats
    returns: Floats


class TrunkInputs(NamedTuple):
    """The inputs, besides Samples, of a network with a trunk (a CNN, an LSTM or a user's encoder)."""

    pixels: Callable[[NDArray[np.int64]], Pixels]
    """This function returns the pixels of the samples at the given indices."""
    recurrent_state: Floats
    """[samples, trunks, 2, units]: the LSTM's state before each sample, as stored during the rollout."""
    restarts: NDArray[np.bool_]
    """True where a sample does not follow the one before it, so that the LSTM restarts from the stored state."""
    sequence_length: int
    """`Batch.order` holds sequences of this many consecutive samples. Each one starts from its stored state."""


@dataclass(frozen=True)
class Batch:
    """Minibatch i is the samples `order[bounds[i] : bounds[i + 1]]`; `order` runs through every epoch."""

    samples: Samples
    order: NDArray[np.int64]
    bounds: NDArray[np.int64]
    settings: Settings
    trunk_inputs: TrunkInputs | None = None


@dataclass(frozen=True)
class Update:
    steps: int
    diverged: bool
    totals: NDArray[np.float64]
    """The sum of each of STATISTICS over the gradient steps taken."""

    @classmethod
    def of(cls, row: NDArray[np.float64]) -> "Update":
        return cls(int(row[0]), bool(row[1]), row[2:].copy())


NO_UPDATE = Update(0, False, np.zeros(len(STATISTICS)))


class Engine(Protocol):
    """An engine holds P networks with the same inputs and action head. Their shapes and settings may all differ."""

    name: str
    device: str
    device_bytes: int | None
    """The GPU's free memory, or None on a CPU."""
    is_out_of_time: Callable[[], bool]
    """The stacked engine ends an update when this returns true between minibatches. A fused update runs to its end."""

    def load(self, networks: Sequence[Network]) -> None:
        """Replace the engine's networks with copies of these."""

    def infer(self, features: Floats, pixels: Pixels | None = None, recurrent_state: Floats | None = None) -> Floats:
        """Map [P, n, features] to [P, n, outputs]: logits, means, and then log standard deviations.

        Networks with a trunk also take pixels and a recurrent state, and append their value and flattened next state.
        """

    def outputs(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        """Return `infer`'s outputs for some networks, each for its own rows of features. They must have no trunk."""

    def values(self, features: Mapping[int, Floats]) -> dict[int, Floats]:
        """Return the critics' values, in the same way."""

    def in_groups(self, job: Callable[[list[int]], Result], costs: Mapping[int, float]) -> list[Result]:
        """Call `job` on groups of the positions in `costs`. Jobs may run at once, each on its own members.

        The stacked engine calls `job` once, with every position. The fused engine calls it on a thread for each member.
        """

    def update(self, batches: Sequence[Batch | None]) -> list[Update]:
        """Run a PPO update for each network. A network whose batch is None stays as it is."""

    def fit_critics(self, batches: Sequence[Batch | None]) -> list[Update]:
        """Train only the critics. The actors' weights and optimizer state do not change."""

    def unload(self) -> list[Network]:
        """Return copies of the networks with their current weights and optimizer state."""

    def close(self) -> None: ...


def bias_correction(beta: float, steps: NDArray[np.int64]) -> Floats:
    """Return Adam's 1 - beta^t. Engines then update it as a moving average of ones: c += (1 - beta) * (1 - c)."""
    # The floor avoids 0 / 0 for a weight that has not taken a step yet.
    return np.maximum(-np.expm1(np.log(beta) * steps), 1e-20).astype(np.float32)


@routine
def log_tanh_derivative(x: float) -> float:
    """Return log(1 - tanh(x)^2), in a form that holds where tanh rounds to 1."""
    return LOG_FOUR - 2 * abs(x) - 2 * math.log1p(math.exp(-2 * abs(x)))
