"""The shape of the package: its layers, its file names, and who owns state."""

import ast
import graphlib
import re
from collections import Counter

from tests.rig.envs import REPO

SOURCES = sorted(REPO.glob("nbenv/**/*.py"))
# Imports run down this list only. docs/architecture.md has the same table.
LAYERS = (
    *("__init__", "__main__", "compat", "_commands", "_environment", "_ui", "_session", "_checkpoints", "_staging"),
    *("_record", "_doctor", "_project", "_machine", "_base", "_version"),
)
FRAMEWORKS = {"torch", "torch_xla", "jax", "mlx", "numpy"}


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(REPO / "nbenv").parts[0].removesuffix(".py")


def module_of(path):
    return ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__")


def test_imports_run_down_the_layers():
    upwards = [
        f"{module_of(path)} imports {name}"
        for path in SOURCES
        for name in imports(ast.walk(parsed(path)))
        if name.startswith("nbenv.") and LAYERS.index(name.split(".")[1]) < LAYERS.index(part_of(path))
    ]
    assert upwards == []


def test_nothing_imports_in_a_circle():
    modules = {module_of(path): path for path in SOURCES}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(ast.walk(parsed(path)))}
        & modules.keys()
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_only_the_session_owns_state():
    """A module's own empty container, or a `global`, is state that nobody owns."""
    pattern = r"^(\w+)(?:: [^=\n]+)? = (?:\{\}|\[\]|set\(\))|^ +global (\w+)"
    found = {
        (module_of(path), name or declared)
        for path in SOURCES
        for name, declared in re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    # Work folders are named after the process, so which of them are in use is a fact about the process itself.
    assert found == {("nbenv._session", "_session"), ("nbenv._project.saving.swap", "_in_use")}
    registrars = [module_of(path) for path in SOURCES if "events.register" in path.read_text(encoding="utf-8")]
    assert registrars == ["nbenv._machine.hosts.ipython_hooks"]


def test_a_framework_is_imported_only_inside_a_function_that_works_with_it():
    def importers(nodes_of):
        return {
            module_of(path)
            for path in SOURCES
            if FRAMEWORKS & {name.partition(".")[0] for name in imports(nodes_of(parsed(path)))}
        }

    assert importers(lambda tree: tree.body) == set()
    allowed = ("nbenv._machine.devices.", "nbenv._checkpoints.state.", "nbenv._doctor.trial_child")
    assert [module for module in importers(ast.walk) if not module.startswith(allowed)] == []


def test_no_two_files_have_one_name():
    names = Counter(path.name for path in SOURCES if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_each_package_has_its_folder_of_tests():
    packages = {path.parent.name.lstrip("_") for path in REPO.glob("nbenv/*/__init__.py")}
    assert {path.parent.name for path in REPO.glob("tests/*/test_*.py")} == {*packages, "release"}
