"""Formatting of numbers and user-supplied text, shared by the terminal, the plots and the HTML report."""

import math
import re
import shlex
import sys

_SMALLEST_IN_FULL, _LARGEST_IN_FULL = 1e-3, 1e9


def format_number(value: float, digits: int = 4) -> str:
    """Write a number with that many significant digits, as in 0.25, -173,369 and 2e-5."""
    if 10 ** (digits - 1) <= abs(value) < _LARGEST_IN_FULL:
        return f"{value:,.0f}"
    if value == 0 or not math.isfinite(value) or _SMALLEST_IN_FULL <= abs(value) < _LARGEST_IN_FULL:
        return f"{value + 0.0:,.{digits}g}"
    mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def escape_controls(text: str) -> str:
    """Escape every control character, newlines included, so that the text is safe to print in a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shell_quote(text: str) -> str:
    """Quote a path for a command that the user may paste. On Windows it is for PowerShell."""
    if sys.platform == "win32":
        # PowerShell also takes typographic quotes for quotes.
        quoted = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", escape_controls(text))
        return text if re.fullmatch(r"[\w\\/:.][\w\\/:.-]*", text) else f"'{quoted}'"
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + escape_controls(text.replace("\\", "\\\\")).replace("'", "\\'") + "'"
