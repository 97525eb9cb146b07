"""Decides whether a name of code that was read from a run folder or a policy file may be imported and called.

Such a file may come from anyone, and its arguments come with it. docs/envs.md states the rule.
"""

import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from evopuffer.config import names
from evopuffer.config.names import NamedCode
from evopuffer.config.sb3 import DIAMBRA_ENV
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.factories import module_and_attribute, sole_maker
from evopuffer.envs.importing import file_of, load_module, sources_of
from evopuffer.envs.wrappers.chain import wrapper_reference
from evopuffer.errors import ConfigError
from evopuffer.text import shell_quote

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_FOLDERS = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib", "scripts")]
_IMPORTS_AN_ENV_LIBRARY = re.compile(rb"^\s*(from|import) (evopuffer|gymnasium|pettingzoo|pufferlib)\b", re.MULTILINE)
# PettingZoo's envs and SuperSuit's wrappers are functions, with these names.
_PETTINGZOO_MAKERS = ("env", "parallel_env", "raw_env")
_SUPERSUIT_WRAPPER = re.compile(r"supersuit:\w+_v\d+")


class ReadFrom(NamedTuple):
    """Where stored names were read."""

    folder: Path | None = None
    """A file in this folder came with the run, and so is not the user's own."""
    trained_in: Path | None = None


class StoredEnv(EnvConfig):
    """The `env` section of a policy file, which knows the run folder that it was read from."""

    origin: ReadFrom = Field(default=ReadFrom(), exclude=True)


def check_stored_names(stored: Iterable[NamedCode], origin: ReadFrom) -> None:
    """Refuse any name that the user has not passed, unless it is an env, a wrapper or the user's own code."""
    for code in stored:
        if names.was_passed(code.name) or code.name.startswith(names.GIVEN) or code.name == DIAMBRA_ENV:
            continue
        # What a module prints as it is imported must not get into the output of `evaluate --json`.
        with redirect_stdout(sys.stderr):
            is_allowed = _is_allowed(code, origin)
        if not is_allowed:
            raise ConfigError(_how_to_pass_again(code))
        names.note_passed([code])


def _is_allowed(code: NamedCode, origin: ReadFrom) -> bool:
    if code.kind == "server":
        return False
    name = (wrapper_reference(code.name) or "") if code.kind == "wrapper" else code.name
    location, attribute = module_and_attribute(name) if code.kind == "env" else names.split_name(name)
    if not location:
        # It is a registered id, or one of evopuffer's own words, such as a built-in wrapper.
        return True
    # Importing a module runs it, so that is decided from its files alone.
    if names.is_file(location):
        files = [file_of(location)]
        is_own = _is_own(files[0], origin) and _is_in_project(files[0], origin)
    else:
        files = sources_of(location)
        is_own = all(_is_own(file, origin) for file in files)
    if not is_own and (code.kind == "function" or not _is_env_package(location, files)):
        return False
    module = load_module(location)
    attribute = attribute or sole_maker(location)
    if not hasattr(module, attribute):
        # An env's id is then looked up in Gymnasium's registry, and any other name is an error.
        return True
    value = getattr(module, attribute)
    if code.kind != "function" and inspect.isclass(value) and hasattr(value, "step") and hasattr(value, "reset"):
        return True
    if is_own:
        return not _is_imported_from_elsewhere(value, origin)
    return attribute in _PETTINGZOO_MAKERS if code.kind == "env" else bool(_SUPERSUIT_WRAPPER.fullmatch(name))


def _is_installed(file: Path) -> bool:
    # A built-in module has no file, and so no absolute path.
    if not file.is_absolute() or {"site-packages", "dist-packages"} & set(file.parts):
        return True
    return any(map(file.is_relative_to, (_PACKAGE, *_STANDARD_FOLDERS)))


def _is_own(file: Path, origin: ReadFrom) -> bool:
    came_with_the_run = origin.folder is not None and file.is_relative_to(origin.folder.resolve())
    return file.is_relative_to(names.ENVS) or not (_is_installed(file) or came_with_the_run)


def _is_in_project(file: Path, origin: ReadFrom) -> bool:
    here = Path.cwd()
    repositories = [folder for folder in here.parents if (folder / ".git").exists()]
    # A run that claims to be from the home folder, or from one above it, would make every file its project's.
    nearby = [folder.resolve() for folder in (*repositories[:1], origin.trained_in) if folder]
    roots = [folder for folder in nearby if not Path.home().is_relative_to(folder)]
    return any(map(file.is_relative_to, (here, names.ENVS, *roots, *(Path(entry).resolve() for entry in sys.path))))


def _is_env_package(location: str, files: list[Path]) -> bool:
    """Return whether the module is part of an installed package that builds on Gymnasium or another env library."""
    if names.is_file(location) or "__main__" in location or not all(map(_is_installed, files)):
        return False
    top = files[0]
    sources = top.parent.rglob("*.py") if top.name == "__init__.py" else [top]
    return any(source.is_file() and _IMPORTS_AN_ENV_LIBRARY.search(source.read_bytes()) for source in sources)


def _is_imported_from_elsewhere(value: Any, origin: ReadFrom) -> bool:
    """After `from os import system`, the user's module has an attribute that is not the user's code."""
    home = sys.modules.get(getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__)
    if home is None or getattr(home, getattr(value, "__name__", ""), None) is not value:
        return False
    return not all(_is_own(file, origin) for file in sources_of(home.__name__))


def _how_to_pass_again(code: NamedCode) -> str:
    key = ".".join(code.key)
    is_whole_setting = code.kind != "wrapper" and code.key[0] != "curriculum"
    flag, value = (shell_quote(code.name), repr(code.name)) if is_whole_setting else ("'[...]'", "[...]")
    change = f"{{'{key}': {value}}}"
    ways = [] if code.key[0] == "stage" else [f"--{key} {flag}", f"{change} as the changes of resume or evaluate"]
    if code.key[0] in ("env", "stage"):
        ways.append(f"policy.make_env({change})")
    reason = "is not a registered id, an env or wrapper class, or code of your own project, so it is not called"
    if code.kind == "server":
        reason = "would be sent your login for that tracker"
    return f"the run's {key} names '{code.name}', which {reason}. If you trust it, pass it again: {', or '.join(ways)}"
