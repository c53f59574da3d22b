"""What all the checkpoints of one process share. The Session owns it."""

from __future__ import annotations

import atexit
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from nbenv._base.threads import Background
from nbenv._checkpoints.time_limit import TimeLimit
from nbenv._machine.hosts.ipython_hooks import Hooks
from nbenv._project.store import Store
from nbenv._record.run_record import RunRecord

if TYPE_CHECKING:
    from nbenv._checkpoints.folder.manifest import Checkpoint
    from nbenv._checkpoints.folder.rotation import Lineage
    from nbenv._checkpoints.loop.edits import KnownObject

# A pickled or forked object must use the registry of the process that it ends up in, so it keeps this function.
CurrentRegistry = Callable[[], "Registry"]


class Training(Protocol):
    """A Trainer with our callback, while it runs."""

    def end(self) -> None: ...

    def leave_to_parent(self) -> None: ...


@dataclass
class TrainersView:
    """What `latest()` and the callback of the last Trainer know of each other, in one folder."""

    latest: Checkpoint | None = None  # as it was last given out
    refusal: str = ""  # why that Trainer cannot go on from there
    # The traits that the objects which it has trained there had before.
    as_new: WeakKeyDictionary[KnownObject, dict[str, Any]] = field(default_factory=WeakKeyDictionary)


class Registry:
    """The save that is being written, the loops that are running, and the Session's parts that they use."""

    def __init__(self, store: Store, record: RunRecord, hooks: Hooks) -> None:
        self.store, self.record, self.hooks = store, record, hooks
        self.runs: list[Any] = []  # the outermost loops that are open, the innermost last
        self.turns: dict[tuple[Path, str], list[Any]] = {}  # of the loops so far, by their folder and their label
        self.trained: deque[Any] = deque(maxlen=32)  # samples of the arrays that the last runs have left
        self.restored: dict[Path, Any] = {}  # by the folder of a run: what `restore()` has changed since its loop ran
        self.used_subsets: WeakSet[Any] = WeakSet()  # those of `random_split` whose rows a loop has relied on
        self.used_last: dict[Path, Path] = {}  # by that folder: where the last of them has saved
        self.failed_saves: dict[Path, Callable[[], None]] = {}  # for each loop whose last save failed, another try
        # By folder of checkpoints: the Trainer, and the last run's lineage with a weak reference to its owner.
        self.trainings: dict[Path, Training] = {}
        self.trainers: dict[Path, TrainersView] = {}
        self.last_lineages: dict[Path, tuple[Lineage, Callable[[], Any]]] = {}
        # By id: the objects that have been given to `env.checkpoints()`, and the lists and dicts among them.
        self.known_objects: WeakValueDictionary[int, KnownObject] = WeakValueDictionary()
        self.container_ids: set[int] = set()
        self.unattended_blocks = 0  # how many are open, one inside the other
        self.time_limit = TimeLimit()  # the earliest of theirs
        self.limit_reached = 0.0  # the longest that has ended a block, in seconds
        self.deleted_on_drive = 0  # bytes of old checkpoints
        self._said: set[str] = set()
        self._pending_save: Background[Callable[[], None]] | None = None

    def is_new_topic(self, topic: str) -> bool:
        """Whether something that is said only once in a process has yet to be said."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def save_in_background(self, write: Callable[[], Callable[[], None]]) -> None:
        """Starts a save, once the last has ended. What `write` returns is called by whoever waits for it."""
        self.wait_for_saves()
        self._pending_save = Background(write, "nbenv-save")
        atexit.register(self.finish_save)

    def wait_for_saves(self) -> None:
        """Waits for the checkpoint that is being written in the background, if any. Raises its error if it failed."""
        if save := self._pending_save:
            save.join()
            self._pending_save = None
            atexit.unregister(self.finish_save)
            save.result()()

    def save_what_failed(self, folder: Path | None = None) -> None:
        """Tries again to write the last save of a loop, or of each, if that has failed. Raises NbenvError."""
        for each in [each for each in self.failed_saves if folder in (None, each)]:
            self.failed_saves[each]()
            del self.failed_saves[each]

    def finish_save(self) -> None:
        """Waits for a save where no error can be raised. One that failed is printed, and raised by the next wait."""
        if save := self._pending_save:
            save.join()
            try:
                save.result()
            except Exception as error:
                print(f"nbenv: {error}", file=sys.stderr)
                atexit.unregister(self.finish_save)
            else:
                self.wait_for_saves()

    def leave_to_parent(self) -> None:
        """Has a forked process neither end its parent's loops nor wait for its parent's save."""
        for loop in (*self.runs, *self.trainings.values()):
            loop.leave_to_parent()
        atexit.unregister(self.finish_save)
