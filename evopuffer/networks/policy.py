"""The trained policy that `load_policy` gives to users. It runs in NumPy."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config import names
from evopuffer.config.arguments import note_secrets
from evopuffer.config.changes import Changes, by_key_path, is_changed, named_env_code, named_stage_code
from evopuffer.config.curriculum import Stage
from evopuffer.config.loading import load_config, with_value
from evopuffer.config.secrets import redacting_errors
from evopuffer.config.sections import AgentsConfig, EnvConfig
from evopuffer.envs.buffers import Flags
from evopuffer.envs.lookup import find_adapter
from evopuffer.envs.spaces.actions import MASK_KEY, MASK_METHOD, BoxDecoder, flat_mask, forced_action
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP, AgentSpec, Codecs
from evopuffer.envs.spaces.observations import Pixels
from evopuffer.envs.spaces.structure import index_batch, leaves, path_name, pick
from evopuffer.envs.stored_names import ReadFrom, StoredEnv, check_stored_names
from evopuffer.errors import ConfigError
from evopuffer.networks.forward import Inputs, layer_outputs, mlp_inputs, trunk_activations
from evopuffer.networks.member import Model
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import LOG_STD, Floats, Templates
from evopuffer.seeding import EnvStream, env_generator

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

_MASK_HINTS = {"info": "info=info", "method": f"mask=env.get_wrapper_attr('{MASK_METHOD}')()"}
_BATCH_MASK_HINTS = dict.fromkeys(_MASK_HINTS, "masks")


class Actor:
    """One agent's part of a policy: its group's network, and a recurrent state of its own."""

    def __init__(self, model: Model, codecs: Codecs, encoder: "Encoder | None") -> None:
        self._network, self._scaler = model.network, model.scaler
        self._value_units = model.return_moments or Moments.empty(1)
        self._codecs, self._history = codecs, model.network.spec.history
        self._encoder = encoder
        self.reset()

    def reset(self) -> None:
        # `act` runs only the actor's trunk, so there is one copy of its state.
        self._recurrent_state = np.zeros((1, 1, *self._network.spec.state_shape[1:]), np.float32)
        self._batch_state: Floats | None = None

    def act(self, observation: Any, mask: Any, info: Mapping[str, Any] | None, rng: np.random.Generator | None) -> Any:
        """Sample an action with `rng`, or take the most likely action if it is None."""
        # The network runs first, since an LSTM has to see every observation, even when the action is forced.
        raw = Inputs(*self._encoded(observation, None), self._recurrent_state)
        outputs, next_state = self._outputs(self._scaled(raw))
        if next_state is not None:
            self._recurrent_state = next_state[:, None]
        forced = forced_action(info) if info else None
        if forced is not None and not self._history:
            return forced
        if mask is None and self._codecs.mask_origin == "info" and info is not None:
            mask = info.get(MASK_KEY)
        else:
            mask = self._given_mask(observation, mask, _MASK_HINTS)
        actions = self._choose(outputs, None if mask is None or forced is not None else self._legal(mask), rng)
        if self._history:
            actions, self._recurrent_state[:, 0, 0] = self._history.step(
                raw.features, actions, raw.recurrent_state[:, 0, 0]
            )
        return self._codecs.actions.for_env(actions)[0] if forced is None else forced

    def act_batch(self, observations: Any, masks: Any, starts: Any, rng: np.random.Generator | None) -> Any:
        raw = self._batch_inputs(observations, starts)
        inputs = self._scaled(raw)
        outputs, next_state = self._outputs(inputs)
        if next_state is not None:
            # `values` needs the state of the critic's trunk, if it has its own.
            others = range(1, inputs.recurrent_state.shape[1])
            states = [trunk_activations(self._network, i, inputs, self._encoder)["recurrent_state"] for i in others]
            self._batch_state = np.stack([next_state, *states], axis=1)
        legal = self._legal_batch(self._given_mask(observations, masks, _BATCH_MASK_HINTS), len(outputs))
        actions = self._choose(outputs, legal, rng)
        if self._history:
            actions, state = self._history.step(raw.features, actions, raw.recurrent_state[:, 0, 0])
            self._batch_state = state[:, None, None].copy()
        return self._codecs.actions.decode(actions)

    def probabilities(self, observations: Any, actions: Any, masks: Any, starts: Any) -> NDArray[np.float64]:
        head, outputs = self._codecs.head, self._outputs(self._scaled(self._batch_inputs(observations, starts)))[0]
        legal = self._legal_batch(self._given_mask(observations, masks, _BATCH_MASK_HINTS), len(outputs))
        if actions is None and head.dimensions:
            raise ValueError("a Box has no list of actions to give probabilities of; pass `actions` for their density")
        logits = outputs[:, : head.logits] if legal is None else np.where(legal, outputs[:, : head.logits], -np.inf)
        for start, stop in pairwise(head.starts):
            logits[:, start:stop] -= np.logaddexp.reduce(logits[:, start:stop], axis=1, keepdims=True)
        if actions is None:
            return np.exp(logits)
        if len(raw := self._codecs.actions.encode(actions)) != len(outputs):
            raise ValueError(f"there are {len(outputs)} observations, but {len(raw)} actions")
        choices, samples = np.split(raw, [len(head.choices)], axis=1)
        log_probs = np.take_along_axis(logits, head.starts[:-1] + choices.astype(int), axis=1).sum(axis=1)
        if head.dimensions:
            log_probs += self._log_densities(outputs[:, head.logits :], samples).sum(axis=1)
        return np.exp(log_probs)

    def values(self, observations: Any, starts: Any) -> NDArray[np.float64]:
        if self._codecs.state_size:
            raise ValueError("a central critic reads the env's state(), so a policy cannot give its values")
        network, inputs = self._network, self._scaled(self._batch_inputs(observations, starts, for_critic=True))
        features = mlp_inputs(network, "critic", inputs, self._encoder)
        values = layer_outputs(network.spec, network.weights, "critic", features)[-1][:, 0]
        return self._value_units.reward_scale * values.astype(np.float64) + self._value_units.value_offset

    def _encoded(self, observations: Any, count: int | None, for_critic: bool = False) -> tuple[Floats, Pixels]:
        """Return the raw features and the pixels of `count` observations, or of one that has no batch axis."""
        codec = self._codecs.observations if for_critic else self._codecs.actor_observations
        floats = np.zeros((count or 1, self._codecs.row_size), np.float32)
        pixels = np.empty((len(floats), codec.pixel_bytes), np.uint8)
        codec.write(observations, floats[:, floats.shape[1] - codec.size :], pixels, slice(None) if count else 0)
        if not np.isfinite(floats).all():
            raise ValueError("the observation holds NaN or inf")
        return floats, pixels

    def _scaled(self, raw: Inputs) -> Inputs:
        features = self._history.features(raw.features, raw.recurrent_state[:, 0, 0]) if self._history else raw.features
        return raw._replace(features=self._scaler(features))

    def _batch_inputs(self, observations: Any, starts: Any, for_critic: bool = False) -> Inputs:
        codec, spec = self._codecs.actor_observations, self._network.spec
        path, leaf = next(leaves(codec.read_space))
        shape = np.shape(pick(observations, path, "observation"))
        if len(shape) != len(leaf.shape or ()) + 1 or not shape[0]:
            raise ValueError(f"{path_name('observation', path)} of shape {shape} is no batch of {leaf}")
        state = np.zeros((shape[0], *spec.state_shape), np.float32)
        if self._batch_state is not None:
            if len(self._batch_state) != len(state):
                raise ValueError(
                    f"the policy's state follows {len(self._batch_state)} envs; call reset() before another batch"
                )
            goes_on = np.ones(len(state), bool) if starts is None else ~np.asarray(starts, bool)
            state[goes_on] = self._batch_state[goes_on]
        return Inputs(*self._encoded(observations, shape[0], for_critic), state)

    def _outputs(self, inputs: Inputs) -> tuple[NDArray[np.float64], Floats | None]:
        """Return the actor's outputs, and with an LSTM, the next state of its trunk."""
        network, spec = self._network, self._network.spec
        trunk = trunk_activations(network, 0, inputs, self._encoder) if spec.trunk else {}
        features = trunk.get("outputs", inputs.features[:, spec.critic_only_inputs :])[:, spec.trunk_columns("actor")]
        outputs = layer_outputs(spec, network.weights, "actor", features)[-1].astype(np.float64)
        return outputs, trunk.get("recurrent_state")

    def _choose(self, outputs: NDArray[np.float64], legal: Flags | None, rng: np.random.Generator | None) -> Floats:
        head = self._codecs.head
        if rng:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            outputs[:, : head.logits] += rng.gumbel(size=(len(outputs), head.logits))
            if head.dimensions:
                deviations = np.exp(self._network.weights[LOG_STD])
                outputs[:, head.logits :] += deviations * rng.standard_normal((len(outputs), head.dimensions))
        return head.most_likely(outputs, legal)

    def _log_densities(self, means: NDArray[np.float64], samples: Floats) -> NDArray[np.float64]:
        """Return the log-density of each dimension in the env's units, before any clipping or rounding."""
        log_std = self._network.weights[LOG_STD].astype(np.float64)
        boxes = [part for part in self._codecs.actions.parts.values() if isinstance(part, BoxDecoder)]
        slopes = np.concatenate([box.scale for box in boxes])
        slopes = slopes * np.where(self._codecs.head.is_squashed, 1 - np.tanh(samples, dtype=np.float64) ** 2, 1)
        return -0.5 * ((samples - means) / np.exp(log_std)) ** 2 - log_std - np.log(np.sqrt(2 * np.pi) * slopes)

    def _given_mask(self, observation: Any, mask: Any, hints: Mapping[str, str]) -> Any:
        origin = self._codecs.mask_origin
        if mask is None and origin in hints:
            message = f"this policy trained with an action mask, and may act illegally; pass {hints[origin]}"
            warnings.warn(message, stacklevel=5)
        return observation[MASK_KEY] if mask is None and origin == "observation" else mask

    def _legal(self, mask: Any) -> Flags:
        head = self._codecs.head
        if not head.choices:
            raise ValueError("a Box of actions cannot have a mask")
        legal = flat_mask(mask, self._codecs.actions.space)
        if not np.logical_or.reduceat(legal, head.starts[:-1]).all():
            raise ValueError("the mask allows no action")
        return legal

    def _legal_batch(self, masks: Any, count: int) -> Flags | None:
        return None if masks is None else np.stack([self._legal(index_batch(masks, i)) for i in range(count)])


class Policy:
    """Trained actors with their observation normalizers. Get one from `load_policy`."""

    def __init__(
        self,
        models: Mapping[str, Model],
        agent_spec: AgentSpec,
        env: EnvConfig,
        templates: Templates,
        stage: Stage | None,
        deterministic: bool = True,
    ) -> None:
        self.deterministic = deterministic
        """Whether `act` takes the most likely action by default. If not, the run found sampling to be better."""
        self._agent_spec, self._env, self._stage = agent_spec, env, stage
        self._actors = {
            agent: Actor(models[group], agent_spec.codecs[group], templates[group].encoder)
            for agent, group in (agent_spec.agents or {SINGLE_AGENT_GROUP: SINGLE_AGENT_GROUP}).items()
        }
        self._rng = np.random.default_rng()
        self.has_state = any(math.prod(model.network.spec.state_shape) for model in models.values())
        """Whether its actions depend on earlier steps of the episode, so that it has to be reset before each."""

    @redacting_errors()
    def make_env(self, env_id: Any = None, /, **kwargs: Any) -> Any:
        """Return the env that the policy was scored on, with the run's wrappers, at the stage that the run reached.

        `kwargs`, such as `render_mode`, are added to the run's own. `env_id` replaces `env.id`, and takes the same
        values. In its place, a dict with dotted keys gives again any part of `env`, or of the policy's `stage`.
        """
        changes = env_id if isinstance(env_id, Mapping) else {} if env_id is None else {"env.id": env_id}
        config, stage = self._changed_env(by_key_path(changes))
        stages = []
        if stage:
            # The caller's arguments override the stage's.
            kept = {key: value for key, value in stage.parameters.items() if key not in kwargs}
            stages = [stage.model_copy(update={"kwargs": stage.kwargs | kwargs, "parameters": kept})]
        note_secrets(kwargs)
        config = config.model_copy(update={"kwargs": config.kwargs | kwargs})
        adapter = find_adapter(
            config, stages=stages, agents=self._agents_config(), critic_only=self._agent_spec.critic_only
        )
        self._agent_spec.check_fits(adapter.agent_spec, "the policy", config.id)
        return adapter.make_env()

    def reset(self, seed: int | None = None, *, agents: Iterable[Any] | None = None) -> None:
        """Clear the state of an LSTM, a frame stack or a held action. Call this at the start of each episode.

        `seed` makes sampled actions repeatable. With `agents`, only those agents are reset, which suits an agent that
        rejoins in mid-episode.
        """
        for agent in self._actors if agents is None else agents:
            self._actor(agent).reset()
        if seed is not None:
            # The env is often given the same seed, and must not draw the same numbers.
            self._rng = env_generator(seed, EnvStream.POLICY)

    def act(
        self,
        observation: Any,
        mask: Any = None,
        deterministic: bool | None = None,
        *,
        info: Mapping[Any, Any] | None = None,
    ) -> Any:
        """Return an action from the env's action space, by default in the mode that the run found better.

        `mask` is true for the allowed actions. A mask inside the observation is found without being passed. If you pass
        the env's `info`, an action mask or a forced action in it is used as in training.

        With several agents, all of these are dicts by agent, and each agent in `observation` gets an action.
        """
        rng = self._rng_for(deterministic)
        return self._for_each_agent(partial(Actor.act, rng=rng), observation, mask, info)

    def act_batch(
        self, observations: Any, masks: Any = None, deterministic: bool | None = None, *, episode_starts: Any = None
    ) -> Any:
        """Return a batch of actions. Arguments and result have a leading batch axis, as in a Gymnasium vector env.

        A policy with state keeps it for each row, and clears it where `episode_starts` is true.
        """
        rng = self._rng_for(deterministic)
        return self._for_each_agent(partial(Actor.act_batch, rng=rng), observations, masks, episode_starts)

    def probabilities(
        self, observations: Any, actions: Any = None, masks: Any = None, *, episode_starts: Any = None
    ) -> Any:
        """Return the probability of every discrete choice, as [batch, logits], or else that of each of `actions`.

        For a Box it is a density, in the env's units. The policy's state is read, and only `act_batch` advances it.
        """
        return self._for_each_agent(Actor.probabilities, observations, actions, masks, episode_starts)

    def values(self, observations: Any, *, episode_starts: Any = None) -> Any:
        """Return the critic's estimate of the discounted return from each observation of a batch."""
        return self._for_each_agent(Actor.values, observations, episode_starts)

    def _rng_for(self, deterministic: bool | None) -> np.random.Generator | None:
        is_greedy = self.deterministic if deterministic is None else deterministic
        return None if is_greedy else self._rng

    def _for_each_agent(self, method: Callable[..., Any], observations: Any, *others: Any) -> Any:
        if not self._agent_spec.is_multi_agent:
            return method(self._actors[SINGLE_AGENT_GROUP], observations, *others)
        others = tuple({} if other is None else other for other in others)
        if not all(isinstance(argument, Mapping) for argument in (observations, *others)):
            raise ValueError("with several agents, give dicts by agent, as in policy.act({agent: observation})[agent]")
        results = {}
        for agent, observation in observations.items():
            results[agent] = method(self._actor(agent), observation, *(other.get(agent) for other in others))
        return results

    def _actor(self, agent: Any) -> Actor:
        if (actor := self._actors.get(str(agent))) is None:
            raise ValueError(f"'{agent}' is not one of the policy's agents: {', '.join(self._actors)}")
        return actor

    def _changed_env(self, changes: Changes) -> tuple[EnvConfig, Stage | None]:
        """Return the evaluation env and the stage with the caller's changes, once their names of code are checked."""
        env, stage = self._env, self._stage
        origin = env.origin if isinstance(env, StoredEnv) else ReadFrom()
        if stage and ("env", "id") in changes:
            stage = stage.model_copy(update={"id": None})
        if changes:
            settings = {"env": env.model_dump()} | ({"stage": stage.model_dump()} if stage else {})
            for key, value in changes.items():
                if key[0] not in settings:
                    raise ConfigError(f"{'.'.join(key)} is no part of the policy's {' or '.join(settings)}")
                settings = with_value(settings, key, value)
            stages = [settings["stage"]] if stage else []
            changed = load_config({"env": settings["env"], "curriculum": {"stages": stages}})
            env, stage = changed.env, changed.curriculum.stages[0] if stage else None
        codes = list(named_env_code(env))
        if env.evaluation.wrappers is not None:
            codes = [code for code in codes if code.key != ("env", "wrappers")]
        if stage:
            codes += named_stage_code(stage, ("stage", "id"), ("stage", "wrappers"))
        names.note_passed(code for code in codes if is_changed(code.key, changes))
        check_stored_names(codes, origin)
        return env.for_evaluation(), stage

    def _agents_config(self) -> AgentsConfig | None:
        if not (agents := self._agent_spec.agents):
            return None
        groups = {group: [agent for agent in agents if agents[agent] == group] for group in self._agent_spec.codecs}
        return AgentsConfig(groups=groups, central_critic=bool(self._agent_spec.first_codecs.state_size))
