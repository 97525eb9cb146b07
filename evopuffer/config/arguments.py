"""Validates and saves the free-form arguments that a config passes to envs, wrappers, stages and encoders.

Any picklable value is kept with its exact type. A type that JSON lacks is dumped as a dict keyed by one tag, such as
`{"!tuple": [2, 2]}`, and validation reads those back. A value that has no such form is `Unsaved`, and so is a
secret.
"""

import contextlib
import copy
import hashlib
import io
import itertools
import math
import pickle
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import cloudpickle
import numpy as np
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, SerializationInfo

from evopuffer.config import secrets
from evopuffer.config.names import GIVEN
from evopuffer.errors import ConfigError

# A larger argument would make config.yaml slow to read, and a deeper one may contain itself. Both are left unsaved.
_MAX_SAVED_VALUES = 100_000
_MAX_SAVED_NESTING = 20
_CHARACTERS_PER_VALUE = 20

_PATH = type(Path())
_NUMPY_TYPES = [np.dtype(code).type for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 U".split()]  # noqa: SIM905
_NUMPY_TAGS = {kind: f"!numpy.{kind.__name__}" for kind in _NUMPY_TYPES}
_SCALAR_TYPES: dict[str, Any] = {"!float": float, "!path": _PATH} | {tag: kind for kind, tag in _NUMPY_TAGS.items()}
_TAGS = {"!tuple", "!dict", "!python", *_SCALAR_TYPES}
_SAVED_SCALARS = {type(None), bool, int, str, *_SCALAR_TYPES.values()}
_UNSAVED_NAME = re.compile(re.escape(GIVEN) + r"[\w-]+")
_SECRET_NAME = re.compile("(" + re.escape(GIVEN) + r"secret-[0-9a-f]{8})-[0-9a-f]{12}")

_objects: dict[str, Any] = {}
"""The object behind each `Unsaved` name that this process has been given."""
_code: dict[str, list[Any]] = {}
"""The functions and classes in each of those objects. A digest covers only their names, so identity is kept here."""
_secret_names: dict[tuple[str, str], str] = {}
"""The name of each secret, by its stem and its text."""


class Unsaved:
    """A config's placeholder for a Python object. Only its name is saved, but pickling it carries the object."""

    # It is not a dataclass, because pydantic would dump one as a dict.
    def __init__(self, name: str, key: str = "") -> None:
        """`key` is the config key under which the user can give the object again."""
        self.name = name
        self.key = key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unsaved) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Unsaved({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name, self.key, {self.name: _objects[self.name]} if self.name in _objects else {})

    def __deepcopy__(self, memo: Any) -> "Unsaved":
        return Unsaved(self.name, self.key)


def fresh_copy(value: Any) -> Any:
    """Return a deep copy for one call of the user's code, with each `Unsaved` replaced by its object."""
    if type(value) in _SAVED_SCALARS:
        return value
    if not any(_unsaved_in(value)):
        return _deep_copy(value)
    if isinstance(value, Unsaved):
        if value.name not in _objects:
            raise ConfigError(_how_to_give_again(value))
        content = _objects[value.name]
        return fresh_copy(content) if _SECRET_NAME.fullmatch(value.name) else _deep_copy(content)
    if isinstance(value, dict):
        return {fresh_copy(key): fresh_copy(item) for key, item in value.items()}
    return type(value)(map(fresh_copy, value))


def is_unsaved(dumped: Any) -> bool:
    """Return whether a value from `model_dump(mode="json")` is, or contains, the name of an unsaved object."""
    if isinstance(dumped, str):
        return bool(_UNSAVED_NAME.fullmatch(dumped))
    return any(map(is_unsaved, _parts(dumped)))


def comparable(dumped: Any) -> Any:
    """Return a JSON dump without the random part of each secret's name, since a new key does not make another run."""
    if isinstance(dumped, dict):
        return {key: comparable(item) for key, item in dumped.items()}
    if isinstance(dumped, list):
        return list(map(comparable, dumped))
    return _SECRET_NAME.sub(r"\1", dumped) if isinstance(dumped, str) else dumped


def secret_keys(settings: Any) -> list[str]:
    """Return the config keys under which the secrets in some sections' values have to be given again."""
    return sorted({unsaved.key for unsaved in _unsaved_in(settings) if _SECRET_NAME.fullmatch(unsaved.name)})


def secrets_to_share(settings: Any) -> dict[str, Any]:
    """Return the secrets in a `model_dump()` as JSON, by name, for the run's other processes."""
    held = (unsaved.name for unsaved in _unsaved_in(settings) if unsaved.name in _objects)
    return {name: _encoded(_objects[name]) for name in held if _SECRET_NAME.fullmatch(name)}


def receive_secrets(shared: Mapping[str, Any]) -> None:
    _receive({name: _Reader().read(value, 0) for name, value in shared.items()})


def hidden(name: Any, value: Any) -> Any:
    """Return a value that `_Reader` has read, with an `Unsaved` in the place of each secret."""
    if secrets.is_secret(name, value):
        return _secret(value, "")
    if isinstance(value, str) and (parts := secrets.secrets_within(value)):
        return _secret(value, secrets.masked(value, parts))
    if type(value) is dict:
        return {hidden(None, key): hidden(key, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(hidden(key, item) for key, item in secrets.named_items(value))
    return value


def note_secrets(kwargs: dict[str, Any]) -> None:
    """Keep the secrets among arguments that bypass the config out of messages too."""
    for name, value in kwargs.items():
        with contextlib.suppress(RecursionError):
            hidden(name, value)


def given_under(key: str, by_name: bool = False) -> AfterValidator:
    """Return a validator that gives each `Unsaved` in a field its config key, or with `by_name` its entry's key."""

    def label(value: Any) -> Any:
        parts = {f"{key}.{name}": item for name, item in value.items()} if by_name else {key: value}
        for part_key, part in parts.items():
            for unsaved in _unsaved_in(part):
                unsaved.key = part_key
        return value

    return AfterValidator(label)


def _unpickled(name: str, key: str, carried: dict[str, Any]) -> Unsaved:
    _receive(carried)
    return Unsaved(name, key)


def _receive(objects: dict[str, Any]) -> None:
    _objects.update(objects | _objects)
    for name in filter(_SECRET_NAME.fullmatch, objects):
        secrets.remember(objects[name])


def _secret(value: Any, public_text: str) -> Unsaved:
    """Register a secret. `public_text` is what is left of it with its secret parts masked, such as a URL's host.

    A digest of a password could be cracked, so the name ends at random. A stored run from elsewhere then cannot
    guess the name of a secret that this process holds, either.
    """
    stem = f"{GIVEN}secret-{hashlib.sha256(public_text.encode(errors='replace')).hexdigest()[:8]}"
    name = _secret_names.setdefault((stem, repr(value)), f"{stem}-{uuid.uuid4().hex[:12]}")
    _receive({name: value})
    return Unsaved(name)


def _how_to_give_again(unsaved: Unsaved) -> str:
    section, _, name = unsaved.key.partition("kwargs.")
    variable = name if name.isidentifier() else "value"
    change = f"{{'{unsaved.key}': {variable}}}"
    calls = [f"evopuffer.resume(run_dir, {change})", f"evopuffer.evaluate(run_dir, changes={change})"]
    if section.startswith("env.") and name.isidentifier():
        calls.append(f"policy.make_env({name}={name})")
    elif section.startswith("network.") and name.isidentifier():
        calls.append(f"evopuffer.load_policy(run_dir, encoder=functools.partial(MyEncoder, {name}={name}))")
    elif unsaved.key == "curriculum.stages":
        calls.append("policy.make_env({'stage': stage})")
    else:
        calls.append(f"policy.make_env({change})")
    held = f"a Python object ({unsaved.name}), which cannot be"
    if _SECRET_NAME.fullmatch(unsaved.name):
        held = "a secret, which is never"
        calls.insert(0, f"--{unsaved.key} VALUE on the command line")
    return f"{unsaved.key} held {held} saved with a run; give it again, as in {', '.join(calls[:-1])} or {calls[-1]}"


def _parts(value: Any) -> Any:
    if type(value) is dict:
        return itertools.chain(value, value.values())
    return value if type(value) in (list, tuple) else ()


def _unsaved_in(value: Any) -> Iterator[Unsaved]:
    pending, seen = [value], set()
    while pending:
        if isinstance(item := pending.pop(), Unsaved):
            yield item
        elif type(item) in (dict, list, tuple) and id(item) not in seen:
            seen.add(id(item))
            pending.extend(_parts(item))


def _deep_copy(value: Any) -> Any:
    # `deepcopy` keeps functions and classes as they are, but refuses some picklable values, such as modules.
    with contextlib.suppress(Exception):
        return copy.deepcopy(value)
    with contextlib.suppress(Exception):
        return pickle.loads(cloudpickle.dumps(value))
    # Only `Policy.make_env`, which needs no workers, takes a value that cannot be pickled.
    return value


class _TooLargeError(Exception):
    """An argument is past the limits on what is saved."""


def _validated(value: Any, name: str | None = None) -> Any:
    try:
        return hidden(name, _Reader().read(value, 0))
    except _TooLargeError:
        return _unsaved(value)


class _Reader:
    """Copies one argument, decodes its tags, and puts an `Unsaved` in the place of each part that cannot be saved."""

    def __init__(self) -> None:
        self._size = 0

    def read(self, value: Any, depth: int) -> Any:
        self._size += 1 + (len(value) // _CHARACTERS_PER_VALUE if type(value) is str else 0)
        if self._size > _MAX_SAVED_VALUES or depth > _MAX_SAVED_NESTING:
            raise _TooLargeError
        if _is_tagged(value):
            ((tag, content),) = value.items()
            try:
                return self._decoded(tag, content, depth)
            except (TypeError, ValueError, OverflowError):
                raise ValueError(f"{str(content)[:40]} is not a valid {tag}") from None
        if type(value) is dict:
            return self._dict(value.items(), depth)
        if type(value) in (list, tuple):
            return type(value)(self.read(item, depth + 1) for item in value)
        if type(value) is float and math.isnan(value):
            # Containers compare their items by identity first, so two configs that hold this NaN are equal.
            return math.nan
        if isinstance(value, Unsaved):
            return Unsaved(value.name)
        return value if type(value) in _SAVED_SCALARS else _unsaved(value)

    def _dict(self, pairs: Any, depth: int) -> dict[Any, Any]:
        return {self.read(key, depth + 1): self.read(item, depth + 1) for key, item in pairs}

    def _decoded(self, tag: str, content: Any, depth: int) -> Any:
        if tag == "!python" and _UNSAVED_NAME.fullmatch(content):
            return Unsaved(content)
        if tag == "!tuple" and type(content) is list:
            return tuple(self.read(item, depth + 1) for item in content)
        if tag == "!dict" and type(content) is list:
            return self._dict(content, depth)
        if tag in _SCALAR_TYPES and type(content) in (bool, int, float, str):
            scalar = _SCALAR_TYPES[tag](content)
            return math.nan if tag == "!float" and math.isnan(scalar) else scalar
        raise ValueError(tag)


def _is_tagged(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and next(iter(value)) in _TAGS


def _unsaved(value: Any) -> Unsaved:
    """Register an object. Its name holds a digest of it, so that no other is mistaken for it in a later process."""
    file = io.BytesIO()
    pickler = _DigestPickler(file)
    try:
        cloudpickle.dumps(value)
        pickler.dump(value)
    except Exception as error:
        raise ValueError(
            f"cannot be pickled ({error}), so it cannot be copied for each env; create it in the code that uses it"
        ) from None
    title = re.sub(
        r"\W", "", value.__name__ if callable(value) and hasattr(value, "__name__") else type(value).__name__
    )
    stem = f"{GIVEN}{title}-{hashlib.sha256(file.getbuffer()).hexdigest()[:8]}"
    # It is copied now, so that a later change to the user's object does not reach the run.
    snapshot = _deep_copy(value)
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    # Two functions, or two classes of one name, may pickle alike and still refer to different variables.
    code = [value, *pickler.classes] if snapshot is value else pickler.classes
    name = next(name for name in names if list(map(id, _code.setdefault(name, code))) == list(map(id, code)))
    _objects[name] = snapshot
    return Unsaved(name)


class _DigestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between the processes of one script: the ids of its classes, and the order of sets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.classes: list[type] = []

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, type):
            self.classes.append(thing)
            return f"{thing.__module__}.{thing.__qualname__}"
        if type(thing) in (set, frozenset) and all(type(item) is str for item in thing):
            return (type(thing).__name__, *sorted(thing))
        return None


def _encoded(value: Any) -> Any:
    if type(value) is dict:
        if all(type(key) is str for key in value) and not _is_tagged(value):
            return {key: _encoded(item) for key, item in value.items()}
        return {"!dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        items = [_encoded(item) for item in value]
        return items if type(value) is list else {"!tuple": items}
    if type(value) in _NUMPY_TAGS:
        is_finite = not isinstance(value, np.floating) or np.isfinite(value)
        return {_NUMPY_TAGS[type(value)]: value.item() if is_finite else str(value)}
    if type(value) is float and not math.isfinite(value):
        return {"!float": str(value)}
    if isinstance(value, Unsaved):
        return {"!python": value.name}
    return {"!path": str(value)} if type(value) is _PATH else value


def _dumped(value: Any, info: SerializationInfo) -> Any:
    # It is validated again because the user may have changed the config's dict in place.
    value = _validated(value)
    return _encoded(value) if info.mode_is_json() else value


def _without_named_secrets(arguments: Any) -> Any:
    """Hide the arguments whose names say that they are secrets. An `Argument` by itself does not know its name."""
    if not isinstance(arguments, Mapping):
        return arguments
    named = {}
    for name, value in arguments.items():
        named[name] = value
        # A wrapper's name, such as `file.py:AddToken`, says nothing of the named arguments under it.
        is_wrapper = type(value) is dict and re.search("[:./]", str(name))
        if secrets.may_be_secret(name) and not is_wrapper:
            # A bad value is left for `Argument`, whose error has the argument's name.
            with contextlib.suppress(ValueError):
                named[name] = _validated(value, name)
    return named


def _dumped_by_name(arguments: Any, info: SerializationInfo) -> Any:
    return {name: _dumped(value, info) for name, value in _without_named_secrets(arguments).items()}


_Value = TypeVar("_Value")

Argument = Annotated[Any, AfterValidator(_validated), PlainSerializer(_dumped)]
ByName = Annotated[dict[str, _Value], BeforeValidator(_without_named_secrets), PlainSerializer(_dumped_by_name)]
Arguments = ByName[Argument]
