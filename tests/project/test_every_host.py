"""One first cell for every host: `chdir=`, `root=` by platform, `%run`, `cache=`, spaces, and what people type."""

import os
import re
import sys
from pathlib import Path

import pytest

import nbenv
from tests.rig import needs
from tests.rig.tree import write_files


def setup(*arguments, **keywords):
    return nbenv.setup(*arguments, show=False, **keywords)


@pytest.mark.parametrize("root", [None, "ml"])
def test_chdir_enters_the_project_and_never_nests(here, monkeypatch, root):
    monkeypatch.setattr(sys, "path", list(sys.path))
    base = here / (root or "")
    write_files(base, {"course/week1/my_utils.py": "answer = 42", "course/week1/src": None})
    first = setup("course/week1", root=root, chdir=True).paths
    assert Path.cwd() == first.project == base / "course/week1"
    assert __import__("my_utils").answer == 42
    del sys.modules["my_utils"]
    assert setup("course/week1", root=root, chdir=True).paths == first
    os.chdir("src")
    assert setup("course/week1", root=root).paths == first
    assert Path.cwd().name == "src"
    assert setup("other", root=root, chdir=True).paths.project == Path.cwd() == base / "other"
    assert [entry for entry in sys.path if entry.startswith(str(here))] == [str(base / "other")]
    os.chdir(here.parent / "house")
    assert setup("third").paths.project == Path.cwd() / "third"


def test_chdir_on_drive_in_a_kernel(colab):
    write_files(colab.my_drive, {"Colab Notebooks/mnist/utils.py": "answer = 42"})
    kernel = colab.kernel()
    for _ in range(2):
        kernel.run("import nbenv, os; env = nbenv.setup('mnist', chdir=True)\nimport utils; env.flush()")
        assert kernel.value("[utils.answer, os.getcwd()]") == [42, "/content/drive/MyDrive/Colab Notebooks/mnist"]


def test_a_root_for_each_platform(here):
    os.environ.update(SCRATCH=str(here / "scratch"), GROUP="lab")
    roots = {"colab": "/content/drive/MyDrive/ml", "slurm": "$SCRATCH/${GROUP}", "kaggle": "$UNSET", "default": "~/ml"}
    assert setup("p", root=roots).paths.project == Path.home() / "ml/p"
    assert setup("p", root={"colab": "/x"}).paths.project == here / "p"
    os.environ["SLURM_JOB_ID"] = "1"
    env = setup("p", root=roots)
    assert (env.platform, env.paths.project) == ("slurm", here / "scratch/lab/p")
    (here / "$GROUP").mkdir()
    assert setup("p", root="$GROUP").paths.project == here / "$GROUP/p"


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"root": {"collab": "/x"}}, ValueError, "'collab'. A key is 'kaggle'"),
        ({"root": {"colab": 3}}, TypeError, "root.'colab'. must be a string"),
        ({"root": "/scratch/$TYPO/ml"}, ValueError, r"\$TYPO, which is not set"),
        ({"cache": "drive"}, ValueError, "'project', 'scratch' or None"),
        ({"chdir": "yes"}, ValueError, "True or False"),
        ({"record": 0}, TypeError, "True or False"),
    ],
)
def test_bad_new_arguments(here, keywords, error, words):
    with pytest.raises(error, match=words):
        setup("p", **keywords)
    assert list(here.iterdir()) == []


def test_a_name_that_starts_with_mydrive_is_a_place_on_drive(colab):
    kernel = colab.kernel()
    for name in ("MyDrive/thesis", "drive/My Drive/thesis"):
        assert "Ready" in kernel.run(f"import nbenv; env = nbenv.setup({name!r})").text
        assert kernel.value("[env.paths.project, env.paths.persistent]") == ["/content/drive/MyDrive/thesis", True]
    assert "shortcut" in kernel.attempt("nbenv.setup('p', root='/content/drive/Shared with me/team')").error


def test_a_script_under_run_gets_its_notebooks_folders(either_stack):
    cwd, kernel = either_stack.cwd, either_stack.kernel()
    kernel.run("import nbenv; env = nbenv.setup('mnist', model='small'); (env.paths.model / 'a.pt').touch()")

    def model_under_run(arguments):
        (cwd / "train.py").write_text(f"import nbenv; print(nbenv.setup({arguments}show=False).paths.model)")
        cell = kernel.run("%run train.py")
        return Path(cell.stdout.strip()).relative_to(cwd).as_posix()

    assert model_under_run("") == model_under_run("'mnist', ") == "mnist/model/small"
    assert model_under_run("'other', ") == "other/model"
    assert model_under_run("") == "mnist/model/small"
    assert kernel.value("[run.ending for run in env.runs()]") == ["running"]
    write_files(cwd, {"model/old.pt": "", "mnist/model/old.pt": ""})  # files elsewhere do not draw the script away
    assert [model_under_run(""), model_under_run("'mnist', ")] == ["mnist/model/small"] * 2
    assert kernel.value("nbenv.setup('digits', show=False).paths.project.name") == "digits"


def test_caches_move_only_when_asked_and_never_against_the_user(here, capsys):
    names = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "KAGGLEHUB_CACHE", "JAX_COMPILATION_CACHE_DIR")
    for name in (*names, "HF_HOME", "HUGGINGFACE_HUB_CACHE"):
        os.environ.pop(name, None)
    os.environ["TORCH_HOME"] = "/mine"
    setup("p")
    assert os.environ.keys().isdisjoint(names)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "jax", raising=False)
        for where in ("project", "scratch"):
            paths = setup("p", cache=where).paths
            assert all(Path(os.environ[name]).is_relative_to(getattr(paths, where) / "cache") for name in names)
    assert (os.environ["TORCH_HOME"], os.environ.get("HF_HOME")) == ("/mine", None)
    assert "You have set TORCH_HOME" in capsys.readouterr().err


@pytest.mark.full
def test_the_real_libraries_follow_or_it_says_that_they_will_not(machine):
    needs.module("huggingface_hub")
    project = machine.cwd / "p/cache"
    assert machine.run("""
        import jax
        nbenv.setup("p", cache="project", show=False)
        import huggingface_hub.constants as hub, torch
        tell([hub.HF_HUB_CACHE, hub.HF_TOKEN_PATH, torch.hub.get_dir(), jax.config.jax_compilation_cache_dir])
    """) == [
        str(project / "huggingface/hub"),
        str(machine.home / ".cache/huggingface/token"),
        str(project / "torch/hub"),
        str(project / "jax"),
    ]
    assert machine.last.stderr == ""
    kernel = machine.kernel()
    cell = kernel.run("import huggingface_hub.constants, nbenv; nbenv.setup('p', cache='project')")
    assert cell.text.count("huggingface_hub is imported already") == 1
    assert f"Hugging Face · {machine.home / '.cache/huggingface/hub'} · " in kernel.widget_html(cell.widgets[0])


def test_a_cache_that_fills_another_disk_is_named(machine):
    before, after, reported = (
        machine.bare()
        .with_files({"/disk": None})
        .with_variables(XDG_CACHE_HOME="/disk")
        .run("""
        os.system("mount -t tmpfs -o size=200m none /disk; mkdir -p /disk/huggingface/hub")
        def low(found): return [p.message + " " + p.fix for p in found.problems if p.code == "disk-low"]
        os.system("fallocate -l 190MiB /disk/other")
        before = low(nbenv.setup("p"))
        os.rename("/disk/other", "/disk/huggingface/hub/blob")
        tell([before, low(nbenv.setup("p")), low(nbenv.report())])
    """)
    )
    assert before == []
    assert "cache='project'" in after[0]
    assert "HF_HUB_CACHE" in reported[0]
    assert "The Hugging Face cache in /disk/huggingface/hub takes 190 MiB" in after[0]


def test_an_unquoted_path_with_a_space_is_warned_of_and_the_mended_line_works(either_stack):
    needs.posix()
    kernel = either_stack.kernel()
    kernel.run("import nbenv; env = nbenv.setup('p', root='Colab Notebooks'); out = env.paths.model / 'x'; n = 'a b'")
    mended = kernel.run("!echo {env.paths.model}/run1").stderr.splitlines()[1].strip()
    assert mended == '!echo "{env.paths.model}"/run1'
    assert kernel.run(mended.replace("echo", "mkdir -p")).stderr == ""
    assert (either_stack.cwd / "Colab Notebooks/p/model/run1").is_dir()
    for line in (
        "!echo $out",
        "!echo --to={env.paths.data / 'a'}",
        "!echo $NBENV_DATA_DIR",
        "%%bash\necho ${NBENV_DATA_DIR}",
    ):
        assert re.search(r'needs quotes.*"[${].*"$', kernel.run(line).stderr.strip(), re.DOTALL), line
    for line in ("!echo \"{env.paths.model}/x\" '{out}'", "!echo {n} {env.paths.scratch} {out.name}", "x = f'{out}'"):
        assert kernel.run(line).stderr == "", line


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("env.data", "env.paths.data"),
        ("env.is_colab", 'env.platform == "colab"'),
        ("env.saving", "nbenv.saving()"),
        ("env.dashboard", "nbenv.dashboard()"),
        ("nbenv.doctor", "nbenv.report(probe=True)"),
    ],
)
def test_what_people_type(here, typed, meant):
    with pytest.raises(AttributeError, match=re.escape(f"Use `{meant}`")):
        eval(typed, {"env": setup(), "nbenv": nbenv})
