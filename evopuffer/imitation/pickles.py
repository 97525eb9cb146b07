"""Reads the data in a pickle, and imports or calls nothing that the pickle names.

Every class or function that it names is replaced by an empty subclass of Record, which only keeps its arguments.
"""

import io
import pickle
import re
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

DAMAGE = (OSError, EOFError, pickle.UnpicklingError, LookupError, ValueError, TypeError, AttributeError)
"""What reading a file raises if it is missing, is no pickle, or holds something other than was expected."""


class Record:
    """Stands for an object in a pickle. The name of its class is that of the class or function that would build it."""

    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state, record.entries, record.elements = arguments, None, {}, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements += elements


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type(name, (Record,), {})


def read_pickle(content: bytes) -> Any:
    """Return the pickle's value, with a Record for everything but Python's own numbers, strings and containers."""
    return _RecordUnpickler(io.BytesIO(content)).load()


def as_dict(value: Any) -> dict[Any, Any] | None:
    """Return the entries of a dict or an OrderedDict, or None for any other value."""
    if type(value).__name__ == "OrderedDict":
        return dict(value.entries)
    return value if isinstance(value, dict) else None


def as_array(value: Any) -> NDArray[Any]:
    """Return the numbers of a NumPy array or scalar, or of a number or a tuple of Python's."""
    if not isinstance(value, Record):
        return np.array(value)
    kind = type(value).__name__
    if kind == "scalar":
        (dtype, content), shape, order = value.arguments, (), "C"
    elif kind == "_frombuffer":
        content, dtype, shape, order = value.arguments[:4]
    elif kind == "_reconstruct":
        _, shape, dtype, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    else:
        raise ValueError(f"a {kind} is no array")
    code = f"{dtype.state[1]}{dtype.arguments[0]}"
    if not re.fullmatch(r"[<>|=][biuf]\d", code):
        raise ValueError(f"an array of {code[:20]} holds no plain numbers")
    return np.frombuffer(content, code).reshape(shape, order="F" if order == "F" else "C")
