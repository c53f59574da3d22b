"""The hint for an error between two installed packages. The packages are small, but really fail."""

import importlib
import os
import shutil
import sys
import sysconfig
import time
import types
from functools import partial
from pathlib import Path

import pytest

from nbenv._doctor.hints import tracebacks
from nbenv._doctor.hints.error_hints import Recorded, hint_for
from nbenv._machine.software import distributions
from nbenv._record import earlier_runs, journal
from nbenv._record.earlier_runs import read_past_runs
from tests.rig import envs, needs
from tests.rig.facts import MadeFacts
from tests.rig.machine import Machine

COLAB = MadeFacts().on("colab").with_torch("2.11.0+cu128")
HUB = """
class Client:
    def __init__(self, proxy=None): self.proxy = proxy
    def get(self, url, retries): pass
    def load(self): self.loaded = True
class Table:
    def __array__(self): pass
def fetch(url, token=None): pass
def wrapped(*arguments, **options): return fetch(*arguments, **options)
def check(size):
    if size < 0: raise ValueError("size must be positive")
def __getattr__(name):
    if name == "former": raise AttributeError("`former` was removed")
    raise AttributeError(f"module 'hub' has no attribute {name!r}")
if False:
    def on_windows(): pass
"""
PAIR = "pipes 1.0", "the-hub 2.0"


class Notebook:
    """Runs cells in this process, among packages of its own."""

    def __init__(self, folder):
        self.disk, self.journals = Machine(folder, None), folder / "runs"
        self.variables = {"__name__": "__main__"}

    def has(self, name, version, code, module=None, requires=(), **others):
        """Installs a package, as if before the kernel started."""
        os.utime(self.install(name, version, code, module, requires, **others), (1, 1))
        return self

    def install(self, name, version, code, module=None, requires=(), **others):
        module, prefix = module or name, name.replace("-", "_")
        for old in (*self.disk.site.glob(f"{prefix}-*"), *self.disk.site.glob(module)):
            shutil.rmtree(old)
        files = {f"{module}/{file}.py": text for file, text in {"__init__": code, **others}.items()}
        self.disk.install(name, version, requires=requires, files=files)
        for file in files:  # uv links files from its cache, where they may be old
            os.utime(self.disk.site / file, (1, 1))
        importlib.invalidate_caches()
        record = self.disk.site / f"{prefix}-{version}.dist-info"
        os.utime(record, (time.time(),) * 2)  # the file system's own clock is coarse
        return record

    def with_pair(self, code, requires=("the-hub>=1",)):
        return self.has("the-hub", "2.0", HUB, "hub", extra="").has("pipes", "1.0", code, "tubes", requires)

    def ran(self, versions, imported=("tubes", "hub"), before=(), after=()):
        """Adds an earlier run. `before` and `after` are cells around the import, each a status and a first line."""
        self.journals.mkdir(exist_ok=True)
        lines = [("run", {"format": 1}), *(("cell", {"status": status, "source": line}) for status, line in before)]
        lines += [("packages", {"versions": versions, "imported": list(imported)})]
        lines += [("cell", {"status": status, "source": line}) for status, line in after]
        path = journal.path_of(self.journals, f"20260101-0000{len(os.listdir(self.journals)):02}-0000000")
        path.write_bytes(b"".join(journal.encode(*line) for line in lines))
        return self

    def run(self, code):
        exec(code, self.variables)

    def hint(self, code):
        with pytest.raises(Exception) as caught:
            self.run(code)
        before = set(sys.modules)
        hint = hint_for(
            caught.value, lambda: COLAB.facts, recorded=Recorded(past_runs=partial(read_past_runs, [self.journals], ()))
        )
        assert not any(str(self.disk.site) in repr(sys.modules[name]) for name in sys.modules.keys() - before)
        return hint


@pytest.fixture
def notebook(tmp_path, monkeypatch, caplog):
    made = Notebook(tmp_path.resolve())
    site = str(made.disk.site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(distributions, "search_path", lambda path: [site])
    caplog.set_level("DEBUG", "nbenv")
    before = set(sys.modules)
    yield made
    for name in sys.modules.keys() - before:
        if site in repr(sys.modules[name]):
            del sys.modules[name]
    assert not [
        record for record in caplog.get_records("call") if "a hint" in record.getMessage()
    ]  # silence by a crash


@pytest.mark.parametrize(
    ("code", "cell", "words"),
    [
        ("from hub import cached", "", "asks for `hub.cached`, which the-hub 2.0 does not have."),
        ("import hub.gone.below", "", "`hub.gone`"),
        ("import hub\ndef f(): hub.former", "f()", "`hub.former`"),
        ("import hub\ndef f(): hub.Client().proxies", "f()", "`Client.proxies`"),
        ("import hub\ndef f(): hub.Client.make()", "f()", "`Client.make`"),
        ("from hub import fetch as get\ndef f(): get(1, auth=1)", "f()", "passes `auth=` to `fetch()`"),
        (
            "import hub\nclass Own(hub.Client):\n def __init__(self, **more): super().__init__(**more)\ndef f(): Own(proxies=1)",
            "f()",
            "passes `proxies=` to `Client.__init__()`",
        ),
        ("import hub\ndef f(): hub.Client().get(1)", "f()", "calls `Client.get()` with other arguments"),
        ("try: from hub import cached\nexcept ImportError: raise RuntimeError('Failed to import')", "", "`hub.cached`"),
    ],
)
def test_what_one_asks_of_the_other(notebook, code, cell, words):
    hint = notebook.with_pair(code).hint(f"from tubes import *\n{cell}")
    assert words in hint
    assert all(title in hint for title in PAIR)
    assert "pip " not in hint
    assert "Restart" not in hint


@pytest.mark.parametrize(
    ("code", "cell"),
    [
        ("", "from hub import fecth"),
        ("", "import hub; hub.fecth"),
        ("", "import hub; hub.fetch(1, tokn=1)"),
        ("", "import hub.exrta"),
        ("", "import hbu"),
        ("", "hbu"),
        ("import hub\ndef f(**options): hub.fetch(1, **options)", "f(tokn=1)"),
        ("import hub\ndef f(*values): hub.fetch(*values)", "f(1, 2, 3)"),
        ("import hub\ndef f(name): getattr(hub, name)", "f('fecth')"),
        ("import importlib\ndef f(name): importlib.import_module('hub.' + name)", "f('exrta')"),
        ("import hub\ndef f(model): model.fit()", "f(hub.Client())"),
        ("import hub\ndef f(**batch): batch['x'].fit()", "f(x=hub.Client())"),
        ("import hub\ndef f(): hub.Table().to", "f()"),
        ("import hub\ndef f(callback): callback(1, step=2)", "f(hub.fetch)"),
        ("import hub\ndef g(call): call()\ndef f(callback): hub.fetch(1); g(callback)", "f(hub.fetch)"),
        ("def f(): import hub; hub.check(-1)", "f()"),
        ("import hub\ndef f(): hub.Client().loaded", "f()"),
        ("import hub\ndef f(): hub.on_windows()", "f()"),
        ("import hub\ndef f(): hub.extra.g()", "f()"),
        ("def f(): raise ImportError('This needs rich. Please install it.')", "f()"),
        ("def f(): import tubes; tubes.own_slip", "f()"),
    ],
)
def test_a_typo_or_an_error_with_a_good_reason_gets_nothing(notebook, code, cell):
    notebook.with_pair(code)
    if not any(name in code for name in ("loaded", "on_windows", "extra")):  # which the other version may explain
        notebook.ran({"pipes": "1.0", "the-hub": "1.5"})
    assert notebook.hint(f"from tubes import *\n{cell}") is None


@pytest.mark.parametrize(
    ("requires", "line"),
    [
        (["the_hub (>=1,<2)"], '%pip install "the-hub<2,>=1"`, then choose Runtime > Restart session.'),
        (["the-hub>=3; extra == 'online'"], '%pip install "the-hub>=3"`'),
        (["the-hub==1.0; extra == 'dev'"], None),
        (["the-hub<2; python_version < '3'", "the-hub>=2"], None),
        (["the-hub-tools<1"], None),
    ],
)
def test_an_unmet_requirement_comes_before_an_earlier_run(notebook, requires, line):
    hint = (
        notebook.with_pair("from hub import cached", requires)
        .ran({"pipes": "1.0", "the-hub": "1.5"})
        .hint("import tubes")
    )
    assert (line or "the-hub==1.5") in hint
    assert all(title in hint for title in PAIR)


def test_a_requirement_the_other_way_round_or_one_that_the_package_checks_itself(notebook):
    notebook.with_pair("from hub import cached").has("the-hub", "2.0", "", "hub", ["pipes>=1.1"])
    assert '"pipes>=1.1"' in notebook.hint("import tubes")
    notebook.with_pair("raise ImportError('the-hub>=1,<2 is required, but found the-hub==2.0')", ["the-hub<2"])
    assert '"the-hub<2"' in notebook.hint("import tubes")
    notebook.has("pipes", "1.0", "import yaml_ish, rich_text", "tubes", ["PyYAML_ish>=5", "rich-text; extra == 'a'"])
    assert 'needs pyyaml-ish>=5, which is not installed. Run `%pip install "pyyaml-ish>=5"`' in notebook.hint(
        "import tubes"
    )


WORKED, LATER = {"pipes": "1.0", "the-hub": "1.5"}, {"pipes": "1.0", "the-hub": "1.9"}


@pytest.mark.parametrize(
    ("last_run", "line"),
    [
        ({"versions": LATER}, "install the-hub==1.9`"),
        ({"versions": LATER, "after": [("error", "pritn(1)"), ("ok", "print(1)")]}, "install the-hub==1.9`"),
        ({"versions": {"pipes": "0.9", "the-hub": "1.9"}}, "install pipes==0.9 the-hub==1.9`"),
        ({"versions": {"pipes": "1.0"}}, "uninstall -y the-hub`"),
        ({"versions": {"pipes": "1.0", "the-hub": "2.0"}}, "install the-hub==1.5`"),
        ({"versions": LATER, "imported": ["hub"]}, "install the-hub==1.5`"),
        ({"versions": LATER, "before": [("error", "train()")], "after": [("ok", "1")]}, "install the-hub==1.5`"),
        ({"versions": LATER, "after": [("error", "load()"), ("ok", "%pip install")]}, "install the-hub==1.5`"),
        ({"versions": {"pipes": "1.0; rm -r ~", "the-hub": "1.9"}}, "install the-hub==1.5`"),
    ],
)
def test_the_way_back_is_to_the_last_run_in_which_it_worked(notebook, last_run, line):
    hint = notebook.with_pair("from hub import cached").ran(WORKED).ran(**last_run).hint("import tubes")
    assert line in hint
    assert all(title in hint for title in PAIR)


def test_a_module_that_its_package_no_longer_brings(notebook, monkeypatch):
    monkeypatch.setattr(tracebacks, "_FORMER_HOMES", {"hub_resources": "hub"})
    assert "`hub_resources`, which the-hub 2.0 does not" in notebook.with_pair("import hub_resources").hint(
        "import tubes"
    )


def test_a_second_try_at_an_import_that_failed_on_torch(notebook):
    files = {
        "ops": "",
        "rest": "import vision\nvision.ops\nraise RuntimeError('operator torchvision::nms does not exist')",
    }
    notebook.has("torch", "2.11.0", "").has(
        "vision", "0.20", "import vision.ops, vision.rest", None, ["torch==2.5.1"], **files
    )
    assert "install torch==2.5.1" in (first := notebook.hint("import vision"))
    assert notebook.hint("import vision") == first


def test_torch_goes_back_with_its_kin_and_keeps_its_build(notebook, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    notebook.has("torch", "2.11.0", "").has(
        "kernels", "1.0", "raise ImportError('a.so: undefined symbol: _ZN3c10x')", "kern"
    )
    hint = notebook.ran({"kernels": "1.0", "torch": "2.9.0+cpu", "torchvision": "0.24.0"}, ["kern"]).hint("import kern")
    assert "install torch==2.9.0 torchvision==0.24.0 --extra-index-url https://download.pytorch.org/whl/cu128`" in hint


@pytest.mark.parametrize(
    ("old", "new", "use", "loaded"),
    [
        ("__version__ = '1.0'", "__version__ = '2.0'\nnew = 1", "from hub import new", "1.0"),
        ("", "from os import (\n    path as new,\n)", "from hub import new", "an older copy"),
        ("def f(a): pass", "def f(a, b): pass", "import hub; hub.f(1, b=2)", "an older copy"),
    ],
)
def test_a_package_that_was_replaced_after_its_import_needs_a_restart(notebook, old, new, use, loaded):
    notebook.has("the-hub", "1.0", old, "hub").run("import hub")
    notebook.install("the-hub", "2.0", new, "hub")
    notebook.install("pipes", "1.0", use, "tubes", ["the-hub>=3"])
    hint = notebook.hint("import tubes")
    assert f"still has {loaded} loaded. Choose Runtime > Restart session." in hint
    assert all(each in hint for each in PAIR)
    assert notebook.hint("hub.nwe") is None


def test_so_does_the_users_own_import_of_a_new_name_and_a_half_new_package(notebook):
    notebook.has("hub", "1.0", "__version__ = '1.0'", tools="").run("import hub.tools")
    notebook.install(
        "hub", "2.0", "__version__ = '2.0'", tools="a = 1", models="from hub.tools import a\nclass Big: pass"
    )
    for cell in ("from hub import Big", "import hub.models"):
        assert "hub 2.0 is now installed, but this kernel still has 1.0 loaded" in notebook.hint(cell)
    assert notebook.hint("from hub import Bgi") is None


def test_with_no_version_to_go_by_the_loaded_code_is_compared_with_its_files(notebook):
    notebook.has("hub", "1.0", "from hub.more import *", more="def f(): return 1").run("import hub")
    notebook.install("hub", "1.0", "from hub.more import *", more="def f(): return 1\nif False: g = 1")
    assert notebook.hint("hub.g") is None
    notebook.install("hub", "2.0", "from hub.more import *", more="def f(): return 2\ndef g(): pass")
    assert "still has an older copy loaded" in notebook.hint("hub.g")


def test_one_that_was_installed_in_this_kernel_before_its_import_does_not(notebook):
    notebook.install("the-hub", "2.0", HUB, "hub")
    notebook.install(
        "pipes", "1.0", "import hub\ndef f(): hub.cached\ndef g(): raise ImportError('Install the-hub')", "tubes"
    )
    assert notebook.hint("import tubes; tubes.f()").endswith("does not have.")
    assert notebook.hint("tubes.g()") is None


LOOKS_ONCE = """
import importlib.util
has_it = importlib.util.find_spec("fast") is not None
if has_it:
    from fast import (
        State,
    )
def f():
    if not has_it: raise ImportError("This requires `go-fast>=1.1`: run `pip install 'go-fast>=1.1'`")
def g(): raise ValueError("A device map needs go_fast. Install it.")
def h(): State
def i(): raise ValueError("go-fast was given a negative size")
def j(): raise ImportError("Plots for go-fast need more: pip install plots")
"""


def test_a_package_that_came_after_it_was_looked_for(notebook):
    notebook.has("pipes", "1.0", LOOKS_ONCE, "tubes").run("import tubes")
    assert notebook.hint("tubes.f()") is None
    notebook.install("go-fast", "1.0", "", "fast")
    assert notebook.hint("tubes.f()") is None  # it is too old, as the error says
    notebook.install("go-fast", "1.2", "", "fast")
    for cell in ("tubes.f()", "tubes.g()", "tubes.h()"):
        assert notebook.hint(cell).startswith("go-fast 1.2 was installed while this kernel was running, and pipes 1.0")
    assert notebook.hint("tubes.i()") is notebook.hint("tubes.j()") is None


def test_an_editable_install_needs_a_restart(notebook):
    notebook.disk.install("my-tools", "0.1", files={"__editable__.my_tools-0.1.pth": "/src"})
    assert "my-tools 0.1 was installed after" in notebook.hint("import my_tools")


HAD = {"pipes": "1.0", "scikit-lean": "1.6", "python-slug": "8.0", "faiss-cpu": "1.9", "mine": "0.1.dev3"}
HAD |= {"nbenv-setup": "0.2.0", "nvidia-cublas-cu12": "12.8", "lightning-utils": "1.0"}


@pytest.mark.parametrize("cell", ["import sklean.tree", "from slug import a", "import faiss", "import tubes"])
def test_packages_that_an_earlier_run_had(notebook, cell):
    notebook.has("pipes", "1.0", "raise ImportError('Run pip install faiss-cpu')", "tubes")
    hint = notebook.ran(HAD, ["faiss", "utils"]).ran({"pipes": "1.0"}, []).hint(cell)
    wanted = {"scikit-lean==1.6", "python-slug==8.0", "faiss-cpu==1.9", "lightning-utils==1.0"}
    assert set(hint.split("`")[1].split()) == {"%pip", "install", *wanted}
    assert "Restart" not in hint
    assert hint.endswith("Install mine from where you got it.")
    assert notebook.hint("import utils") is notebook.hint("import never_had") is None


def test_of_a_whole_image_that_has_gone_only_what_was_imported(notebook):
    notebook.ran({f"gone{number}": "1.0" for number in range(40)}, ["gone7"])
    assert "`%pip install gone3==1.0 gone7==1.0`" in notebook.hint("import gone3")


def test_journals_that_hang_cost_only_their_evidence(notebook, monkeypatch):
    monkeypatch.setattr(earlier_runs, "_PAST_RUNS_SECONDS", 0.01)
    monkeypatch.setattr(earlier_runs, "journal", types.SimpleNamespace(find_runs=lambda folders: time.sleep(2) or {}))
    assert notebook.with_pair("from hub import cached").ran(WORKED).hint("import tubes").endswith("does not have.")


@pytest.mark.full
def test_real_old_releases_in_a_kernel_and_in_the_next(machine):
    """Each is the package of a well-known bug report, beside the newest of what it imports."""
    needs.interpreter("outdated")
    old = envs.ENVS / "outdated"

    def install(*patterns):
        for entry in (entry for pattern in patterns for entry in old.glob(pattern)):
            (shutil.copytree if entry.is_dir() else shutil.copy)(entry, machine.site / entry.name)

    install("[Ff]lask*", "chex*", "*tree*", "toolz*", "diffusers*")
    kernel = machine.with_variables(JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1").kernel()
    kernel.run("import nbenv; env = nbenv.setup('p', show=False)")
    for cell, asker, name in (
        ("import flask", "Flask 2.0.3", "`werkzeug.urls.url_quote`, which Werkzeug 3"),
        ("import chex", "chex 0.1.5", "which jax 0."),
        ("import diffusers", "diffusers 0.27.2", "which huggingface_hub "),
    ):
        hint = kernel.attempt(cell).text
        assert hint.startswith(f"nbenv: {asker} ")
        assert name in hint
    kernel.run("nbenv._session.current_session().record.close()")

    for entry in machine.site.glob("[Ff]lask*"):
        shutil.rmtree(entry)
    later = machine.kernel()
    later.run("import nbenv; env = nbenv.setup('p', show=False)")
    assert "`%pip install flask==2.0.3`" in later.attempt("import flask").text
    install("huggingface_hub*")
    later.run("import importlib; importlib.invalidate_caches()")
    assert '`%pip install "huggingface-hub' in later.attempt("import transformers").text
    later.run("import huggingface_hub")
    for entry in machine.site.glob("huggingface_hub*"):
        shutil.rmtree(entry)
    newest = next(Path(sysconfig.get_path("purelib")).glob("huggingface_hub-*"))
    for entry in (newest, newest.with_name("huggingface_hub")):
        shutil.copytree(entry, machine.site / entry.name, copy_function=shutil.copy).touch()
    assert "still has 0.20.3 loaded. Restart the kernel." in later.attempt("import transformers").text
