"""What fails leaves a trace, what is abandoned writes nothing, and a fork or the user's faulthandler is left alone."""

import json
import logging
import os
import threading

import pytest

import nbenv
from nbenv._base.threads import Deadline, gather, within
from nbenv._machine.hosts.ipython_hooks import Hooks
from nbenv._project.drive.google_drive import Drive
from nbenv._project.folders import make_folders
from nbenv._project.saving import swap
from nbenv._record import journal, owners, run_record
from nbenv._record.cell_watcher import CellWatcher
from tests.rig import needs
from tests.rig.tree import write_files

DEAD_SCRIPT = '["run",{"format":1,"started":1790000000.0,"script":"a.py","machine":%s,"pid":4194304,"birth":"7","open":[],"environment":{}}]\n'


def details(env):
    return env._mime_()[1]


def test_a_failed_hook_or_probe_leaves_its_traceback_in_the_log(caplog):
    caplog.set_level(logging.DEBUG, "nbenv")
    hooks, called = Hooks(), []
    hooks.add("post_run_cell", lambda result: 1 / 0)
    hooks.add("post_run_cell", called.append)
    hooks._after_cell("the next one")
    gather({"the GPUs": lambda: {}["key"]}, Deadline(30))
    assert called == ["the next one"]
    assert [(each.levelname, each.message, each.exc_info[0]) for each in caplog.records] == [
        ("DEBUG", "The post_run_cell hook failed.", ZeroDivisionError),
        ("DEBUG", "Reading the GPUs failed.", KeyError),
    ]


def test_the_panel_says_when_the_record_could_not_start(here, caplog):
    caplog.set_level(logging.DEBUG, "nbenv")
    write_files(here, {"p/.nbenv": "a file in the way"})
    assert "off, since it could not be started (Not a directory)" in details(nbenv.setup("p", show=False))
    assert "Starting the run record failed." in caplog.messages
    (here / "p/.nbenv").unlink()
    assert "Run record" not in details(nbenv.setup("p", show=False))
    assert "Run record" not in details(nbenv.setup("p", show=False, record=False))


class Gate:
    """Holds a call up until its caller has given up on it."""

    def __init__(self, call):
        self._call, self._open, self._thread = call, threading.Event(), None

    def __call__(self, *arguments, **options):
        self._thread = threading.current_thread()
        self._open.wait()
        return self._call(*arguments, **options)

    def let_it_finish(self):
        self._open.set()
        self._thread.join()


def test_a_death_that_was_read_too_late_is_told_by_the_next_setup(here, monkeypatch):
    needs.linux()
    machine = json.dumps(owners.this_process()["machine"])
    write_files(here, {"p/.nbenv/runs/20260921-141320-000abcd.jsonl": DEAD_SCRIPT % machine})
    with monkeypatch.context() as slow:
        slow.setattr(run_record, "_READ_SECONDS", 0.2)
        slow.setattr(journal, "find_runs", gate := Gate(journal.find_runs))
        env = nbenv.setup("p", show=False)
        assert env.problems == ()
        assert "did not answer in time" in details(env)
        gate.let_it_finish()
    assert [problem.code for problem in nbenv.setup("p", show=False).problems] == ["kernel-died"]


def test_folders_that_were_given_up_on_are_not_made_later(here, monkeypatch):
    monkeypatch.setattr(Drive, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr("nbenv._project.placement.make_folders", gate := Gate(make_folders))
    with pytest.raises(nbenv.NbenvError, match="cannot be reached"):
        nbenv.setup("p", root=here / "slow", show=False)
    gate.let_it_finish()
    assert not (here / "slow").exists()


@pytest.mark.parametrize("work", [swap.recover, swap.recover_and_clean, lambda top: swap.remove(top / "kept")])
def test_abandoned_work_moves_and_deletes_nothing(tmp_path, work):
    other = ".nbenv-save-00000000-1-abcd"
    write_files(tmp_path, {f"{other}/new/last/w": "new", f"{other}/old/last/w": "old", "kept/w": "x"})
    gate = Gate(work)
    with pytest.raises(TimeoutError):
        within(0.2, lambda: gate(tmp_path))
    gate.let_it_finish()
    assert sorted(os.listdir(tmp_path)) == [other, "kept"]
    work(tmp_path)
    assert sorted(os.listdir(tmp_path)) != [other, "kept"]


@pytest.mark.parametrize("users", [True, False])
def test_only_our_own_faulthandler_is_switched_off(machine, users):
    needs.posix()
    states = machine.run(f"""
        import faulthandler
        nbenv.setup(show=False)
        if {users}:
            faulthandler.enable()
        if not (pid := os.fork()):
            os._exit(faulthandler.is_enabled())
        in_fork, after_fork = os.waitpid(pid, 0)[1] != 0, faulthandler.is_enabled()
        nbenv.setup(show=False, record=False)
        tell([in_fork, after_fork, faulthandler.is_enabled()])
    """)
    assert states == [users, True, users]


def test_a_fork_writes_nothing_into_its_parents_journal(machine):
    needs.posix()
    kinds = machine.run("""
        from nbenv._session import current_session
        env = nbenv.setup(show=False)
        watcher = current_session().record.cell_watcher
        if not (pid := os.fork()):
            watcher.note_save(1)  # as a hook that the parent registered would
            sys.exit()
        os.waitpid(pid, 0)
        [file] = env.paths.project.glob(".nbenv/runs/*")
        tell([json.loads(line)[0] for line in file.read_text().splitlines()])
    """)
    assert set(kinds) <= {"run", "reading"}
    assert kinds.count("run") == 1


def test_a_sample_that_arrives_after_its_cell_is_dropped():
    class Sampler:
        instruments = None

        def read_essentials(self):
            watcher.end_cell("ok")

    watcher = CellWatcher(Sampler)
    watcher._thread = threading.current_thread()  # so that none is started
    watcher.start_cell(1, "x = 1")
    watcher._sample(watcher._cell)
    assert not watcher.timeline.points
    assert [cell["number"] for cell in watcher.cells] == [1]
