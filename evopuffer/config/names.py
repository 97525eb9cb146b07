"""Names and paths in a config: the bundled configs and envs, and code named by module, by file or as an object.

A config is saved and sent as text, so an object that is passed from Python is registered here under a name, which
is valid for as long as this process lives. Processes that run the same script register the same names.
"""

import itertools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel holds the bundled configs and envs inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent
CONFIGS = _ROOT / "configs"
ENVS = _ROOT / "envs"
GIVEN = "python/"
_given: dict[str, Any] = {}
_passed: set[str] = set()


class NamedCode(NamedTuple):
    """A name of code in a config, or the URL of a tracker's server, with the setting that holds it."""

    key: tuple[str, ...]
    name: str
    kind: Literal["env", "wrapper", "function", "server"]


def note_passed(codes: Iterable[NamedCode]) -> None:
    """Record names that the user has passed to this process. They may be called even if a stored run has them too."""
    _passed.update(with_absolute_path(code.name) for code in codes)


def was_passed(name: str) -> bool:
    return with_absolute_path(name) in _passed


def is_code(value: Any) -> bool:
    """Return whether this is a class, function, module or env, rather than a value that a file could hold."""
    return callable(value) or hasattr(value, "step") or isinstance(value, ModuleType)


def name_of(code: Any) -> str:
    """Return a name that another process can import, or else register the object under a name with the prefix GIVEN."""
    if isinstance(code, ModuleType):
        return code.__name__
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", type(code).__name__)
    # Importing `__main__` by its file would run the user's script again.
    if module not in (None, "__main__") and getattr(sys.modules.get(str(module)), name, None) is code:
        return f"{module}:{name}"
    stem = GIVEN + name.rpartition(".")[2].strip("<>")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in names if _given.setdefault(candidate, code) is code)


def given(name: str) -> Any:
    return _given.get(name)


def split_name(name: str) -> tuple[str, str]:
    """Split `module:attribute` or `file.py:attribute` into its two parts. Either may be empty."""
    if name.endswith(".py"):
        return name, ""
    location, _, attribute = name.rpartition(":")
    return location, attribute


def user_path(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this leaves a name such as `~run1` as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_file(name: str) -> bool:
    return split_name(name)[0].endswith(".py")


def with_absolute_path(name: str) -> str:
    """Return the name with its file's absolute path, so that it is valid from any working directory."""
    location, _ = split_name(name)
    path = user_path(location)
    return str(path.absolute()) + name.removeprefix(location) if is_file(name) and path.is_file() else name


def short_name(name: str) -> str:
    """Return the name without its file's folder, for use in titles and folder names."""
    location, _ = split_name(name)
    return Path(location).name + name.removeprefix(location) if is_file(name) else name
