"""The log copier's rule, on a plain folder that stands for Drive. test_on_drive.py has it on a real mount."""

import errno
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nbenv._project.drive.google_drive import Drive
from nbenv._project.logs import local_logs, log_copy
from nbenv._project.logs.log_copy import JournalCopy, LogCopy
from nbenv._project.logs.log_restore import restore
from tests.rig.tree import write_files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Colab's Drive is mounted only on Linux")

NAMES = st.sampled_from(["a.log", "a.log.1", "b.csv", "sub/a.log"])


class Runtime:
    def __init__(self, top, name="20260101-000000-aaaaaa"):
        self.logs, self.mount_point = top / name, top / "drive"
        self.project = self.mount_point / "MyDrive/p"
        self.copies = self.project / "logs" / name
        write_files(top, {f"{name}/{local_logs.MARKER}": f"{name}\n'MyDrive/p'\n", "drive/MyDrive": None})
        self.drive = Drive()
        self.drive.mounted_at = lambda: self.mount_point

    def copier(self):
        """Each is as new as another process's."""
        return LogCopy(self.logs, self.project, self.mount_point, self.drive)

    def sync(self, verify=False):
        self.copier().copy_changed(verify=verify)

    def write(self, name, text, mode="a"):
        (self.logs / name).parent.mkdir(exist_ok=True)
        with (self.logs / name).open(mode) as file:
            file.write(text)


def contents(folder, hidden=False):
    files = (path for path in folder.rglob("*") if path.is_file() and (hidden or not path.name.startswith(".")))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.fixture
def runtime(tmp_path):
    return Runtime(tmp_path)


@contextmanager
def room_for(count):
    """Drive takes so many more bytes, and is then full."""
    transfer, left = log_copy._transfer, [count]

    def limited(reader, writer, size, checksum):
        if writer and size > left[0]:
            transfer(reader, writer, left[0], checksum)
            writer.flush()
            raise OSError(errno.ENOSPC, "No space left on device")
        left[0] -= size if writer else 0
        return transfer(reader, writer, size, checksum)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_copy, "_transfer", limited)
        yield


def sync_and_die(runtime, moment):
    """A real SIGKILL, before the copier's nth change to a file. Each write is one byte short of a line."""
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] in (0, signal.SIGKILL)
        return
    try:
        calls, log_copy._CHUNK = itertools.count(), 5

        def watch_calls(frame, event, function):
            if event == "c_call" and function.__name__ in ("rename", "replace", "write", "truncate", "unlink"):
                if next(calls) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
            elif event == "c_return" and function.__name__ == "write":
                function.__self__.flush()

        sys.setprofile(watch_calls)
        runtime.sync()
        os._exit(0)
    finally:
        os._exit(1)


class Copying(RuleBasedStateMachine):
    """Every line that is logged is unique, so a lost or doubled byte shows."""

    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.runtime = Runtime(self.top)
        self.numbers = itertools.count()
        self.logged, self.reached = set(), []

    def teardown(self):
        try:
            self.sync(verify=False)
            self.nothing_is_lost_or_doubled()
        finally:
            shutil.rmtree(self.top)

    @rule(name=NAMES, count=st.integers(0, 3), mode=st.sampled_from("aaw"))
    def append_or_rewrite(self, name, count, mode):
        self.runtime.write(name, "".join(f"{next(self.numbers):05}\n" for _ in range(count)), mode)
        self.logged.add((self.runtime.logs / name).read_text())

    @rule(name=NAMES, count=st.integers(1, 3))
    def replace_atomically(self, name, count):
        self.append_or_rewrite("new", count, "w")
        self.rename("new", name)

    @rule(old=NAMES, new=NAMES)
    def rename(self, old, new):
        (self.runtime.logs / new).parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            os.replace(self.runtime.logs / old, self.runtime.logs / new)

    @rule()
    def rotate(self):
        self.rename("a.log.1", "a.log.2")
        self.rename("a.log", "a.log.1")
        self.append_or_rewrite("a.log", 1, "w")

    @rule(name=NAMES)
    def delete(self, name):
        (self.runtime.logs / name).unlink(missing_ok=True)

    @rule(verify=st.booleans())
    def sync(self, verify):
        self.runtime.sync(verify)
        self.each_copy_equals_its_log()

    @rule()
    def two_copiers(self):
        threads = [threading.Thread(target=self.runtime.sync) for _ in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        self.each_copy_equals_its_log()

    @rule(moment=st.integers(0, 14))
    def kill(self, moment):
        sync_and_die(self.runtime, moment)

    @rule(room=st.integers(0, 20))
    def full_disk(self, room):
        before = set(contents(self.runtime.copies, hidden=True).values())
        try:
            with room_for(room):
                self.runtime.sync()
        except OSError as error:
            assert error.errno == errno.ENOSPC
            assert set(contents(self.runtime.copies, hidden=True).values()) <= before | self.logged, "half a copy"
        else:
            self.each_copy_equals_its_log()

    def each_copy_equals_its_log(self):
        assert contents(self.runtime.logs).items() <= contents(self.runtime.copies).items()

    @invariant()
    def nothing_is_lost_or_doubled(self):
        copies = list(contents(self.runtime.copies).values())
        assert all(any(copy.startswith(earlier) for copy in copies) for earlier in self.reached), "lost"
        assert all(any(log.startswith(copy) for log in self.logged) for copy in copies), "mixed"
        lines = Counter(line for copy in copies for line in copy.splitlines(keepends=True) if line.endswith("\n"))
        assert max(lines.values(), default=1) == 1, "doubled"
        self.reached = copies


@pytest.mark.spawns
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("settling", [log_copy._SETTLING_NS, -1], ids=["fresh logs", "logs whose times are trusted"])
def test_no_byte_that_reached_drive_is_lost_or_doubled(settling, monkeypatch):
    monkeypatch.setattr(log_copy, "_SETTLING_NS", settling)
    if settling < 0:  # then each write needs a time of its own
        write, clock = Runtime.write, itertools.count(1)

        def write_later(runtime, name, text, mode="a"):
            write(runtime, name, text, mode)
            if text or mode == "w":
                os.utime(runtime.logs / name, (0, next(clock)))

        monkeypatch.setattr(Runtime, "write", write_later)
    run_state_machine_as_test(Copying, settings=settings(max_examples=30, stateful_step_count=40))


def test_a_log_that_starts_again_is_kept_whatever_its_length(runtime):
    for text in ("run 1", "run 2", "run 3, longer", "run", ""):
        runtime.write("a.csv", text, "w")
        runtime.sync()
    earlier = {f"a.csv.earlier-{n}": text for n, text in enumerate(("run 1", "run 2", "run 3, longer", "run"), 1)}
    assert contents(runtime.copies) == {"a.csv": "", **earlier}


def test_logs_that_start_alike_keep_their_own_copies(runtime):
    runtime.write("a.csv", "step\n1\n")
    runtime.write("run1/config", "same")
    os.utime(runtime.logs / "run1/config", (1, 1))
    runtime.sync()
    (runtime.logs / "a.csv").rename(runtime.logs / "b.csv")
    runtime.write("a.csv", "step\n")
    (runtime.logs / "run1").rename(runtime.logs / "run2")
    runtime.write("run2/config", "same", "w")  # as when a new file gets a deleted one's inode
    runtime.sync()
    expected = {"a.csv": "step\n", "b.csv": "step\n1\n", "run1/config": "same", "run2/config": "same"}
    assert contents(runtime.copies) == expected


def test_a_log_that_is_replaced_during_a_copy_is_copied_whole(runtime, monkeypatch):
    write_files(runtime.logs, {"first": "1", "history": "[1, 2]", "../next": "[1, 2, 3]"})
    make = LogCopy.make_on_drive

    def meanwhile(copier, folder):
        with suppress(FileNotFoundError):
            os.replace(runtime.logs.parent / "next", runtime.logs / "history")
        make(copier, folder)

    monkeypatch.setattr(LogCopy, "make_on_drive", meanwhile)
    for _ in range(2):
        runtime.sync()
        assert contents(runtime.copies) == {"first": "1", "history": "[1, 2, 3]"}


def test_only_another_projects_own_folder_is_left_out(runtime, monkeypatch):
    monkeypatch.setattr(local_logs, "LOCAL_LOGS", runtime.logs.parent)
    nested = f"{runtime.logs.name}/week1"
    (local_logs.claim(nested, Path("/content/drive/MyDrive", nested), local_logs.System()) / "theirs").write_text("x")
    shutil.copytree(runtime.logs / "week1", runtime.logs / "copied")
    write_files(runtime.logs, {"file": "mine", ".nbenv-save-1-2-3/new/half": "x"})
    for name, target in {"through a file": "file/x", "far": "/etc/passwd/x", "loop": "loop", "gone": "/gone"}.items():
        (runtime.logs / name).symlink_to(target)
    runtime.sync()
    assert contents(runtime.copies) == {"file": "mine", "copied/theirs": "x"}


def test_a_journal_is_extended_or_replaced(runtime):
    copy, inodes = JournalCopy(runtime.logs, runtime.project / "runs", runtime.mount_point, runtime.drive), []
    for text in ("1\n", "1\n2\n", "2\n"):
        runtime.write("run.jsonl", text, "w")
        copy.copy_changed()
        assert contents(runtime.project, hidden=True) == {"runs/run.jsonl": text}
        inodes.append((runtime.project / "runs/run.jsonl").stat().st_ino)
    assert inodes[0] == inodes[1] != inodes[2]


def test_restoring_brings_the_last_runtimes_logs_and_overwrites_nothing(tmp_path):
    old, last, new = (Runtime(tmp_path, f"2026010{day}-000000-aaaaaa") for day in (1, 2, 4))
    assert restore(old.copier()) == []
    assert not old.project.exists()
    write_files(old.copies, {"other.csv": "of another run"})
    write_files(last.copies, {"a.csv": "1\n", "a.csv.earlier-1": "0\n", "tb/events": "e", "mine": "theirs"})
    write_files(last.project / "logs", {"20260103-000000-aaaaaa/.nbenv-copy-77": "half", "notes/x": "x"})
    before = contents(last.copies)
    new.write("mine", "mine")
    assert restore(new.copier()) == [last.copies / "mine"]
    new.write("a.csv", "2\n")
    assert restore(new.copier()) == []
    new.sync()
    assert contents(new.logs) == contents(new.copies) == {"a.csv": "1\n2\n", "tb/events": "e", "mine": "mine"}
    assert contents(last.copies) == before


def test_a_runtime_that_ends_before_it_has_copied_everything_again_breaks_no_curve(tmp_path):
    first, second, third = (Runtime(tmp_path, f"2026010{day}-000000-aaaaaa") for day in (1, 2, 3))
    write_files(first.copies, {"small": "1", "large": "x" * 100})
    restore(second.copier())
    second.write("small", "2")
    with room_for(10), pytest.raises(OSError, match="No space"):
        second.sync()
    restore(third.copier())
    assert contents(third.logs) == {"small": "12", "large": "x" * 100}
