"""The hint for a call that fails inside a package, in one real kernel after another."""

import os
import re
import shutil

import pytest

from tests.rig.tree import write_files

pytestmark = pytest.mark.stack

FIRST_CELL = "import nbenv\nenv = nbenv.setup('p', show=False)"
STRICT = (
    "def expand(pattern, *data):\n    if '**t' in pattern or data: raise ValueError('a double star must stand alone')"
)
LENIENT = "def expand(pattern): pass"
READER = """
import globber
class Array:
    def __array__(self): pass
def load(folder):
    if folder == "gone": open(folder)
    if folder == "typo": raise ValueError("no such table")
    return globber.expand(folder + {!r}, *[Array()] * (folder == "array"))
"""
CELLS = "import tables", "folder = 'corpus'", "tables.load(folder)"


def install(machine, name, version, code, *, requires=(), python=None, metadata="2.1"):
    for old in machine.site.glob(f"{name}-*"):
        shutil.rmtree(old)
    machine.install(name, version, requires=requires, files={f"{name}.py": f"__version__ = {version!r}\n{code}"})
    record = machine.site / f"{name}-{version}.dist-info"
    if python:
        start = f"Metadata-Version: {metadata}\nClassifier: Programming Language :: Python :: {python}\n"
        (record / "METADATA").write_text(start + (record / "METADATA").read_text().partition("\n")[2])
    return record


def has(machine, tables, pattern, globber, code):
    machine.with_variables(PYTHONDONTWRITEBYTECODE="1")
    os.utime(install(machine, "tables", tables, READER.format(pattern), requires=["globber"]), (1, 1))
    os.utime(install(machine, "globber", globber, code), (1, 1))


def last_of(machine, *cells):
    """Runs the cells in a new kernel, and returns the last one."""
    kernel = machine.kernel()
    *_, last = (kernel.attempt(cell) for cell in (FIRST_CELL, *cells))
    kernel.run("nbenv._session.current_session().record.close()", store_history=False)
    return last


@pytest.fixture
def worked(bare):
    has(bare, "3.6.0", "/**/train", "2023.1", LENIENT)
    install(bare, "unused", "1.0", "")
    assert not last_of(bare, *CELLS).error
    install(bare, "unused", "2.0", "")
    return bare


def test_the_package_itself_or_one_that_it_needs_has_changed(worked):
    has(worked, "2.14.4", "/**train", "2025.3", STRICT)
    hint = last_of(worked, *CELLS).text
    assert "globber from 2023.1 to 2025.3 and tables from 3.6.0 to 2.14.4." in hint
    assert "`%pip install globber==2023.1 tables==3.6.0`, then restart the kernel." in hint
    has(worked, "3.6.0", "/**/train", "2025.3", "expand = None")  # which leaves no frame of globber's
    assert "`%pip install globber==2023.1`" in last_of(worked, *CELLS).text  # and a failed run is passed over


def test_the_users_own_call_of_what_has_gone(worked):
    has(worked, "4.0", "", "2023.1", LENIENT)
    os.utime(install(worked, "tables", "4.0", "def load(*, path): pass"), (1, 1))
    assert "tables==3.6.0" in last_of(worked, *CELLS).text
    os.utime(install(worked, "tables", "4.0", ""), (1, 1))
    assert "tables==3.6.0" in last_of(worked, *CELLS).text


def test_installs_comments_and_a_look_at_things_are_no_edit(worked):
    has(worked, "2.14.4", "/**train", "2023.1", STRICT)
    looks = "!pip --version\nimport os\nprint(folder.upper())", "pritn(1)"
    assert "tables==3.6.0" in last_of(worked, *CELLS[:2], *looks, f"# load it\n{CELLS[2]}\n").text


def test_after_the_line_has_been_run_only_the_restart_is_left(worked):
    has(worked, "2.14.4", "/**train", "2023.1", STRICT)
    kernel = worked.kernel()
    for cell in (FIRST_CELL, *CELLS):
        kernel.attempt(cell)
    install(worked, "tables", "3.6.0", READER.format("/**/train"))
    assert kernel.attempt(CELLS[2]).text.endswith("still has 2.14.4 loaded. Restart the kernel.")


@pytest.mark.parametrize(
    "cells",
    [
        (*CELLS[:2], "tables.load('typo')"),
        (CELLS[0], "folder = 'typo'", CELLS[2]),
        (*CELLS, "folder = 'typo'", CELLS[2]),
        (*CELLS[:2], "folder = 'typo'; pritn(1)", CELLS[2]),
    ],
    ids=["this cell is edited", "an earlier one is", "it has worked in this kernel", "an edit has run by half"],
)
def test_an_edit_is_not_blamed_on_the_versions(worked, cells):
    has(worked, "4.0", "/**/train", "2025.3", LENIENT)
    last = last_of(worked, *cells)
    assert (last.error, last.text) == ("ValueError: no such table", "")


def test_nor_is_a_cell_that_was_left_out_or_an_error_about_data(bare):
    cells = "import tables\nnames = ['typo']", "names.append('corpus')", "tables.load(names[-1])"
    has(bare, "3.6.0", "", "2023.1", LENIENT)
    assert not last_of(bare, *cells).error
    has(bare, "4.0", "", "2023.1", LENIENT)
    assert not last_of(bare, cells[0], cells[2]).text
    for fault, is_told in (("ValueError", True), ("KeyError", False)):
        has(bare, "4.0", "", "2023.1", f"def expand(pattern): raise {fault}")
        assert bool(last_of(bare, *cells).text) == is_told


def test_there_is_no_line_back_to_the_packages_of_another_python(worked):
    [journal] = worked.cwd.glob("p/.nbenv/runs/*")
    journal.write_text(re.sub(r'"Python":"[^"]*"', '"Python":"3.9.2"', journal.read_text()))
    has(worked, "2.14.4", "/**train", "2023.1", STRICT)
    hint = last_of(worked, *CELLS).text
    assert "also had Python 3.9.2" in hint
    assert "pip" not in hint


def test_nor_is_a_missing_file_an_edited_module_or_a_change_that_the_cell_has_outlived(bare):
    cells = "import mine, tables", "mine.load(open('name').read())"
    write_files(bare.cwd, {"name": "corpus", "mine.py": "import tables\ndef load(name): tables.load(name)"})
    has(bare, "3.6.0", "", "2023.1", LENIENT)
    assert not last_of(bare, *cells).error
    has(bare, "4.0", "", "2023.1", LENIENT)

    def told(name):
        write_files(bare.cwd, {"name": name})
        last = last_of(bare, *cells)
        return last.error and last.text

    assert "tables==3.6.0" in told("typo")
    assert told("gone") == ""
    (bare.cwd / "mine.py").touch()
    assert told("typo") == ""
    assert told("corpus") is None
    assert told("typo") == ""


@pytest.mark.parametrize(
    ("requires", "python", "folder", "words"),
    [
        (
            "globber>=2021.11",
            "3.10",
            "corpus",
            "inside globber 2025.3, which was called by the much older tables 2.14.4",
        ),
        ("globber<2024", "3.13", "corpus", "tables 2.14.4 needs globber<2024, but globber 2025.3 is installed"),
        ("globber>=2021.11", "3.12", "corpus", ""),
        ("globber>=2024.11", "3.10", "corpus", ""),
        ("globber>=2021.11,<2026", "3.10", "corpus", ""),
        ("globber>=2021.11", "3.10", "star", ""),  # which the message quotes
        ("globber>=2021.11", "3.10", "array", ""),
    ],
)
def test_with_no_earlier_run_a_much_older_caller_is_named(bare, requires, python, folder, words):
    install(bare, "tables", "2.14.4", READER.format("/**train"), requires=[requires], python=python)
    install(bare, "globber", "2025.3", STRICT, python="3.13", metadata="2.4")
    last = last_of(bare, f"import tables; tables.load({folder!r})")
    assert last.error.startswith("ValueError: a double star")
    assert words in last.text if words else not last.text


def test_a_new_package_that_names_only_old_pythons_is_not_called_old(bare):
    install(bare, "tables", "5.0", READER.format("/**train"), requires=["globber>=2021"], python="3.10", metadata="2.4")
    install(bare, "globber", "2025.3", STRICT, python="3.13", metadata="2.4")
    last = last_of(bare, "import tables; tables.load('corpus')")
    assert (bool(last.error), last.text) == (True, "")
