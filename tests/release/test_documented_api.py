"""What the user docs show is promised, so each name, argument, field and option in them must exist."""

import ast
import dataclasses
import inspect
import re
from contextlib import suppress

import pytest

import nbenv
from nbenv import compat
from nbenv._checkpoints.checkpoints import Checkpoints
from nbenv._commands import grammar
from tests.release.test_docs import PAGES, text_of

OWNERS = {"nbenv": nbenv, "compat": compat, "env": nbenv.Environment, "checkpoints": Checkpoints}
# The tables whose first column lists an owner's names, or a function's arguments, by their page and their header.
TABLES_OF_NAMES = {("api.md", "Name"): "env", ("checkpoint-reference.md", "Call"): "checkpoints"}
TABLES_OF_ARGUMENTS = {
    ("api.md", "Argument"): "nbenv.setup",
    ("checkpoint-reference.md", "Argument"): "env.checkpoints",
}


def rows(page, header):
    """The rows of a table, each as the code in each of its cells."""
    table = re.search(rf"^\| {header} \|.*\n.*\n((?:\|.*\n)+)", text_of(page), re.MULTILINE)[1]
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:]] for line in table.splitlines()]


def documented_code():
    """Each block and span of code in the pages, and the tables' names written out as calls."""
    for page in PAGES.keys() - {"architecture.md", "benchmarks.md", "CHANGELOG.md"}:
        for block, span in re.findall(r"(?s)```\w*\n(.*?)```|`(.*?)`", text_of(page)):
            if ".earlier-" not in span:  # a backup's name reads as a subtraction
                yield re.sub(r"(?m)^\s*[%!].*", "", block) or span
    for table, owner in TABLES_OF_NAMES.items():
        yield from (f"{owner}.{name}" for row in rows(*table) for name in row[0])
    for table, function in TABLES_OF_ARGUMENTS.items():
        yield from (f"{function}({name}=None)" for row in rows(*table) for name in row[0])


def uses(code):
    """Yields the owner, the name and the keyword arguments of each use of nbenv in a piece of code."""
    with suppress(SyntaxError):  # a shell line, a file's name or a message
        nodes = list(ast.walk(ast.parse(code.replace(" *,", ""))))  # a signature reads as a call without its star
        keywords = {node.func: [each.arg for each in node.keywords] for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in OWNERS:
                yield node.value.id, node.attr, keywords.get(node, [])
            elif isinstance(node, ast.ImportFrom) and node.module == "nbenv.compat":
                yield from (("compat", alias.name, []) for alias in node.names)


def missing_from_code(code):
    for owner, name, keywords in uses(code):
        if not hasattr(OWNERS[owner], name):
            yield f"{owner}.{name}"
        elif keywords:
            arguments = inspect.signature(getattr(OWNERS[owner], name)).parameters
            yield from (f"{owner}.{name}({each}=)" for each in keywords if each and each not in arguments)


def missing_fields():
    for _, records, fields, *_ in rows("api.md", "Key"):
        for record in records:
            real = {field.name for field in dataclasses.fields(getattr(nbenv, record))}
            yield from (f"{record}.{name}" for name in fields if name not in {*real, "error", "warning", "info"})


def missing_options():
    commands = next(each for each in grammar.build_parser(magic=False)._actions if each.dest == "command").choices
    lines = re.findall(r"^nbenv \[?(\w+)\]? (.*)", text_of("api.md"), re.MULTILINE)
    assert {command for command, _ in lines} == commands.keys()
    for command, options in lines:
        real = commands[command].format_usage()
        yield from (f"{command} {option}" for option in re.findall(r"--[\w-]+", options) if option not in real)


def test_the_documented_names_and_arguments_exist():
    code = list(documented_code())
    assert {(owner, name) for each in code for owner, name, _ in uses(each)} >= {
        ("env", "stage"),
        ("checkpoints", "all"),
    }
    assert [name for each in code for name in missing_from_code(each)] == []
    assert list(missing_fields()) == []
    assert list(missing_options()) == []


@pytest.mark.parametrize(
    ("code", "missing"),
    [
        ("env.stage('a.zip', sha256=None)", []),
        ("env.unstage()", ["env.unstage"]),
        ("checkpoints.save(step, *, score=None)", ["checkpoints.save(score=)"]),
        ("from nbenv.compat import MLEnv, Gone", ["compat.Gone"]),
    ],
)
def test_a_name_that_has_gone_is_noticed(code, missing):
    assert list(missing_from_code(code)) == missing
