"""What programs may rely on. A line may be added to stored/public-surface.txt, and never changed or taken out."""

import dataclasses
import inspect
import re
import subprocess
import sys

import evopuffer
import evopuffer.callbacks
import evopuffer.native
from evopuffer.cli.arguments import parser
from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import Change, ShapeChange
from evopuffer.config.loading import settings
from evopuffer.envs.wrappers.catalogue import BUILT_IN

from helpers import ROOT

STORED = ROOT / "tests/stored/public-surface.txt"
# Users get these from the library, and never build one.
GIVEN = ("Policy", "Control", "Config", "EvopufferError", "Callback")


def arguments(name, function, skip=("self",)):
    yield name
    named = [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name not in skip]
    for place, parameter in enumerate(named):
        yield f"{name} argument {parameter.name}" + ("" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}")


def members(name, kind):
    is_record = dataclasses.is_dataclass(kind)
    yield from [name] if is_record or kind.__name__ in GIVEN else arguments(name, kind)
    fields = [field.name for field in dataclasses.fields(kind)] if is_record else getattr(kind, "__annotations__", [])
    # A Config's fields are the settings, and the rest of it is not public.
    for member in () if kind is evopuffer.Config else {*fields, *vars(kind)}:
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield from arguments(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]


def surface():
    for module in (evopuffer, evopuffer.callbacks, evopuffer.native):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from members(full, thing)
            else:
                yield from arguments(full, thing, skip=("self", "function"))
    for command, subparser in parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"command {command} {flag}" for flag in subparser._option_string_actions if flag not in ("-h", "--help")
        )
    yield from (f"setting {'.'.join(path)}" for path, _ in settings())
    for prefix, kind in {
        "curriculum.stages": Stage,
        "evolution.schedule": Change,
        "schedule shape": ShapeChange,
    }.items():
        yield from (f"setting {prefix}.{name}" for name in kind.model_fields)
    for name, wrapper in BUILT_IN.items():
        yield from arguments(f"wrapper {name}", wrapper, skip=("env",))


def test_the_public_surface_is_the_stored_one():
    assert sorted(set(surface())) == STORED.read_text().splitlines()


def test_the_manual_shows_every_public_name():
    manual = set(re.findall(r"\w+", " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))))
    names = {re.findall(r"\w+", re.sub(r" at \d+$", "", line))[-1] for line in surface()}
    assert names - manual == set()


def test_a_program_for_the_first_release_still_works(tmp_path):
    command = [sys.executable, ROOT / "tests/stored/program_for_0_1.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "the program ran to its end\n", done.stderr
