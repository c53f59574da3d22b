"""`env.unattended()`: ends a block in time, makes its work safe, and gives a Colab runtime back."""

import importlib
import math
import numbers
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import islice
from types import FrameType, TracebackType
from typing import Any

from nbenv._base.errors import NbenvError, causes, explain
from nbenv._base.log import failing_alone
from nbenv._base.system import System
from nbenv._base.words import duration
from nbenv._checkpoints.left_files import keep_left_files
from nbenv._checkpoints.loop.save_timer import read_seconds
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.program_watcher import ProgramWatcher
from nbenv._checkpoints.registry import CurrentRegistry
from nbenv._checkpoints.time_limit import LimitReached, TimeLimit, runtime_began, usual_limit
from nbenv._machine.devices.launchers import is_first
from nbenv._machine.facts import Platform, ProjectStorage
from nbenv._machine.hosts.frontends import COLAB, VSCODE, current_shell, detect_frontend, is_colab_shell
from nbenv._record.harmless_text import harmless_code, harmless_error

_MOST_CAUSES = 5
_COARSENESS = 0.01  # seconds, by which a file's time may lag behind the clock
_STOPPED = "You pressed Stop, so the runtime stays. Call env.flush() before you give it up."


class Unattended(AbstractContextManager[None]):
    """What `env.unattended()` returns. Of nested blocks, only the outermost acts."""

    def __init__(
        self, storage: ProjectStorage, wait: Any, limit: object, platform: Platform, current_registry: CurrentRegistry
    ) -> None:
        if isinstance(wait, bool) or not isinstance(wait, numbers.Real):
            raise TypeError(f"wait must be a number of seconds, not {type(wait).__name__}.")
        if not 0 <= float(wait) < math.inf:
            raise ValueError(f"wait must be 0 or more seconds, not {wait!r}.")
        seconds = read_seconds(limit, "limit")
        if seconds == 0:
            raise ValueError("limit must be more than 0. For no limit, give `math.inf`.")
        self._storage, self._wait = storage, float(wait)
        self._seconds = usual_limit(platform) if seconds is None else seconds
        self._platform, self._current_registry = platform, current_registry

    def __enter__(self) -> None:
        self._registry = registry = self._current_registry()
        self._outer_limit = registry.time_limit
        if self._seconds < self._outer_limit.seconds:
            self._begin_the_limit()
        registry.unattended_blocks += 1
        if registry.unattended_blocks > 1:
            return
        self._began = time.time() - _COARSENESS
        self._stop, self._programs = _StopWatcher(), ProgramWatcher()
        self._reason_to_stay = self._why_the_runtime_stays()
        if self._platform.is_colab and self._reason_to_stay:
            say(f"The runtime will not be given back when this block ends, since {self._reason_to_stay}.")
        elif self._platform.is_colab:
            say(f"When this block ends, the runtime will be given back after {self._wait:g} s.")

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        registry = self._registry
        if registry is not self._current_registry():  # a forked process, which leaves all this to its parent
            return False
        has_reached_its_limit = self._end_the_limit() and isinstance(error, LimitReached)
        if has_reached_its_limit:
            self._note_the_limit()
        registry.unattended_blocks -= 1
        if not registry.unattended_blocks:  # or there is more to do in the block around this one
            self._end(None if has_reached_its_limit else error)
        return has_reached_its_limit

    def _begin_the_limit(self) -> None:
        was_reached = self._seconds <= self._registry.limit_reached
        limit = TimeLimit(self._seconds, runtime_began(self._platform), was_reached=was_reached)
        self._registry.time_limit = limit
        when = f"is in {duration(limit.left)}" if limit.left > 0 else f"passed {duration(-limit.left)} ago"
        when = "an earlier block has reached" if was_reached else when
        say(f"This block ends at a limit of {duration(limit.seconds)} from the start of the runtime, which {when}.")
        limit.watch()

    def _end_the_limit(self) -> bool:
        """Returns whether this block has had one of its own, which was earlier than that of any block around it."""
        limit, self._registry.time_limit = self._registry.time_limit, self._outer_limit
        if limit is not self._outer_limit:
            limit.close()
        return limit is not self._outer_limit

    def _note_the_limit(self) -> None:
        self._registry.limit_reached = max(self._registry.limit_reached, self._seconds)
        with failing_alone("Recording how the block ended"):
            self._registry.record.note_limit()
        for training in list(self._registry.trainings.values()):  # Trainer tells no callback that it was ended
            training.end()
        how = (
            "Attach this version's output to the next one"
            if self._platform.name == "kaggle"
            else "Run it in a new runtime"
        )
        say(
            f"The block has reached its limit of {duration(self._seconds)}, and is not finished. {how} "
            "to go on from the last checkpoint. Any code below the block sees the work as far as it has got."
        )

    def _end(self, error: BaseException | None) -> None:
        is_interrupt = any(isinstance(each, KeyboardInterrupt) for each in islice(causes(error), _MOST_CAUSES))
        failed_program = self._programs.close()
        if self._stop.close() or is_interrupt:
            if self._platform.is_colab and not self._reason_to_stay:
                say(_STOPPED)
            return
        is_clean_exit = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        failure = None if is_clean_exit else error
        self._record(failure or failed_program, is_raised=failure is not None)
        try:
            self._finish(failure)
        except NbenvError as trouble:
            stays = " The runtime was not given back." if self._platform.is_colab else ""
            if failure is None:
                self._record(trouble, is_raised=True)
                raise NbenvError(f"{trouble}{stays}") from trouble.__cause__
            say(f"{trouble}{stays}")  # the block's own error goes on to the caller

    def __repr__(self) -> str:
        return "<env.unattended() does nothing by itself. Use it as `with env.unattended():`.>"

    def _record(self, failure: BaseException | None, *, is_raised: bool) -> None:
        with failing_alone("Recording how the block ended"):
            self._registry.record.note_failed_block(failure, is_raised=is_raised)
        if failure is not None and is_raised and is_first():
            with failing_alone("Logging the traceback"):
                file = self._storage.paths.logs / time.strftime("error-%Y%m%d-%H%M%S.log", time.gmtime())
                file.write_text(_harmless_traceback(failure), encoding="utf-8", errors="backslashreplace")

    def _finish(self, failure: BaseException | None) -> None:
        registry, storage = self._registry, self._storage
        registry.wait_for_saves()
        with suppress(NbenvError):  # the loop has raised it already, and the runtime then stays
            registry.save_what_failed()
        reason = self._reason_to_stay or self._why_the_runtime_stays() or self._what_is_not_on_drive()
        if reason := reason or keep_left_files(self._began, storage.paths, registry.store):
            if not self._reason_to_stay:
                say(f"The runtime stays, since {reason}.")
            if storage.drive and not _can_flush(self._platform):
                registry.store.sync(storage)
            else:
                registry.store.flush(storage, self._platform)
            return
        if failure is not None:  # the runtime may be gone before the cell can show it
            current_shell().showtraceback((type(failure), failure, failure.__traceback__))
        registry.store.logs.copy_soon()
        if not _count_down(self._wait):
            say(_STOPPED)
            return
        with registry.record.flushing(release=True):
            registry.store.flush(storage, self._platform, leave=_release)

    def _why_the_runtime_stays(self) -> str | None:
        """Gives a clause, unless the project is on Drive, and Drive can be flushed and the runtime given back."""
        registry = self._registry
        storage = registry.store.current(self._storage)
        if not self._platform.is_colab:
            return "this is not Colab"
        if storage.drive is None or storage.drive_fault or not storage.paths.persistent:
            return "the project is not on Google Drive"
        if not _can_flush(self._platform):
            return "Google Drive cannot be flushed from here"
        if not System().env("TBE_RUNTIME_ADDR"):
            return "Colab does not manage it"
        return None

    def _what_is_not_on_drive(self) -> str | None:
        """Gives a clause, unless the last save of each file and each run, in this block or before, lies on Drive."""
        store, paths = self._registry.store, self._storage.paths
        for place, has_arrived in list(store.last_saves.items()):
            if not has_arrived:
                return f"the last save to {place} failed"
            is_wanted = not (place.is_relative_to(paths.scratch) or place.is_relative_to(paths.logs))
            if is_wanted and not store.drive.locate(place) and place.exists():
                return f"what was saved to {place} is not on Google Drive"
        return None


class _StopWatcher:
    """Notices the Stop button even if its KeyboardInterrupt is caught, as `!python train.py` and some trainers do."""

    def __init__(self) -> None:
        self._was_pressed = False
        self._earlier: Callable[[int, FrameType | None], Any] | None = None
        earlier = signal.getsignal(signal.SIGINT)
        if callable(earlier) and current_shell() and threading.current_thread() is threading.main_thread():
            self._earlier = earlier
            signal.signal(signal.SIGINT, self._on_signal)

    def close(self) -> bool:
        """Puts the earlier handler back, and returns whether Stop was pressed."""
        if self._earlier and signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, self._earlier)
        return self._was_pressed

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_pressed = True
        if self._earlier:
            self._earlier(number, frame)


def _can_flush(platform: Platform) -> bool:
    """Whether this is the main thread of a cell that someone runs on a runtime that can flush Drive."""
    system, shell = System(), current_shell()
    is_in_a_cell = is_colab_shell(shell) and detect_frontend(system, shell, platform) in (COLAB, VSCODE)
    is_main = threading.current_thread() is threading.main_thread()
    return is_in_a_cell and is_main and not system.exists("/var/colab/mp")


def _count_down(seconds: float) -> bool:
    """Shows the seconds that are left, on one line. Returns False if Stop was pressed."""
    end = time.monotonic() + seconds
    try:
        while (left := end - time.monotonic()) > 0:
            line = f"nbenv: Giving the runtime back in {math.ceil(left)} s. Press Stop to keep it. "
            print(f"\r{line}", end="", flush=True)
            time.sleep(min(left, 1.0))
    except KeyboardInterrupt:
        return False
    finally:
        if seconds:
            print(flush=True)
    return True


def _release() -> None:
    say("Everything is on Google Drive. Giving the runtime back.")
    try:
        importlib.import_module("google.colab.runtime").unassign()
    except Exception as error:
        raise NbenvError(
            f"Google Drive was flushed, but Colab did not take the runtime ({explain(error)}). "
            "Choose Runtime > Disconnect and delete runtime."
        ) from error


def _harmless_traceback(error: BaseException) -> str:
    """Writes a traceback as Python does, less what may be a secret, since logs are kept and shared."""
    parts = []
    for each in reversed([*islice(causes(error), _MOST_CAUSES)]):
        lines = ["Traceback (most recent call last):"]
        for frame in traceback.extract_tb(each.__traceback__):
            lines += [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}']
            lines += [f"    {harmless_code(frame.line)}"] if frame.line else []
        parts.append("\n".join([*lines, harmless_error(each, whole=True), ""]))
    return "\nThat led to this error:\n\n".join(parts)
