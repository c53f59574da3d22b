"""Holds back Stop, SIGTERM and SIGUSR1 until the run is saved, and then lets them do what they would have done."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.words import duration
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.registry import CurrentRegistry

_NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_SHORT_ITERATION = 10.0  # seconds for which Stop will wait
_FIRST_ITERATION = 2.0  # the same, while it is not known how long an iteration takes
_MOMENT = 0.01


class Signals:
    """Handles the signals while a loop or a Trainer runs.

    `pause` says how long an iteration is expected to take. `is_running` says whether its work will be saved.
    If it `is_patient`, Stop waits however long that takes.
    """

    def __init__(
        self,
        current_registry: CurrentRegistry,
        on_signal: Callable[[], None],
        pause: Callable[[], float | None],
        is_running: Callable[[], bool],
        *,
        is_patient: bool = False,
    ) -> None:
        self.held: list[int] = []
        self._current_registry, self._is_patient = current_registry, is_patient
        self._on_signal, self._pause, self._is_running = on_signal, pause, is_running
        self._earlier: dict[int, Any] = {}
        self._patience: threading.Timer | None = None

    def install(self) -> None:
        """Sets the handlers.

        Only the main thread can have signals. A handler that C code has set could not be put back, so it stays.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _NUMBERS:
            earlier = signal.getsignal(number)
            if earlier not in (None, self._handle) and not (number == signal.SIGINT and earlier == signal.SIG_IGN):
                self._earlier[number] = earlier
                self._set(number, self._handle)

    def remove(self) -> None:
        """Puts the earlier handlers back, but for those that the user has replaced meanwhile."""
        self.stop_waiting()
        if threading.current_thread() is not threading.main_thread():
            return
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                self._set(number, earlier)

    def stop_waiting(self) -> None:
        """Calls off the time limit on Stop, since the save that it waited for has begun."""
        if self._patience:
            self._patience.cancel()

    def deliver(self, *, may_raise: bool = True) -> None:
        """Removes the handlers, and passes on the signals that were held.

        A finalizer would swallow what a handler raises, so without `may_raise` such a signal comes a moment later.
        """
        self.remove()
        self.held.sort()
        while self.held:
            number = self.held.pop()  # Stop is the last, so that its error does not keep SIGTERM back
            if may_raise or not callable(signal.getsignal(number)):
                signal.raise_signal(number)
            else:
                _send_later(number, _MOMENT)

    def deliver_after_a_save(self) -> None:
        """Passes on the signals that were waiting for this save, if any."""
        if self.held:
            self.deliver()
            self.install()  # the user's handler has let the run go on

    def _set(self, number: int, handler: Any) -> None:
        signal.signal(number, handler)
        if number == signal.SIGTERM and self._earlier[number] == signal.SIG_DFL:  # that has displaced the run record
            self._current_registry().record.go_on_listening()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._is_running():
            self._pass_on(number, frame)
        elif number != signal.SIGINT:
            self._hold(number)
        elif self._is_patient and number not in self.held:
            self._hold(number)
            length = f" A step takes about {duration(usual)}." if (usual := self._pause()) else ""
            _answer(f"Stopping once this step is saved.{length}")
        elif number in self.held or ((pause := self._pause()) or 0) > _SHORT_ITERATION:
            self.stop_waiting()
            self.held = [each for each in self.held if each != number]
            self._pass_on(number, frame)
        else:
            self._hold(number)
            self._patience = _send_later(number, _FIRST_ITERATION if pause is None else _SHORT_ITERATION)
            _answer("Stopping once this iteration is saved.")

    def _hold(self, number: int) -> None:
        if number not in self.held:
            self.held.append(number)
        if self._earlier[number] == signal.SIG_DFL:  # it will end the process, unless SIGKILL comes first
            self._current_registry().record.note_signal(signal.Signals(number).name)
        self._on_signal()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if callable(earlier := self._earlier[number]):
            earlier(number, frame)
        elif earlier == signal.SIG_DFL:
            signal.signal(number, earlier)
            signal.raise_signal(number)


def _answer(words: str) -> None:
    with failing_alone("Answering Stop"):  # the signal may have come in the middle of a print()
        say(f"{words} Press Stop again to stop at once.")


def was_held_back(stop: KeyboardInterrupt) -> bool:
    """Whether this is a press of Stop that waited for a save."""
    return any(frame.f_code is Signals.deliver.__code__ for frame, _ in traceback.walk_tb(stop.__traceback__))


def _send_later(number: int, seconds: float) -> threading.Timer:
    def send() -> None:
        if os.name == "nt":
            signal.raise_signal(number)
        else:  # to the main thread, which this wakes from a sleep
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    timer = threading.Timer(seconds, send)
    timer.daemon = True
    timer.start()
    return timer
