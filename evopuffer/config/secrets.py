"""Recognizes keys, tokens and passwords among a config's values, and takes them out of error messages.

A secret is known by the name that it is given under, or by its form, as a password in a URL is.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These two match the words of a name, in lower case and joined by underscores.
_PASSWORD_NAME = re.compile(
    r"(password|passwd|passphrase|passcode|api_?key|api_?token|access_?token|authorization)s?(_|$)"
    r"|(^|_)(pwd|(db|user|admin|smtp|proxy)_pass)$"
    r"|(^|_)(access|account|app|auth|client|consumer|encryption|licen[cs]e|private|secret|signing|ssh|subscription)"
    r"_?keys?$"
)
_TOKEN_NAME = re.compile(r"(token|secrets?|credentials?|(^|_)(o?auth|bearer|cookies?|creds|jwt))$")
# A language model's special tokens are no secrets, and neither is the place where a secret is kept.
_HARMLESS_NAME = re.compile(
    r"(^|_)(bos|cls|empty|end|eos|mask|pad|padding|per|sep|start|stop|unk)_token$"
    r"|_(dir|env|file|len|length|name|path|size|var|variable)$"
)
# Under these names, such as `obs_key`, only a value that looks random is a secret.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(keys?|pass|pat|pw|sig|signature|token)(_|$)")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-")

_SECRET_FORMS = (
    # The digits before a slash are a port. A user with no password is a token only over HTTP.
    re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<secret>[^\s\"']+)@"),
    re.compile(r"\b(https?|wss?)://(?P<secret>[^\s/:@]+):?@"),
    re.compile(r"://[^\s?]*\?(\S*&)?(key|sig|signature|x-\w+-signature)=(?P<secret>[^\s&\"']{8,})", re.IGNORECASE),
    re.compile(r"://(hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)"),
    re.compile(r"\b(Bearer|Authorization: *\w+) +(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w/-])(?P<secret>(sk-|hf_|gh[opsu]_|github_pat_|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,})"),
    re.compile(r"PRIVATE KEY-----(?P<secret>[^-]+)"),
)
# These find a named value in a URL's query, a connection string, JSON or a command line.
_NAMED_VALUES = (
    re.compile(r"(?<![\w-])(?P<name>[\w-]+)(=|\": *)[\"']?(?=(?P<secret>[^\s&;,\"']+))"),
    re.compile(r"(?<!\S)--(?P<name>[\w-]+) +(?P<secret>[^\s-]\S*)"),
)

_LEAST_DIGITS = 6
# Masking a shorter text would garble messages, and a text up to the second length is masked only as a whole word.
_SHORTEST_MASKED, _LONGEST_WORD = 3, 8

_known: set[str] = set()
"""The secrets that this process has been given, in each spelling that a message might use."""


def may_be_secret(name: Any) -> bool:
    """Return whether some values under this name are secrets."""
    words = _words(name)
    patterns = _PASSWORD_NAME, _TOKEN_NAME, _AMBIGUOUS_NAME
    return any(pattern.search(words) for pattern in patterns) and not _HARMLESS_NAME.search(words)


def is_secret(name: Any, value: Any) -> bool:
    """Return whether the name says that the whole value is a secret. `max_tokens: 5` and `key: reward` are not."""
    if not may_be_secret(name):
        return False
    words = _words(name)
    is_password, is_token = _PASSWORD_NAME.search(words), _TOKEN_NAME.search(words)
    if type(value) is int:
        # YAML reads a password of digits as a number. A short `secret` is more likely the answer to a guessing game.
        return bool(is_password or (is_token and len(str(value)) >= _LEAST_DIGITS))
    if is_password or is_token:
        # A token of one character is a piece in a board game.
        return any(len(text) > 1 for text in _texts(value))
    return isinstance(value, str) and bool(_RANDOM.search(value))


def secrets_within(text: str) -> list[str]:
    """Return the parts of a text that are secrets, such as the password in a URL."""
    found = [match["secret"] for form in _SECRET_FORMS for match in form.finditer(text)]
    named = (match for form in _NAMED_VALUES for match in form.finditer(text))
    return found + [match["secret"] for match in named if is_secret(match["name"], match["secret"])]


def named_items(items: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str | None, Any]]:
    """Yield each item with its name, which it has if it follows a flag such as `--token`, or an HTTP header's name."""
    name = None
    for item in items:
        yield name, item
        is_name = isinstance(item, str) and item.lower().startswith(("--", "x-", "authorization")) and "=" not in item
        name = item if is_name else None


def holds_secret(name: Any, value: Any) -> bool:
    """Return whether a value is a secret, or has one at any depth."""
    if is_secret(name, value):
        return True
    if isinstance(value, dict):
        return any(holds_secret(key, item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(holds_secret(key, item) for key, item in named_items(value))
    return isinstance(value, str) and bool(secrets_within(value))


def remember(secret: Any) -> None:
    """Have `redacted` mask this value from now on."""
    for text in [str(secret)] if type(secret) is int else _texts(secret):
        for part in secrets_within(text) or [text]:
            if len(part) >= _SHORTEST_MASKED:
                _known.update((part, repr(part)[1:-1], quote(part, safe="", errors="replace"), unquote(part)))


def masked(text: str, secrets: list[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(pattern if len(secret) > _LONGEST_WORD else rf"(?<![^\W_]){pattern}(?![^\W_])", MASK, text)
    return text


def redacted(text: str) -> str:
    """Mask the secrets that this process has been given, and any that has a secret's form."""
    return masked(text, [*_known, *(match["secret"] for form in _SECRET_FORMS for match in form.finditer(text))])


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Mask the secrets in an error and in its causes. Gymnasium, for one, adds an env's arguments to a TypeError."""
    try:
        yield
    except BaseException as error:
        pending: list[BaseException | None] = [error]
        seen = set()
        while pending:
            cause = pending.pop()
            if cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                _redact(cause)
                pending += [cause.__cause__, cause.__context__]
        raise


def _redact(error: BaseException) -> None:
    error.args = tuple(map(_redacted_value, error.args))
    # An OSError prints these, and not its `args`.
    for name in ("strerror", "filename") if isinstance(error, OSError) else ():
        if getattr(error, name) is not None:
            setattr(error, name, _redacted_value(getattr(error, name)))


def _redacted_value(value: Any) -> Any:
    text = str(value)
    return value if redacted(text) == text else redacted(text)


def _words(name: Any) -> str:
    return "_".join(_WORD.findall(name)).lower() if isinstance(name, str) else ""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
