"""What is promised for good, and the shape of the package."""

import argparse
import dataclasses
import enum
import inspect
import json
import os
import re
from pathlib import Path

import pytest

import nbenv
from nbenv import compat
from nbenv._checkpoints.checkpoints import Checkpoints
from nbenv._commands import grammar
from nbenv._doctor import diagnosis
from nbenv._machine.hosts import frontends, platforms
from nbenv._project import request
from nbenv._ui.dashboard import Dashboard
from tests.rig.envs import REPO

SETUP_VALUES = ("_FRAMEWORKS", "ACCELERATORS", "_DRIVE", "_SHOW", "_CACHE")


def problem_codes():
    return sorted(diagnosis.CODES)


def test_the_checks_declare_every_code_that_they_give():
    checks = "".join(path.read_text(encoding="utf-8") for path in REPO.glob("nbenv/_doctor/**/*.py"))
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', checks)) <= diagnosis.CODES


def signature(function):
    plain = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain))


def members(cls):
    public = {name: member for name, member in vars(cls).items() if not name.startswith("_") or name == "__init__"}
    return {
        name: signature(member) if inspect.isfunction(member) else "property"
        for name, member in public.items()
        if isinstance(member, property) or (inspect.isfunction(member) and (name != "__init__" or cls is compat.MLEnv))
    }


def declaration(record, field):
    """The type and the default, as written. A new field without a default would break whoever makes such a record."""
    owner = next(cls for cls in record.__mro__ if field in inspect.get_annotations(cls))
    return re.search(rf"^    {field}: (.*?)(  #.*)?$", inspect.getsource(owner), re.MULTILINE)[1]


def describe(thing):
    if not inspect.isclass(thing):
        return signature(thing) if callable(thing) else thing
    if issubclass(thing, enum.Enum):
        return {member.name: member.value for member in thing}
    if issubclass(thing, Exception):
        return thing.__base__.__name__
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return members(thing) | {field.name: declaration(thing, field.name) for field in fields}


def flags(parser):
    found = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found += [f"{command} {flag}" for command, below in action.choices.items() for flag in flags(below)]
        else:
            found += action.option_strings or [action.dest]
    return found


def public_surface():
    before = set(os.environ)
    nbenv.setup(show=False)
    extras = (REPO / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    return {
        "nbenv": {name: describe(getattr(nbenv, name)) for name in nbenv.__all__},
        "nbenv.compat": {name: describe(getattr(compat, name)) for name in compat.__all__},
        "setup values": {name.strip("_").lower(): list(vars(request)[name]) for name in SETUP_VALUES},
        "dashboard": {name: members(Dashboard)[name] for name in ("stop", "history")},
        "checkpoints": members(Checkpoints),
        "extras": re.findall(r"^([\w-]+) =", extras, re.MULTILINE),
        "command": flags(grammar.build_parser(magic=False)),
        "magic": flags(grammar.build_parser(magic=True)),
        "exported variables": sorted(name for name in set(os.environ) - before if not name.startswith("_")),
        "problem codes": problem_codes(),
        "report keys": list(nbenv.report().to_dict()),
        "features": sorted(nbenv.report().features),
        "platforms": sorted(platform.name for _, platform in platforms.PLATFORMS),
        "frontends": sorted(frontend.name for frontend in frontends.FRONTENDS),
    }


def test_the_public_surface_is_as_promised(here):
    """Add to public_surface.json when you add to the API. Nothing in it may change or go."""
    assert public_surface() == json.loads(Path(__file__).with_name("public_surface.json").read_text())


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_the_surface_of_each_release_is_still_there(here, version):
    released = json.loads(Path(__file__).with_name(f"public_surface_{version}.json").read_text())
    assert list(losses(released, public_surface(), "")) == []


def losses(old, new, where):
    """A table may gain keys, a list items, and a signature optional arguments at its end."""
    if isinstance(old, dict):
        for key, value in old.items():
            yield from losses(value, new[key], f"{where}/{key}") if key in new else [f"{where}/{key}"]
    elif isinstance(old, list):
        yield from (f"{where}/{item}" for item in old if item not in new)
    elif old != new and not re.fullmatch(rf"{re.escape(str(old).removesuffix(')'))}(, (\*\w*|\w+=[^,]+))+\)", str(new)):
        yield where


@pytest.mark.parametrize(
    ("new", "lost"),
    [
        ({"save": "(step, *, metric=None)", "flags": ["-h", "--json"], "more": 1}, []),
        ({"save": "(step, metric)", "flags": ["--json"]}, ["/save"]),
        ({"save": "(step, *, metric)", "flags": ["--json"]}, ["/save"]),
        ({"save": "(steps)", "flags": ["-h"]}, ["/save", "/flags/--json"]),
        ({"flags": ["--json"]}, ["/save"]),
    ],
)
def test_what_would_break_a_program_counts_as_a_loss(new, lost):
    assert list(losses({"save": "(step)", "flags": ["--json"]}, new, "")) == lost
