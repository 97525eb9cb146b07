"""Explains why an env failed to import, build, reset or step, in terms of the user's code or of a missing package."""

import contextlib
import re
import reprlib
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import gymnasium
import numpy as np

from evopuffer.config.names import ENVS
from evopuffer.config.secrets import redacted

_GYMNASIUM = Path(gymnasium.__file__).parent

# This code lies between the trainer and an env, so its frames are not the user's.
_LIBRARY_PATHS = (
    Path(__file__).parents[1],
    Path(contextlib.__file__),
    *(_GYMNASIUM / name for name in ("core.py", "envs/registration.py", "vector", "wrappers")),
)

_EXPECTED = {"reset": "(observation, info)", "step": "(observation, reward, terminated, truncated, info)"}

_OLD_GYM = {
    "reset": "Old Gym returned the observation alone; add an empty dict.",
    "step": "Old Gym returned one flag, done; return it as terminated, and False as truncated.",
}

_UNPACKING = re.compile(r"cannot unpack non-iterable (\S+) object|values to unpack \(expected 5(?:, got (\d+))?\)")

# This maps the import name of an optional package to the arguments of `pip install`.
_PACKAGES = {
    "ale_py": "ale-py opencv-python-headless",
    "Box2D": '"gymnasium[box2d]"',
    "cv2": "opencv-python-headless",
    "envpool": "envpool",
    "gymnax": "gymnax",
    "jax": "jax",
    "minigrid": "minigrid",
    "mpe2": "mpe2",
    "mujoco": '"gymnasium[mujoco]"',
    "mujoco_playground": "playground",
    "vmas": "vmas",
}


def explain(error: BaseException) -> str:
    """Return the traceback from the user's first frame on, or only the message if their code did not raise."""
    return redacted(_explanation(error))


def _explanation(error: BaseException) -> str:
    if raised := _raised_by_user(error):
        return "\n" + "".join(traceback.format_exception(type(raised), raised, _user_frames(raised))).rstrip()
    if isinstance(error, TypeError) and re.search("got an unexpected keyword argument '(seed|options)'", str(error)):
        return f" {error}. Define it as reset(self, *, seed=None, options=None), and call super().reset(seed=seed)."
    if type(error) is ValueError or type(error).__module__.startswith("evopuffer"):
        return f" {error}"
    return f" {type(error).__name__}: {error}"


def cause_of(error: BaseException) -> str:
    """Summarize an error in one line, or give the pip command if a known optional package is missing."""
    cause: BaseException | None = error
    while cause is not None:
        # A name with a dot is a submodule that an installed package lacks, which installing it again would not mend.
        if isinstance(cause, ModuleNotFoundError) and (module := str(cause.name)) in _PACKAGES:
            return f"{module} is not installed; run: pip install {_PACKAGES[module]}"
        cause = cause.__cause__
    text = message_of(error)
    if text and not isinstance(error, SystemExit):
        return f"{type(error).__name__}: {text}"
    # A bare assert or an exit has no useful message, so its location is given.
    frames = traceback.extract_tb(error.__traceback__)
    location = f" at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return type(error).__name__ + f" ({text})" * bool(text) + location.removesuffix(": ")


def message_of(error: BaseException) -> str:
    """Return an error's message, without the list of arguments that Gymnasium appends to a constructor's."""
    return redacted(str(error).partition(" was raised from the environment creator")[0])


def is_user_error(error: BaseException) -> bool:
    """Whether the user's own code raised the error, rather than the code that reads the env's results."""
    return _raised_by_user(error) is not None


def reset_problem(outcome: Any) -> str | None:
    """Say how a reset's result breaks Gymnasium's contract, if it does."""
    if not isinstance(outcome, tuple | list) or len(outcome) != 2:
        return _wrong_count("reset", described(outcome), is_old_gym=outcome is not None)
    if not isinstance(outcome[1], Mapping):
        return f"reset should return {_EXPECTED['reset']}, with info a dict, but its info was {described(outcome[1])}"
    return None


def step_problem(outcome: Any, env: Any, error: BaseException) -> str | None:
    """Say how a step's result breaks Gymnasium's contract, if it does."""
    if not isinstance(outcome, tuple | list):
        return _wrong_count("step", described(outcome), is_old_gym=False)
    if len(outcome) != 5:
        return _wrong_count("step", f"{len(outcome)} values", is_old_gym=len(outcome) == 4)
    _, reward, terminated, truncated, info = outcome
    if problem := reward_problem(reward, env):
        return problem
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not is_flag(flag):
            return f"step should return {name} as one bool, but it was {described(flag)}"
    # A step's info is seldom read, so a wrong one is the cause only of an error that reading it would raise.
    if not isinstance(info, Mapping) and isinstance(error, AttributeError | TypeError):
        return f"step should return info as a dict, but it was {described(info)}"
    return None


def unpacking_problem(error: BaseException) -> str | None:
    """If a wrapper failed to unpack a step's result, describe the result from the error, its only trace."""
    match = _UNPACKING.search(str(error))
    if not match or traceback.extract_tb(error.__traceback__)[-1].name != "step":
        return None
    kind, count = match.groups()
    returned = "None" if kind == "NoneType" else f"one {kind}" if kind else f"{count or 'more than 5'} values"
    return _wrong_count("step", returned, is_old_gym=count == "4")


def reward_problem(reward: Any, env: Any = None) -> str | None:
    is_several = _size(reward) > 1
    with contextlib.suppress(TypeError, ValueError):
        if not is_several:
            scalar_reward(reward)
            return None
    problem = f"step should return the reward as one number, but it was {described(reward)}"
    if not is_several:
        return problem + "; return 0.0 from a step with no reward" * (reward is None)
    if hasattr(getattr(env, "unwrapped", None), "reward_space"):
        return (
            f"{problem}. To train on the sum of MO-Gymnasium's objectives, put its wrapper first: "
            "--env.wrappers '[mo_gymnasium.wrappers.LinearReward]'"
        )
    return (
        f"{problem}. If these are objectives, put a gymnasium.RewardWrapper that makes one number of them first in "
        "env.wrappers. If they belong to several agents, the same wrapper trains one policy that acts for all of them; "
        "for a policy each, write the env as a PettingZoo ParallelEnv, or give it Tuple spaces and no env.wrappers."
    )


def described(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return reprlib.repr(value)


def scalar_reward(reward: Any) -> float:
    # Rewards computed from an action array often come as arrays of one element.
    return float(reward.item() if hasattr(reward, "item") and not isinstance(reward, float) else reward)


def is_flag(value: Any) -> bool:
    return isinstance(value, bool) or (not isinstance(value, Mapping | str | list | tuple) and _size(value) == 1)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Mapping | list | tuple) else int(np.prod(getattr(value, "shape", ())))


def _wrong_count(call: str, returned: str, is_old_gym: bool) -> str:
    return f"{call} should return {_EXPECTED[call]}, but it returned {returned}" + f". {_OLD_GYM[call]}" * is_old_gym


def _raised_by_user(error: BaseException | None) -> BaseException | None:
    """Return the error or cause that has the user's frames. Gymnasium raises a constructor's TypeError anew."""
    while error is not None and _user_frames(error) is None:
        error = error.__cause__
    return error


def _user_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames is not None and _is_library_code(Path(frames.tb_frame.f_code.co_filename)):
        frames = frames.tb_next
    return frames


def _is_library_code(file: Path) -> bool:
    is_pettingzoos = any(folder.match("pettingzoo/utils") for folder in file.parents)
    return is_pettingzoos or (any(map(file.is_relative_to, _LIBRARY_PATHS)) and not file.is_relative_to(ENVS))
