"""A YAML reader that tolerates common slips, limits size and nesting, and records the line of every key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from evopuffer import checksums
from evopuffer.config import secrets
from evopuffer.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_NESTING = 20
MAX_VALUES = 10_000
# A file with this start was written by evopuffer. It may hold large arguments from Python, so it has wider limits.
OWN_FILE_START = "# evopuffer "
_OWN_MAX_BYTES = 100_000_000
_OWN_MAX_NESTING = 80

KeyPath = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_MERGE = _TAG + "merge"
# YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and a folder name like 2026-01-31 as a date.
_RESPELT = {_TAG + "int", _TAG + "float", _TAG + "timestamp", _TAG + "value"}
_INDENT = re.compile(r"^[- \t\xa0]+", re.MULTILINE)
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")
NUMBER = re.compile(
    r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$"
)


@dataclass(frozen=True)
class Document:
    data: Any
    lines: dict[KeyPath, int]
    odd_tabs: frozenset[int] = frozenset()
    """The lines that are indented with a tab, in a file that also indents with spaces."""
    has_changed: bool = False
    """Whether the file has a checksum of evopuffer's, and no longer matches it."""
    first_line: str = ""

    def describe_line(self, line: int) -> str:
        return f"line {line}" + " (indented with a tab, unlike others)" * (line in self.odd_tabs)


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
            if is_own := raw.startswith(OWN_FILE_START.encode()):
                raw += file.read(_OWN_MAX_BYTES - MAX_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > (limit := _OWN_MAX_BYTES if is_own else MAX_BYTES):
        raise ConfigError(f"{path} is larger than the limit of {limit // 10**6} MB for a config")
    has_changed = is_own and checksums.has_checksum(raw) and not checksums.is_intact(raw)
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} {'is damaged' if is_own else 'is not text in UTF-8; save it as that'}") from None
    document = read_text(text, str(path), limited=not is_own)
    return replace(document, has_changed=has_changed, first_line=text.partition("\n")[0])


def read_text(text: str, origin: str, limited: bool = True) -> Document:
    """Parse YAML. If `limited` is false, the text may hold any number of values, but aliases still cannot add many."""
    indents = [match.group() for match in re.finditer(r"^[ \t]*", text, re.MULTILINE)]
    tabbed = [number for number, indent in enumerate(indents, 1) if "\t" in indent]
    is_mixed = bool(tabbed) and any(" " in indent for indent in indents)
    # Editors and web pages leave tabs and no-break spaces where YAML allows only spaces.
    text = _INDENT.sub(lambda indent: indent.group().replace("\xa0", " ").expandtabs(4), text)
    try:
        loader = _Loader(text, limited)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        lines: dict[KeyPath, int] = {}
        max_values = MAX_VALUES if limited else MAX_VALUES + loader.nodes
        # Values are counted with aliases expanded but before anything is built, which stops a billion-laughs file.
        for count, node in enumerate(_expand(root, (), lines, 0, loader.max_nesting)):
            if count > max_values:
                raise _problem(f"more than {max_values:,} values once aliases are expanded", node.start_mark)
        return Document(loader.construct_document(root), lines, frozenset(tabbed if is_mixed else ()))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, origin, text) + _tab_hint(error, tabbed, is_mixed)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{origin}, line {line}: holds a character that is not text") from None


def _tab_hint(error: yaml.MarkedYAMLError, tabbed: list[int], is_mixed: bool) -> str:
    if not tabbed:
        return ""
    failed = error.problem_mark.line + 1 if error.problem_mark else 1
    nearest = min(tabbed, key=lambda line: abs(line - failed))
    mixed = "the file indents with both tabs and spaces, and " * is_mixed
    return f"; {mixed}line {nearest} is indented with a tab, which is read as 4 spaces"


def _explain(error: yaml.MarkedYAMLError, origin: str, text: str) -> str:
    where = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
    # YAML takes a password that starts with * or ! for an alias or a tag, and its error would quote it.
    before = text[: error.problem_mark.index] if error.problem_mark else text
    key = re.search(r"([\w-]+)[\"']?:\s*$", before[-200:] if before else f"{origin}:")
    if key and secrets.is_secret(key[1], "any text"):
        return f"{where}: the value of {key[1]} is not valid YAML; put it in quotes"
    context = f" ({error.context})" if error.context else ""
    return f"{where}: {error.problem}{context}"


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _expand(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], depth: int, limit: int) -> Iterator[yaml.Node]:
    """Yield every node, once for each way it is reached, and note each key's line."""
    if depth > limit:
        raise _problem(f"aliases nest more than {limit} levels deep", node.start_mark)
    yield node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _expand(item, path, lines, depth + 1, limit)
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
            yield from _expand(value, inner, lines, depth + 1, limit)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _RESPELT]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, limited: bool) -> None:
        """The scanner sees a space for each tab and no-break space, except inside quotes and block scalars."""
        super().__init__(text.replace("\xa0", " ").replace("\t", " "))
        self._spaced = self.buffer
        self._as_typed = text + "\0"
        self._limited = limited
        self._depth = 0
        self.nodes = 0
        self.max_nesting = MAX_NESTING if limited else _OWN_MAX_NESTING

    def scan_flow_scalar(self, style: Any) -> Any:
        self.buffer = self._as_typed
        token = super().scan_flow_scalar(style)
        self.buffer = self._spaced
        return token

    def scan_block_scalar_ignored_line(self, start_mark: Any) -> None:
        super().scan_block_scalar_ignored_line(start_mark)
        self.buffer = self._as_typed

    def scan_block_scalar(self, style: Any) -> Any:
        token = super().scan_block_scalar(style)
        self.buffer = self._spaced
        return token

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner looks ahead of the composer, in time that grows with the square of the nesting.
        self._check_nesting(self.flow_level)
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._check_nesting(self._depth)
        self.nodes += 1
        if self._limited and self.nodes > MAX_VALUES:
            raise _problem(f"more than {MAX_VALUES:,} values", self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _check_nesting(self, depth: int) -> None:
        if depth > self.max_nesting:
            raise _problem(f"nested more than {self.max_nesting} levels deep", self.get_mark())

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
_Loader.add_constructor(_TAG + "python/tuple", lambda loader, node: tuple(loader.construct_sequence(node, True)))  # type: ignore[arg-type]
_Loader.add_constructor(None, _refuse_tag)
