"""Imports the module, file or object that a config names, and calls it with keyword arguments from the config."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from evopuffer.config import names
from evopuffer.config.arguments import fresh_copy
from evopuffer.config.names import ENVS
from evopuffer.envs.failures import cause_of, message_of
from evopuffer.errors import ConfigError, suggestion

_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+(\.+)[\w.]*[ \t]+import\b", re.MULTILINE)

_file_modules: dict[Path, ModuleType] = {}


class Reference:
    """A picklable reference to `module:name`, `file.py:name` or an object that was given in Python."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._given = names.given(name)
        if name.startswith(names.GIVEN) and self._given is None:
            raise ConfigError(
                f"'{name}' was given to its run as a Python object, which cannot be saved; give it again, as in "
                "evopuffer.resume(run_dir, {'env.id': make}) or policy.make_env(make)"
            )
        if name.startswith("__main__:"):
            # A worker has another `__main__`, so the object itself has to be pickled.
            self._given = self.load()

    def load(self) -> Any:
        if self._given is not None:
            return self._given
        module_name, attribute = names.split_name(self.name)
        module = load_module(module_name)
        if not hasattr(module, attribute):
            callables = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
            raise ConfigError(f"{module_name} defines no '{attribute}'.{suggestion(attribute, callables)}")
        return getattr(module, attribute)


def load_module(name: str) -> ModuleType:
    """Import a module or file that the user named. A file that is not found is looked for among the bundled envs."""
    if not name.endswith(".py"):
        if name not in sys.modules and _is_only_in_current_folder(name):
            _add_to_path(Path.cwd())
        return load_installed(name)
    path = file_of(name)
    if path not in _file_modules:
        with _importing(name, path):
            _file_modules[path] = _load_file(path)
    return _file_modules[path]


def file_of(name: str) -> Path:
    for candidate in (names.user_path(name), ENVS.parent / name):
        # Unlike Path.is_file, this answers False for a name that the system cannot even look up.
        if os.path.isfile(candidate):  # noqa: PTH113
            return candidate.resolve()
    raise ConfigError(f"there is no file '{name}' (looking from {Path.cwd()})")


def sources_of(name: str) -> list[Path]:
    """Return the files that `load_module` would run for a module, from its top package down, and import nothing.

    A module that is built into the interpreter has a word in the place of its path.
    """
    folder = Path.cwd() if name not in sys.modules and _is_only_in_current_folder(name) else None
    parts = name.split(".")
    specs = (_find_spec(".".join(parts[: depth + 1]), folder) for depth in range(len(parts)))
    return [
        Path(spec.origin).resolve() if spec.has_location else Path(spec.origin)
        for spec in specs
        if spec and spec.origin
    ]


def load_installed(name: str) -> ModuleType:
    """Import a module without looking in the current folder. Use this for evopuffer's own optional packages."""
    with _importing(name, None):
        return importlib.import_module(name)


def module_exists(name: str) -> bool:
    return name in sys.modules or _find_spec(name) is not None or _is_only_in_current_folder(name)


def call_with(function: Callable[..., Any], kwargs: Mapping[str, Any], declared: Collection[str] = ()) -> Any:
    """Call `function` with its own copy of `kwargs`.

    A key with hyphens is passed as it was typed, unless the function wants underscores: it has a parameter of that
    name, the name is among `declared`, or it refuses the key with a TypeError.
    """
    hyphenated = {key for key in kwargs if "-" in key}
    known = {*declared, *parameter_names(function)} if hyphenated else set()
    respelt = {key for key in hyphenated if underscored(key) in known}
    while True:
        arguments = fresh_copy({underscored(key) if key in respelt else key: value for key, value in kwargs.items()})
        try:
            return function(**arguments)
        except TypeError as error:
            message = message_of(error)
            if not (refused := {key for key in hyphenated - respelt if key in message}):
                raise
            respelt |= refused


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        # A class that is written in C may have no signature.
        return []


def underscored(key: str) -> str:
    return key.replace("-", "_")


@contextlib.contextmanager
def _importing(name: str, path: Path | None) -> Iterator[None]:
    """Turn a failed import into a ConfigError, and hide our command line from a module that would parse it."""
    arguments = sys.argv[1:]
    del sys.argv[1:]
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        cause = cause_of(error) + _module_suggestion(error)
        if isinstance(error, SystemExit) and Path(frames[-1].filename).name == "argparse.py":
            cause = "it parses the command line as it is imported; move that under `if __name__ == '__main__':`"
        raise ConfigError(f"cannot import '{name}'{where}: {cause}") from error
    finally:
        sys.argv[1:] = arguments


def _module_suggestion(error: BaseException) -> str:
    """Suggest a module with a similar name. PettingZoo's module names include a version, so they often change."""
    parent, _, name = str(getattr(error, "name", None)).rpartition(".")
    if not isinstance(error, ModuleNotFoundError) or not (paths := getattr(sys.modules.get(parent), "__path__", None)):
        return ""
    nearest = suggestion(name, (module.name for module in pkgutil.iter_modules(paths)))
    return nearest and "." + nearest.replace(" '", f" '{parent}.")


def _find_spec(name: str, folder: Path | None = None) -> ModuleSpec | None:
    """Find what `import name` would load, looking only in `folder` if given. No parent package is imported."""
    top, *inner = name.split(".")
    try:
        spec = PathFinder.find_spec(top, [str(folder)]) if folder else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def _is_only_in_current_folder(name: str) -> bool:
    """A folder without `__init__.py` has a spec with no origin, so the module inside it is looked up too."""
    top = name.partition(".")[0]

    def is_found(folder: Path | None) -> bool:
        return any((spec := _find_spec(candidate, folder)) and spec.origin for candidate in (top, name))

    return not is_found(None) and is_found(Path.cwd())


def _add_to_path(folder: Path) -> None:
    """Put the folder last on `sys.path`, so that nothing in it shadows an installed module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _load_file(path: Path) -> ModuleType:
    if path.is_relative_to(ENVS):
        return _load_under_unique_name(path)
    top = _top_package(path) or path
    parts = [*path.parent.relative_to(top.parent).parts, *([] if path.stem == "__init__" else [path.stem])]
    # The file can import its neighbours, and the other modules of the project that the command was started in.
    for folder in (top.parent, path.parent, Path.cwd()):
        if path.is_relative_to(folder):
            _add_to_path(folder)
    importlib.invalidate_caches()
    spec = _find_spec(name := ".".join(parts))
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(name)
    if top == path or "." in path.stem:
        return _load_under_unique_name(path)
    return importlib.import_module(".".join([_load_under_unique_name(top).__name__, *parts[1:]]))


def _top_package(path: Path) -> Path | None:
    """Return the file's outermost package. A folder counts if it has `__init__.py` or a relative import reaches it."""
    import_depth = max(map(len, _RELATIVE_IMPORT.findall(path.read_bytes())), default=0)
    top = None
    for level, folder in enumerate(path.parents[:-1], 1):
        if level > import_depth and not (folder / "__init__.py").is_file():
            break
        top = folder
    return top


def _load_under_unique_name(path: Path) -> ModuleType:
    """Import a file or package under a unique name, so that one such as `random.py` shadows no other module."""
    name = f"evopuffer_file_{path.stem.replace('.', '_')}_{zlib.crc32(os.fsencode(path)):08x}"
    if name in sys.modules:
        return sys.modules[name]
    file = path / "__init__.py" if path.is_dir() else path
    spec = importlib.util.spec_from_file_location(name, file) if file.is_file() else ModuleSpec(name, None)
    assert spec is not None
    if path.is_dir():
        spec.submodule_search_locations = [str(path)]
    # Numba's cache and dataclasses look a module up by name while it runs.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
