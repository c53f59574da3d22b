"""Whose a run was and how it ended, from journals that are written out by hand, and what SIGTERM still does."""

import errno
import os
import re
import signal
import sys
import time

import pytest

import nbenv
from nbenv._base.system import System
from nbenv._machine.facts import Ending, LastRun, Saved
from nbenv._machine.hosts import frontends, platforms
from nbenv._record import journal, owners
from nbenv._record.earlier_runs import read_earlier_runs
from nbenv._record.endings import ending_of
from nbenv._session import current_session
from tests.rig import needs
from tests.rig.facts import MadeFacts

GIB = 1 << 30
ELSEWHERE = "0a1b2c3d pid:[1]"
NOBODY = owners.Owner(None, None, None, None, 0, None)


def run_lines(*later, ago=5, **header):
    """A dead process's journal. It was in a cell, and `later` are the kind and the entry of more lines."""
    now = time.time() - ago
    header = {"format": 1, "started": now - 99, **owners.this_process(), "birth": "0", "ram_limit": 4 * GIB, **header}
    start = {"number": 2, "source": "train()", "started": now - 98, "ram": 4 * GIB}
    timed = [(kind, {**entry, "time": now + entry.get("time", 0)}) for kind, entry in later]
    return [("run", header), ("start", start), *timed]


def told(ending):
    return MadeFacts().with_fields(last_run=LastRun("id", {}, ending, ending)).problem("kernel-died")


@pytest.mark.parametrize(
    ("where", "variables", "ago", "how_else"),
    [
        ("the same number", {}, 1, "vanished"),
        ("the same node", {}, 1, "unknown"),
        ("another node", {"KUBERNETES_SERVICE_HOST": "set"}, 40, "unknown"),
        ("here", {}, 1, "killed"),
    ],
)
def test_a_container_that_was_killed_at_its_limit(monkeypatch, where, variables, ago, how_else):
    needs.linux()
    monkeypatch.setattr(os, "environ", variables)
    node = owners.this_process()["machine"].partition(" ")[0]
    header = {"the same number": {"init": "1"}, "the same node": {"machine": f"{node} pid:[1]"}, "here": {}}
    header = header.get(where, {"machine": ELSEWHERE})
    full, half = (
        ending_of(run_lines(("reading", {"ram": ram}), ago=ago, **header), machines_vanish=False)
        for ram in (3.99 * GIB, 2 * GIB)
    )
    assert (full.how, half.how) == ("out-of-memory", how_else)
    assert re.search("probably ran out of RAM in cell 2 .* at the limit, 4.0 of 4.0 GiB", told(full).message)


@pytest.mark.parametrize(("readings", "is_told"), [([], False), ([2 * GIB], False), ([3.5 * GIB], True)])
def test_ram_is_mentioned_only_near_the_limit_and_never_the_kernels_own(readings, is_told):
    lines = run_lines(*(("reading", {"ram": ram}) for ram in readings), machine=ELSEWHERE)
    assert ("of 4.0 GiB of RAM" in told(ending_of(lines, machines_vanish=True)).message) == is_told


@pytest.mark.parametrize(
    ("later", "how"),
    [
        ([], "ended"),
        ([("reading", {"time": 99})], "ended"),  # Drive is still uploading
        ([("flush", {"state": "done", "time": 1}), ("reading", {"time": 3})], "ended"),
        ([("flush", {"state": "done", "time": 1}), ("reading", {"time": 30})], "vanished"),
        ([("flush", {"state": "done", "time": 1}), ("save", {"step": 1, "time": 2})], "vanished"),
        ([("flush", {"state": "failed", "time": 1})], "vanished"),
    ],
)
def test_a_runtime_that_goes_just_after_a_flush_was_not_lost(later, how):
    lines = run_lines(("flush", {"state": "begun"}), *later, machine=ELSEWHERE, ago=999)
    assert ending_of(lines, machines_vanish=True).how == how


def test_a_kill_may_have_been_a_restart_where_sigterm_could_not_be_heard():
    deaf, hearing = (told(ending_of(run_lines(hears_sigterm=on), machines_vanish=False)) for on in (False, True))
    assert (deaf.severity, hearing.severity) == ("info", "warning")
    assert "may have been a restart" in deaf.message
    assert "restart" not in hearing.message


@pytest.mark.parametrize(
    ("header", "ago", "how"),
    [
        ({}, 200, "unknown"),
        ({}, 900, "vanished"),
        ({}, -9000, "vanished"),
        ({"job": "7", "job_ends": time.time() - 99}, 200, "vanished"),
        ({"job": "7", "job_ends": time.time() - 99}, 5, "unknown"),  # it has been given more time
        ({"heartbeat": None}, 9000, "unknown"),  # of an earlier release, whose scripts wrote nothing
    ],
)
def test_a_silent_script_on_another_node(header, ago, how):
    header = {"machine": ELSEWHERE, "script": "a.py", "heartbeat": True, **header}
    assert ending_of(run_lines(("reading", {}), ago=ago, **header), machines_vanish=False).how == how


def test_the_step_to_resume_from_is_the_disks_and_of_the_runs_own_folder(here):
    env = nbenv.setup("p", show=False)
    storage = env._project.storage._replace(checkpoint=Saved(env.paths.model / "checkpoint-7", 7))

    def fix(folder):
        death = Ending("vanished", 0, step=8, saved_in=str(folder))
        return MadeFacts().with_fields(storage=storage, last_run=LastRun("id", {}, death)).problem("kernel-died").fix

    assert "resume from step 7." in fix(env.paths.model)
    assert "step 7" not in fix(env.paths.model / "other")
    assert "had saved step 8." in fix(env.paths.model / "other")


@pytest.mark.parametrize(
    ("now", "then", "is_own"),
    [
        ({"notebook": "a"}, {"notebook": "a"}, True),
        ({"notebook": "a"}, {"notebook": "b"}, False),
        ({"notebook": "a"}, {"notebook": "renamed"}, True),
        ({"notebook": "remote"}, {"notebook": "also remote"}, False),
        ({"notebook": "a"}, {}, True),
        ({}, {"notebook": "a"}, False),
        ({"notebook": "a"}, {"script": "a.py"}, False),
        ({"script": "a.py", "job": "2"}, {"script": "a.py", "job": "1"}, True),
        ({"script": "a.py"}, {"script": "b.py"}, False),
        ({"script": "a.py", "task": "1"}, {"script": "a.py", "task": "2"}, False),
    ],
)
def test_whose_a_run_is(here, now, then, is_own):
    for name in "ab":
        (here / name).touch()
    assert NOBODY._replace(**now).has_run({**NOBODY._asdict(), **then}) == is_own


@pytest.mark.parametrize(
    ("then", "now", "saved_in", "is_own"),
    [
        # Each is a path, the file whose inode was read, and the id of the first cell.
        ("a a old", "a a retyped", "", True),
        ("a a old", "a a another", "ab", True),
        ("a b old", "a a new", "", False),  # renamed, and a new notebook has its name
        ("a a old", "a a new", "b", False),  # the same, and both before setup()
        ("a a old", "b b old", "b", True),
        ("a a old", "b b old", "ab", False),  # a copy
        ("gone b old", "b b new", "", False),  # a deleted notebook, whose inode is used again
        ("gone b old", "b b another", "b", True),
    ],
)
def test_whose_a_run_is_after_a_rename(here, then, now, saved_in, is_own):
    for name in "ab":
        (here / f"{name}.ipynb").write_text('"old"' if name in saved_in else "")

    def owner(path, file, cell):
        inode = str((here / f"{file}.ipynb").stat().st_ino)
        return NOBODY._replace(notebook=str(here / f"{path}.ipynb"), inode=inode, cell_id=cell)

    theirs, mine = owner(*then.split()), owner(*now.split())
    assert mine.has_run(theirs._asdict()) == is_own
    assert mine._replace(kernel="restarted").has_run(theirs._replace(kernel="restarted")._asdict())


def test_on_colab_a_notebook_with_a_new_name_is_told_without_taking_the_news_away(tmp_path):
    lines = run_lines(machine=ELSEWHERE, notebook="/Untitled0.ipynb")
    journal.path_of(tmp_path, "1").write_bytes(b"".join(journal.encode(*line) for line in lines))
    owner = NOBODY._replace(notebook="/train.ipynb")
    earlier = read_earlier_runs(journal.find_runs([tmp_path]), owner, platforms.COLAB, [])
    assert (earlier.last.death.notebook, earlier.dead) == ("Untitled0.ipynb", [])


UUID = "-0b1f6c1e-52a7-4c3b-9d0e-7a41c2f9be10"


@pytest.mark.parametrize(
    ("session", "notebook", "frontend"),
    [
        ("/w/a.ipynb", "/w/a.ipynb", "jupyter"),
        (f"/w/a{UUID}.ipynb", "/w/a.ipynb", "vscode"),
        (f"/w/a-jvsc{UUID}{UUID[1:]}.ipynb", "/w/a.ipynb", "vscode"),
        (UUID[1:], None, "jupyter"),
        ("/kaggle/working/__notebook_source__.ipynb", None, "jupyter"),
    ],
)
def test_the_notebook_behind_a_sessions_name(monkeypatch, session, notebook, frontend):
    shell = type("Shell", (), {"kernel": object(), "user_ns": {}})()
    monkeypatch.setattr(frontends, "current_shell", lambda: shell)
    monkeypatch.setenv("JPY_SESSION_NAME", session)
    assert frontends.current_notebook() == notebook
    assert frontends.detect_frontend(System(), shell, platforms.LOCAL).name == frontend


def test_a_mac_is_the_same_machine_on_another_network(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(owners, "_birth", lambda pid: "7")
    monkeypatch.setattr(owners, "_boot", owners._boot.__wrapped__)
    monkeypatch.setattr(System, "run", lambda *words: {"kern.bootsessionuuid": UUID[1:]}[words[-1]])
    monkeypatch.setattr("socket.gethostname", lambda: "mac.home")
    at_home = owners.this_process()
    monkeypatch.setattr("socket.gethostname", lambda: "dhcp-7.campus")
    assert owners.is_alive(at_home)


def test_a_volume_that_cannot_be_appended_to_gets_the_whole_journal(here, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ESPIPE, "Illegal seek")

    monkeypatch.setattr(journal, "open", refuse, raising=False)
    dead = journal.path_of(here / "p" / journal.FOLDER, "20260101-000000-0000000")
    dead.parent.mkdir(parents=True)
    dead.write_bytes(b"".join(journal.encode(*line) for line in run_lines()))
    env = nbenv.setup("p", show=False)
    watcher = current_session().record.cell_watcher
    watcher.start_cell(1, "x = 1")
    watcher.add_reading({"time": time.time()})
    watcher.end_cell("ok")
    watcher.start_cell(2, "y = 2")
    assert [(cell.source, cell.status) for cell in env.runs()[-1].cells] == [("x = 1", "ok"), ("y = 2", "running")]
    assert env.runs()[-1].readings
    assert "kernel-died" in str(env.problems)
    assert journal.read(dead)[-1][0] == "end"
    watcher.end_cell("ok")


def test_sigterm_does_what_it_did_and_is_named(machine):
    """Each case is a fork, which is a script of its own."""
    needs.linux()
    outcomes = machine.run("""
        import faulthandler, multiprocessing, signal, threading, time
        from nbenv._session import current_session
        def terminate(): os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)
        def set_up(**options): return nbenv.setup(sys.argv[0], show=False, **options)
        def stuck():
            env = set_up()
            while len(env.runs()[-1].readings) < 2: time.sleep(0.1)
            os.system(f"(sleep 0.3; kill {os.getpid()}) &"); sum(range(10**12))
        def handler_before(): signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); set_up(); terminate()
        def handler_after():
            set_up(); signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); set_up(record=False); terminate()
        def own_faulthandler():
            faulthandler.register(signal.SIGTERM, log := open("mine", "w")); set_up(); set_up(record=False)
            signal.raise_signal(signal.SIGTERM); os._exit(7 if os.path.getsize("mine") else 0)
        def worker():
            set_up(); child = multiprocessing.get_context("fork").Process(target=terminate)
            child.start(); child.join(); os._exit(-child.exitcode)
        def held_up():
            set_up(); current_session().record.note_signal("SIGUSR1"); signal.raise_signal(signal.SIGUSR1)
        def in_a_loop(number=signal.SIGTERM):
            for step in set_up().checkpoints({"a": []}).loop(range(9)): os.kill(os.getpid(), number)
        def usr1_in_a_loop(): in_a_loop(signal.SIGUSR1)
        def after_a_loop():
            for step in set_up().loop(range(2)): pass
            terminate()
        outcomes = {}
        for case in (stuck, handler_before, handler_after, own_faulthandler, worker, held_up, in_a_loop, usr1_in_a_loop, after_a_loop):
            sys.argv[0] = case.__name__
            if not (pid := os.fork()):
                case()
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            from nbenv._ui.runs import read_runs
            [run] = read_runs([Path(case.__name__, ".nbenv/runs")], machines_vanish=False)
            outcomes[case.__name__] = [status, run.explanation.partition("stopped by ")[2][:7], run.seconds > 1]
        tell(outcomes)
    """)
    assert outcomes.pop("stuck") == [-signal.SIGTERM, "SIGTERM", True]
    assert {name: outcome[:2] for name, outcome in outcomes.items()} == {
        **{name: [7, ""] for name in ("handler_before", "handler_after", "own_faulthandler")},
        "worker": [signal.SIGTERM, ""],
        **{name: [-signal.SIGUSR1, "SIGUSR1"] for name in ("held_up", "usr1_in_a_loop")},
        **{name: [-signal.SIGTERM, "SIGTERM"] for name in ("in_a_loop", "after_a_loop")},
    }
