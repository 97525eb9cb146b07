"""From a name in the config to the code that it names."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from evopuffer import bundled
from evopuffer.config import names
from evopuffer.errors import ConfigError, suggestion
from evopuffer.sources.extras import cause_of


class Reference:
    """`module:name`, `file.py:name` or an object given in Python. Another process can load a pickled one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._given = names.given(name)
        if name.startswith(names.GIVEN) and self._given is None:
            raise ConfigError(
                f"'{name}' was given to its run as a Python object, which cannot be saved; give it again, as in "
                "evopuffer.resume(run_dir, {'env.id': make}) or policy.make_env(make)"
            )

    def load(self) -> Any:
        if self._given is not None:
            return self._given
        place, wanted = names.split_name(self.name)
        module = load_module(place)
        if not hasattr(module, wanted):
            own = [name for name, thing in vars(module).items() if callable(thing) and not name.startswith("_")]
            raise ConfigError(f"{place} defines no '{wanted}'.{suggestion(wanted, own)}")
        return getattr(module, wanted)


def load_module(place: str) -> ModuleType:
    """A file that is not found as given is looked for among the bundled ones."""
    path = None
    if place.endswith(".py"):
        candidates = (Path(place).expanduser(), bundled.ENVS.parent / place)
        # Unlike Path.is_file, this answers False for a name that the system cannot even look up.
        path = next((each.resolve() for each in candidates if os.path.isfile(each)), None)  # noqa: PTH113
        if path is None:
            raise ConfigError(f"there is no file '{place}' (looking from {Path.cwd()})")
    try:
        return _load_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise ConfigError(f"cannot import '{place}'{where}: {cause_of(error)}{_neighbour(error)}") from error


def _neighbour(error: BaseException) -> str:
    """PettingZoo's modules carry their versions in their names, so the one that is asked for has often moved on."""
    parent, _, name = str(getattr(error, "name", None)).rpartition(".")
    if not isinstance(error, ModuleNotFoundError) or not (paths := getattr(sys.modules.get(parent), "__path__", None)):
        return ""
    nearest = suggestion(name, (module.name for module in pkgutil.iter_modules(paths)))
    return nearest and "." + nearest.replace(" '", f" '{parent}.")


def _load_file(path: Path) -> ModuleType:
    # A name of its own, so that a user's `env.py` or `random.py` displaces nothing.
    name = f"evopuffer_file_{path.stem.replace('.', '_')}_{zlib.crc32(os.fsencode(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        if not path.is_relative_to(bundled.ENVS) and str(path.parent) not in sys.path:
            # So that it can import its neighbours, as it could as a script.
            sys.path.append(str(path.parent))
        # Numba's cache and dataclasses look a module up by name while it runs.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
