import dataclasses
import inspect
import re

import pytest

import nbenv
from nbenv import compat
from nbenv._checkpoints.checkpoints import Checkpoints
from nbenv._doctor.diagnosis import CODES
from nbenv._ui.dashboard import Dashboard
from tests.rig import needs
from tests.rig.envs import REPO

PAGES = {path.name: path for path in (REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md")))}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def examples(name, language="python"):
    """A `py` block needs something that a plain machine lacks, and has a test of its own."""
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(name), re.MULTILINE | re.DOTALL)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_a_pages_examples_run_in_order(machine, name):
    needs.module("torch")
    kernel = machine.kernel()
    # No example needs bitsandbytes. peft would import it, and on some CPUs it then asks the model hub for code.
    kernel.run("__import__('sys').modules['bitsandbytes'] = None", store_history=False)
    for example in examples(name):
        assert kernel.run(example).stderr == "", example


def test_the_kaggle_page_goes_on_from_a_saved_version(machine):
    cells = "".join(examples("kaggle.md"))
    saved = cells.replace('"titanic"', '"titanic", root="/kaggle/input/my-notebook"')
    code = f"{saved.replace('range(3)', 'range(2)')}{cells}tell(losses)"
    assert machine.as_kaggle().with_files({"/kaggle/input": None}).run(code) == [1, 1 / 2, 1 / 3]
    assert "Resumed at epoch 3 of 3" in machine.last.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "module", "weights"),
    [
        ("jax.md", "flax", "params['w'], model.layers[1].kernel[...]"),
        ("mlx.md", "mlx", "model.layers[1].weight,"),
    ],
    ids=["jax", "mlx"],
)
def test_a_pages_loops_are_killed_and_end_as_unbroken_ones_do(machine, name, module, weights):
    """Each page has two loops, cut here to 32 steps each. The first kill is in the one, and the second in the other."""
    needs.no_accelerator()
    needs.module(module)
    code = "".join(examples(name)[:2]).replace("range(5))", "range(2), every=0)")
    code = re.sub(
        r"(    for rows in .*\n)",
        r"\1        steps.count += 1\n        if steps.count > int(sys.argv[2]): os.kill(os.getpid(), 9)\n",
        code,
    )
    machine.with_variables(JAX_COMPILATION_CACHE_DIR=str(machine.home), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    script = machine.script(
        "import logging\nsteps = logging.Filter(); steps.count = 0  # which no loop restores\n"
        + code.replace('"regression"', "sys.argv[1]")
        + f"tell([[each.tolist() for each in ({weights})], steps.count])"
    )
    [(unbroken, all_steps)] = machine.told(machine.process(script, "unbroken", 999))
    *killed, last = (machine.process(script, "broken", step) for step in (20, 32, 999))
    [(resumed, steps)] = machine.told(last)
    assert all(done.returncode and not machine.told(done) for done in killed)
    assert resumed == unbroken
    assert all_steps == 64
    assert 12 <= steps <= 14
    assert "Warning" not in last.stderr


def documented():
    """What a user can put a question mark after."""
    things = {name: getattr(module, name) for module in (nbenv, compat) for name in module.__all__}
    things = {name: thing for name, thing in things.items() if not isinstance(thing, float)}
    things["Checkpoints"] = Checkpoints
    for cls in (nbenv.Environment, nbenv.Report, Checkpoints, compat.MLEnv):
        things |= {f"{cls.__name__}.{name}": member for name, member in vars(cls).items() if name[0] != "_"}
    things |= {"Dashboard.stop": Dashboard.stop, "Dashboard.history": Dashboard.history}
    fields = {f"Report.{field.name}" for field in dataclasses.fields(nbenv.Report)}
    return {name: inspect.cleandoc(thing.__doc__ or "") for name, thing in things.items() if name not in fields}


def test_every_public_name_has_an_example():
    assert [name for name, docstring in documented().items() if ">>> " not in docstring] == []


@pytest.mark.full
def test_the_examples_in_docstrings(machine):
    needs.module("torch")
    kernel = machine.kernel()
    kernel.run("import doctest, json, shutil, torch, nbenv")
    for name, docstring in documented().items():
        cell = kernel.run(f"""
env = nbenv.setup({name!r}, show=False)
shutil.make_archive(env.paths.data / "images", "zip", env.paths.logs)
test = doctest.DocTestParser().get_doctest({docstring!r}, globals(), {name!r}, None, None)
results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)""")
        failed, attempted = kernel.value("results[:2]")
        assert attempted, cell.stdout
        assert not failed, cell.stdout


def test_each_problem_code_has_its_entry():
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", text_of("problems.md"), re.MULTILINE)) == sorted(CODES)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for name, path in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text_of(name)):
            target = path.parent / file if file else path
            assert target.exists(), f"{name}: {file}#{anchor}"
            assert not anchor or anchor in anchors(target), f"{name}: {file}#{anchor}"
        assert name == "README.md" or f"({path.relative_to(REPO).as_posix()})" in text_of("README.md")


def test_the_manual_stays_short():
    assert sum(len(text_of(name).split()) for name in PAGES if name != "CHANGELOG.md") < 18_000
