"""YAML as people write it, within limits, with the line of every key."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from evopuffer.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_NESTING = 20
MAX_VALUES = 10_000

KeyPath = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_MERGE = _TAG + "merge"
# YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and a folder name like 2026-01-31 as a date.
_RESPELT = {_TAG + "int", _TAG + "float", _TAG + "timestamp", _TAG + "value"}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")
NUMBER = re.compile(
    r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$"
)


@dataclass(frozen=True)
class Document:
    data: Any
    lines: dict[KeyPath, int]


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of 1 MB for a config")
    return read_text(_decode(raw), str(path))


def read_text(text: str, origin: str) -> Document:
    # Editors and web pages leave tabs and no-break spaces where YAML allows only spaces.
    spaced = text.replace("\xa0", " ").expandtabs(4)
    try:
        loader = _Loader(spaced)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        lines: dict[KeyPath, int] = {}
        # Counted with aliases expanded and before anything is built, so that a bomb never goes off.
        for count, node in enumerate(_expand(root, (), lines, 0)):
            if count > MAX_VALUES:
                raise _problem(f"more than {MAX_VALUES:,} values once aliases are expanded", node.start_mark)
        return Document(loader.construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        mixed = re.search(r"^\t", text, re.MULTILINE) and re.search(r"^ ", text, re.MULTILINE)
        hint = "; the file indents with both tabs and spaces" if mixed else ""
        raise ConfigError(_explain(error, origin) + hint) from None
    except yaml.reader.ReaderError as error:
        line = spaced.count("\n", 0, error.position) + 1
        raise ConfigError(f"{origin}, line {line}: holds a character that is not text") from None


def _decode(raw: bytes) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _explain(error: yaml.MarkedYAMLError, origin: str) -> str:
    where = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
    context = f" ({error.context})" if error.context else ""
    return f"{where}: {error.problem}{context}"


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _expand(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], depth: int) -> Iterator[yaml.Node]:
    """Yield every node, once for each way it is reached, and note each key's line."""
    if depth > MAX_NESTING:
        raise _problem(f"aliases nest more than {MAX_NESTING} levels deep", node.start_mark)
    yield node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _expand(item, path, lines, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a plain name", key.start_mark)
            if key.value in seen:
                name = ".".join((*path, key.value))
                raise _problem(f"'{name}' is repeated from line {seen[key.value]}", key.start_mark)
            seen[key.value] = key.start_mark.line + 1
            inner = path if key.tag == _MERGE else (*path, key.value)
            lines.setdefault(inner, seen[key.value])
            yield from _expand(value, inner, lines, depth + 1)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _RESPELT]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0
    _nodes = 0

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner looks ahead of the composer, in time that grows with the square of the nesting.
        self._check_nesting(self.flow_level)
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._check_nesting(self._depth)
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _problem(f"more than {MAX_VALUES:,} values", self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _check_nesting(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise _problem(f"nested more than {MAX_NESTING} levels deep", self.get_mark())

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, IndexError, AttributeError):
            kind = node.tag.removeprefix(_TAG)
            raise _problem(f"'{str(node.value)[:40]}' is not a valid {kind}", node.start_mark) from None


def _construct_integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(loader.construct_scalar(node).replace("_", ""))


def _refuse_tag(loader: _Loader, node: yaml.Node) -> None:
    raise _problem(f"the tag {node.tag.replace(_TAG, '!!')} is not allowed", node.start_mark)


_Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", NUMBER, list("-+0123456789."))
_Loader.add_constructor(_TAG + "int", _construct_integer)
_Loader.add_constructor(_TAG + "python/tuple", lambda loader, node: loader.construct_sequence(node, True))  # type: ignore[arg-type]
_Loader.add_constructor(None, _refuse_tag)
