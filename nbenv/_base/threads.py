"""Runs calls that may never return.

They run on daemon threads, not in a pool: a thread stuck in a driver keeps a pool, and Python, from exiting.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from nbenv._base.log import log_failure

K = TypeVar("K")
T = TypeVar("T")

# Long enough for a GPU driver that has to wake up, short enough that a sick machine answers within five.
PROBE_SECONDS = 4.0
# Healthy calls finish sooner in a row on one thread. After this long, each gets a thread of its own.
_SHARED_THREAD_SECONDS = 0.03
_THREAD_NAME = "nbenv-probe"
_SPARE_SECONDS = 3.0  # longer than the run record's interval


class Cancelled(Exception):
    """Raised in a worker whose caller has stopped waiting for it."""


class _Worker(threading.Thread):
    def __init__(self, work: Callable[[], None], name: str, abandoned: threading.Event) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self.abandoned = abandoned


def abandonment() -> threading.Event:
    """Returns the event that is set once nobody waits for this thread's work any more."""
    thread = threading.current_thread()
    return thread.abandoned if isinstance(thread, _Worker) else threading.Event()


def stop_if_abandoned() -> None:
    """Raises Cancelled if nobody waits for this thread's work any more. Work under a deadline asks before it writes."""
    if abandonment().is_set():
        raise Cancelled


def sleep_unless_abandoned(seconds: float) -> None:
    if abandonment().wait(seconds):
        raise Cancelled


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def inner(self) -> Deadline:
        """A slightly earlier deadline, so that a nested round can still hand up what it has."""
        return Deadline(self.remaining - 0.15)


class SpareThread:
    """A thread that waits a little for more work, since starting one costs a good part of a round of readings."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_waiting = False
        self._next: Callable[[], None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        """Runs work on the waiting thread, or else on a new one. It never queues behind work that may be stuck."""
        with self._changed:
            if self._is_waiting and self._next is None:
                self._next = work
                self._changed.notify()
                return
        try:
            threading.Thread(target=self._serve, args=(work,), name=_THREAD_NAME, daemon=True).start()
        except RuntimeError:  # no threads to be had
            work()

    def _serve(self, work: Callable[[], None] | None) -> None:
        while work:
            work()
            with self._changed:
                if self._is_waiting:  # one is enough
                    return
                self._is_waiting = True
                self._changed.wait(_SPARE_SECONDS)
                work, self._next, self._is_waiting = self._next, None, False


def gather(
    calls: Mapping[K, Callable[[], T]], deadline: Deadline, spare: SpareThread | None = None
) -> tuple[dict[K, T], dict[K, BaseException]]:
    """Runs calls side by side. Returns their results and their errors, with TimeoutError for those still running."""
    waiting = deque(calls.items())
    outcomes: dict[K, tuple[bool, Any]] = {}
    finished = threading.Event()

    def work() -> None:
        while True:
            try:
                key, call = waiting.popleft()
            except IndexError:
                return
            try:
                outcomes[key] = True, call()
            except BaseException as error:
                outcomes[key] = False, error
            if len(outcomes) == len(calls):
                finished.set()

    if calls:
        start = spare.start if spare else _start
        start(work)
        if not finished.wait(min(_SHARED_THREAD_SECONDS, deadline.remaining)):
            for _ in range(len(waiting)):
                _start(work)
            finished.wait(deadline.remaining)

    results: dict[K, T] = {}
    errors: dict[K, BaseException] = {}
    for key in calls:
        succeeded, value = outcomes.get(key, (False, TimeoutError("it did not answer in time")))
        if succeeded:
            results[key] = value
        else:
            errors[key] = value
            log_failure(f"Reading {key}", value)
    return results, errors


def within(seconds: float, call: Callable[[], T], on_slow: Callable[[], None] | None = None) -> T:
    """Runs one call, and raises TimeoutError if it is too slow. `on_slow` runs if it takes over two seconds."""
    deadline = Deadline(seconds)
    running = Background(call)
    try:
        if on_slow and not running.wait(min(2.0, seconds / 2)):
            on_slow()
        if not running.wait(deadline.remaining):
            raise TimeoutError(f"it did not answer in {seconds:.2g} s")
    finally:
        running.abandon()
    return running.result()


class Background(Generic[T]):
    """One call, started at once on a daemon thread."""

    def __init__(self, call: Callable[[], T], name: str = _THREAD_NAME) -> None:
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._worker = _start(lambda: self._run(call), name)

    def wait(self, seconds: float) -> bool:
        return self._finished.wait(seconds)

    def join(self) -> None:
        """Waits for as long as the call takes."""
        while not self.wait(0.2):  # on Windows, a wait with no limit cannot be interrupted
            pass

    def outcome(self) -> T:
        """Waits for the call, and gives its `result()`."""
        self.join()
        return self.result()

    def abandon(self) -> None:
        """Has the call end at its next `stop_if_abandoned()`."""
        self._worker.abandoned.set()

    def result(self) -> T:
        """Returns what the finished call returned, or raises its error."""
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._result = call()
        except BaseException as error:
            self._error = error
        self._finished.set()


def _start(work: Callable[[], None], name: str = _THREAD_NAME) -> _Worker:
    worker = _Worker(work, name, threading.Event())
    try:
        worker.start()
    except RuntimeError:  # no threads to be had: Pyodide, or a process limit
        work()
    return worker


def in_parallel(work: Callable[[T], Iterable[T]], first: list[T], threads: int) -> None:
    """Does `work` on each of `first` with several threads, and raises the first error.

    `work` may return more to do. The caller works too, and is joined by as many threads as are useful and allowed.

    Not a pool, whose threads would keep Python alive on a hung mount.
    """
    tasks = deque(first)
    errors: list[BaseException] = []
    changed = threading.Condition()
    workers = 1

    def add_a_worker() -> None:
        nonlocal workers, threads
        try:
            _Worker(worker, "nbenv-files", abandonment()).start()
            workers += 1
        except RuntimeError:  # a limit on processes or on memory
            threads = workers

    def worker() -> None:
        nonlocal workers
        more: list[T] = []
        while True:
            with changed:
                tasks.extend(more)
                if errors or not tasks:
                    workers -= 1
                    changed.notify()
                    return
                task = tasks.popleft()
                if tasks and workers < threads:
                    add_a_worker()
            try:
                more = list(work(task))
            except BaseException as error:
                errors.append(error)

    worker()
    with changed:
        changed.wait_for(lambda: workers == 0)
    if errors:
        raise errors[0]
