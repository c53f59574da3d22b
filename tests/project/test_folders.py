import os
import subprocess
import time
from pathlib import Path

import pytest

import nbenv


def setup(*arguments, **keywords):
    return nbenv.setup(*arguments, show=False, **keywords)


@pytest.mark.parametrize("name", ["mnist", "my project", "café", "手写数字", "course/week1", Path("course/week1")])
def test_folders_are_made_and_exported(here, name):
    paths = setup(name, model="small").paths
    project = here / name
    assert (paths.root, paths.project, paths.data, paths.logs) == (here, project, project / "data", project / "logs")
    assert paths.model == project / "model/small"
    assert all(
        folder.is_dir() and folder.is_absolute() for folder in (paths.data, paths.model, paths.logs, paths.scratch)
    )
    exported = [os.environ[f"NBENV_{role}_DIR"] for role in ("PROJECT", "DATA", "MODEL", "LOG")]
    assert exported == list(map(str, (project, paths.data, paths.model, paths.logs)))
    assert Path.cwd() == here


def test_the_project_is_the_root_when_unnamed_or_already_so_named(here):
    assert setup().paths.project == here
    assert setup("cwd").paths.project == here
    assert setup(f"{here.parent.name}/cwd").paths.project == here
    assert setup("other", root=here.parent / "other").paths.project == here.parent / "other/other"


def test_running_again_keeps_files_and_does_not_read_back_its_own_exports(here):
    first = setup("one").paths
    (first.model / "best.pt").write_text("weights")
    assert setup("one").paths == first
    assert setup("two").paths.scratch != first.scratch
    assert setup().paths.project == here
    assert (first.model / "best.pt").read_text() == "weights"


def test_the_root_comes_from_the_argument_then_the_variable(here):
    os.environ["NBENV_ROOT"] = "~/from variable"
    assert setup("p").paths.project == Path.home() / "from variable/p"
    assert setup("p", root="~/ml").paths.project == Path.home() / "ml/p"
    assert setup("p", root=Path("relative")).paths.project == here / "relative/p"


@pytest.mark.parametrize("argument", ["project", "model"])
@pytest.mark.parametrize(
    "name", ["", "  ", ".", "/abs", "C:\\abs", "~/x", "..", "a/../../b", "..\\b", "a\0b", "a\nb", "x" * 256]
)
def test_a_bad_name_makes_nothing(here, argument, name):
    with pytest.raises(ValueError, match=argument):
        setup(**{argument: name})
    assert list(here.iterdir()) == []


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"project": 3}, TypeError, "string or a Path"),
        ({"root": b"/tmp"}, TypeError, "string or a Path"),
        ({"root": "$NO_SUCH_VARIABLE/ml"}, ValueError, "Write the path out"),
        ({"root": ""}, ValueError, "not a path"),
        ({"root": "gs://bucket/ml"}, ValueError, "is a URL"),
        ({"framework": "tensorflow"}, ValueError, "'torch', 'pt', 'pytorch', 'jax', 'mlx' or None"),
        ({"accelerator": "gpus"}, ValueError, "'auto', 'fastest', 'gpu', 'tpu', 'cpu', 'cuda', 'mps' or 'xla'"),
        ({"drive": "yes"}, ValueError, "'auto', True or False"),
        ({"drive": 1}, TypeError, "'auto', True or False"),
        ({"show": ["html"]}, TypeError, "'widget', 'html', 'text'"),
        ({"drive": True}, nbenv.NbenvError, "needs Colab"),
    ],
)
def test_a_bad_argument_says_what_is_valid(here, keywords, error, words):
    with pytest.raises(error, match=words):
        nbenv.setup(**keywords)
    assert list(here.iterdir()) == []


def test_a_file_in_the_way(here, capsys):
    (here / "mnist").mkdir()
    (here / "mnist/data").write_text("mine")
    with pytest.raises(nbenv.NbenvError, match=r"data is a file.*root="):
        setup("mnist", root=here)
    env = setup("mnist")
    assert env.paths.persistent is False
    assert env.paths.model.is_dir()
    assert not env.paths.model.is_relative_to(here)
    assert "storage-temporary" in capsys.readouterr().err
    assert setup("mnist").paths == env.paths
    assert [path.name for path in (here / "mnist").iterdir()] == ["data"]
    assert (here / "mnist/data").read_text() == "mine"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("mount -t tmpfs -o ro none /disk", "Read-only"),
        ("mount -t tmpfs none /disk; mkdir -p /disk/p/model /disk/p/logs; mount -o remount,ro /disk", "read-only"),
        ("mount -t tmpfs -o size=64k,nr_inodes=3 none /disk", "is full"),
        ("mount -t tmpfs -o size=64k none /disk; cat /dev/zero > /disk/filler", "is full"),
    ],
)
def test_a_read_only_or_full_disk(machine, spoil, words):
    insisted, by_variable, persistent, problems = machine.with_files({"/disk": None}).run(f"""
        os.system({spoil!r})
        insisted = error_of(lambda: nbenv.setup("p", root="/disk"))
        os.chdir("/disk")
        env = nbenv.setup("p", show=False)
        (env.paths.model / "best.pt").write_text("weights")
        os.environ["NBENV_ROOT"] = "/disk"
        tell([insisted, error_of(lambda: nbenv.setup("p")), env.paths.persistent, [p.code for p in env.problems]])
    """)
    assert insisted.startswith("NbenvError")
    assert "/disk/p" in insisted
    assert words in insisted
    assert "NBENV_ROOT" in by_variable
    assert (persistent, problems) == (False, ["storage-temporary"])
    assert words in machine.last.stderr


def test_a_read_only_dataset_may_be_the_data_folder(machine):
    assert (
        machine.with_files({"/project/data": None}).run("""
        os.system("mount -t tmpfs -o ro none /project/data")
        tell(nbenv.setup(root="/project").paths.data)
    """)
        == "/project/data"
    )


def test_a_deleted_working_directory(machine):
    assert machine.with_files().run("""
        os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        env = nbenv.setup("p")
        tell([env.paths.persistent, env.paths.model.is_dir(), [p.code for p in env.problems]])
    """) == [False, True, ["storage-temporary"]]


def test_a_project_that_has_moved_says_where_it_was(machine):
    hinted = machine.run("""
        import re
        def hint(*name, **options):
            found = re.search("The last setup.. used (.*?)[.] What", str(nbenv.setup(*name, show=False, **options)))
            return found and Path(found[1]).name
        same, again, other = hint("shapes"), hint("shapes", model="cnn"), hint("digits")
        os.mkdir("repo"); os.chdir("repo")
        tell([same, again, other, hint("digits"), hint("digits"), hint(), hint(root="elsewhere")])
    """)
    assert hinted == [None, None, None, "digits", None, "digits", None]


def test_many_processes_start_at_once(machine):
    script = machine.script("""
        import time
        nbenv.setup
        time.sleep(max(0, float(sys.argv[1]) - time.time()))
        tell(vars(nbenv.setup("a/b/c/d", model="e/f", show=False).paths))
    """)
    command = machine.command(script, time.time() + 2)
    children = [
        subprocess.Popen(command, env=machine.full_environ(), cwd=machine.cwd, stdout=subprocess.PIPE) for _ in range(8)
    ]
    [output] = {child.communicate()[0] for child in children}
    assert b'"project": ' in output
    assert (machine.cwd / "a/b/c/d/model/e/f").is_dir()


def test_a_child_inherits_unless_it_asks_for_something_else(machine):
    child = machine.script("""
        os.chdir(os.environ["HOME"])
        calls = [{}, {}, {"project": "mnist"}, {"model": "big"}, {"project": "other"}, {"root": "."}, {}]
        tell([nbenv.setup(show=False, **keywords).paths.model for keywords in calls])
    """)
    models = machine.run(f"""
        import subprocess
        nbenv.setup("mnist", model="small", show=False)
        subprocess.run([sys.executable, {str(child)!r}], check=True)
    """)
    same, big = machine.cwd / "mnist/model/small", machine.cwd / "mnist/model/big"
    assert list(map(Path, models)) == [
        same,
        same,
        same,
        big,
        machine.home / "other/model",
        machine.home / "model",
        same,
    ]


def test_a_scratch_folder_that_someone_else_planted_is_not_used(machine):
    scratch = machine.with_files().run("""
        planted = Path(os.environ["TMPDIR"], "nbenv-0")
        planted.mkdir(); os.chown(planted, 1234, 1234)
        tell(nbenv.setup(show=False).paths.scratch)
    """)
    assert not Path(scratch).is_relative_to(machine.tmp)
