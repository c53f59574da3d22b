"""An outermost loop while it runs, with the loops inside it: counts their iterations, and saves between two."""

import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._base.words import with_article
from nbenv._checkpoints import start_notice
from nbenv._checkpoints.loop.feeds import NoPosition
from nbenv._checkpoints.loop.level import Level, Position, where
from nbenv._checkpoints.loop.loop_files import Files
from nbenv._checkpoints.loop.loop_saver import LoopSaver
from nbenv._checkpoints.loop.progress_bar import ProgressBar
from nbenv._checkpoints.loop.run_identity import RunIdentity
from nbenv._checkpoints.loop.save_timer import Timer
from nbenv._checkpoints.loop.signals import Signals
from nbenv._checkpoints.loop.tracker import Tracker
from nbenv._checkpoints.loop.turns import Turn
from nbenv._checkpoints.loop.way_back import WayBack, no_position
from nbenv._checkpoints.loop.written_files import WRITES_WEIGHTS
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.registry import CurrentRegistry
from nbenv._checkpoints.resumer import Resumer
from nbenv._checkpoints.state.key_paths import SavedState
from nbenv._checkpoints.variables.frames import callers, is_users, package_of
from nbenv._checkpoints.variables.stack import Ahead

# "left" is a `break` that leads where the end does, and "refused" an error of nbenv's, which says all that is needed.
Ending = Literal["finished", "left", "left otherwise", "raised", "refused"]

_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn")
_HEARD = frozenset({"open", "os.rename", "sqlite3.connect", WRITES_WEIGHTS, *_STARTS_A_PROGRAM})
_LONG_WITHOUT_A_SAVE = 600.0  # seconds


class Run:
    """Is told by each loop's generator as that begins, as an iteration has ended, and as it ends."""

    def __init__(self, resumer: Resumer, base: Path, turn: Turn, files: Files, identity: RunIdentity) -> None:
        self.resumer, self.base, self._turn, self._files = resumer, base, turn, files
        self.levels: list[Level] = []
        self.known_readers: dict[object, bool] = {}
        self.thread, self.step = threading.get_ident(), 0
        self.needs_a_check = False  # something has happened that the end of this iteration must see to
        self._timer, self._progress = Timer(is_on_drive=resumer.folder.is_on_drive), ProgressBar()
        self._saver = LoopSaver(resumer, self._timer, self._note_a_written_save)
        self._tracker = Tracker(resumer, identity, self.levels, files, self._saver)
        self._signals = Signals(
            resumer.folder.current_registry,
            self._ask_for_a_check,
            lambda: self.levels[-1].pause,
            lambda: self._is_running(self.levels[0]) and self._program_started_at != self.step,
        )
        self._way_back: WayBack | None = None
        self._came_from: WayBack | None = None
        self._scored_step: int | None = None
        self._program_started_at: int | None = None  # a step. A signal ends that program too, and spoils its work
        self._has_written = self._another_rank_is_stopping = self._has_done_work = self._owes_a_save = False
        self._is_at_the_limit = False  # of an `unattended()` block, so the next save is the last
        self._was_refused = False  # the inner loop that was closed last

    # Beginning

    def wait_for_the_ranks(self) -> None:
        self._saver.gather("starting a loop")

    def clear_bar(self) -> None:
        self._progress.clear()

    def begin_outermost(self, level: Level, way_back: WayBack | None) -> Iterator[Any]:
        registry = self.resumer.registry
        self.levels.append(level)
        registry.runs.append(self)
        registry.hooks.add("post_run_cell", self._after_cell)
        _listen_once(self.resumer.folder.current_registry)
        self._saver.gather(f"resuming from step {way_back.saved.step}" if way_back else "starting afresh")
        self._way_back = way_back
        is_first = self.resumer.folder.path == self.base and not self._turn.pasts
        self._tracker.begin(way_back)
        if way_back:
            self.step = self._saver.saved_step = way_back.saved.step or 0
            self._scored_step = None if way_back.saved.metric is None else self.step
            notice = self._notice(way_back, level)
            with self.resumer.resuming(
                way_back.saved, way_back.loaded, notice, has_ended=self._has_ended(level, way_back)
            ):
                items = self._go_back(level, way_back)
            if edits := self._tracker.identity.edits:
                say(f"It goes on with the edit: {edits}.")
            if way_back.must_be_saved_anew:
                self._save(level, "perhaps an item", "left")
            elif edits and self._has_ended(level, way_back):  # or the next run would meet the same edit
                self._save(level, "perhaps an item", "left" if way_back.ending == "left" else "finished")
            elif len(way_back.positions) == 1 and not self._has_ended(level, way_back):
                self._progress.show(self.levels, self.step)
        else:
            self.resumer.start_afresh(
                is_loop=True,
                is_expected=not is_first,
                is_repeated=self._turn.repeats > 0,
                reason=self._tracker.identity.news,
            )
            if self._turn.repeats == 10:
                say(
                    "This loop is running for the eleventh time, and each time keeps checkpoints of its own. If a loop "
                    "goes around it, wrap that too, and they all share a few."
                )
            self._files.appended.start_afresh()
            items = self._open(level)
            self._tracker.prepare_to_save()
        self._signals.install()
        return items

    def begin_inner(self, level: Level) -> Iterator[Any]:
        outer = self.levels[-1]
        level.number, level.every = outer.inner_loops, outer.every if level.every is None else level.every
        outer.inner_loops += 1
        outer.has_inner_loops, outer.check_at = True, 0.0
        self.levels.append(level)
        self._tracker.begin_inner()
        if self._came_from:
            self._came_from.prepare(self.levels, self._tracker.variables)
        if self._way_back is None:
            return self._open(level)
        if level.number < self._way_back.positions[len(self.levels) - 1].number:
            with self._way_back.explaining():
                self._tracker.pass_over(self._way_back)
            return iter(())
        return self._go_back(level, self._way_back)

    def _open(self, level: Level) -> Iterator[Any]:
        self._tracker.mark_opening()
        items = level.feed.open()
        if self._owes_a_save and level.feed.total != 0 and self._is_due(level, time.monotonic()):
            self._save(level)
        self._begin_iteration(level, must_mark=len(self.levels) == 1 or level.every == 0)
        self._progress.show(self.levels, self._saver.saved_step)
        return items

    def _go_back(self, level: Level, way_back: WayBack) -> Iterator[Any]:
        """Brings a loop to its position. The innermost one has then arrived, and any other runs its iteration again."""
        position, tracker = way_back.positions[len(self.levels) - 1], self._tracker
        is_innermost, total = len(self.levels) == len(way_back.positions), level.feed.total
        is_an_inner_loader = is_innermost and level is not self.levels[0] and level.feed.kind == "DataLoader"
        if tracker.identity.edits and is_an_inner_loader and position.total != total:
            return self._begin_anew(level, way_back)
        has_ended = self._has_ended(level, way_back)
        self._came_from = way_back if way_back.has_more_to_give else None
        with way_back.explaining():
            is_renamed = position.name != level.options.name and level is not self.levels[0]
            if position.kind and (is_renamed or position.kind != level.feed.kind):
                raise NoPosition(
                    f"it was saved in a loop over {with_article(position.kind)}, with name={position.name!r}"
                )
            if level is self.levels[0] and position.kind:
                way_back.require_the_same_items(level)
            level.done = level.done_at_start = position.done
            level.metric = position.metric
            tracker.rewind_to_opening(way_back, position)
            items: Iterator[Any] = iter(())
            if has_ended and level.feed.kind != "stream":
                level.feed.pass_over(position.done, position.feed)
            else:
                items = way_back.reopen(level, position)
            if way_back.ending == "finished" and total is None:  # what a stream does at its end, it has done already
                items = chain(list(islice(items, 1)), items)
            tracker.restore(way_back, is_final=is_innermost)
            if level is not self.levels[0]:
                _require_the_same_items(level, position, has_sum=bool(position.noun and not tracker.identity.edits))
            if is_innermost:
                self._arrive()
            else:
                tracker.rewind(way_back, position.marks[0])
        level.reading.skip(level.done)
        self._begin_iteration(level, must_mark=not has_ended)
        return iter(()) if has_ended else items

    def _begin_anew(self, level: Level, way_back: WayBack) -> Iterator[Any]:
        """Has an inner loader whose batches have been edited begin again, since its old position means nothing."""
        say(
            f"This {self.levels[-2].noun} has other batches now, so it begins at its first one, with all else as saved."
        )
        with way_back.explaining():
            self._tracker.restore(way_back, is_final=True)
        self._arrive()
        return self._open(level)

    def _has_ended(self, level: Level, way_back: WayBack) -> bool:
        total = level.feed.total
        return way_back.ending == "left" or (
            bool(way_back.ending) and total is not None and total <= way_back.positions[0].done
        )

    def _arrive(self) -> None:
        self._way_back = None
        self._tracker.arrive()
        self._saver.gather("back at the checkpoint")
        for level in self.levels:
            level.step_at_start = -1
        if len(self.levels) > 1:
            self._progress.show(self.levels, self._saver.saved_step)

    def _notice(self, way_back: WayBack, level: Level) -> str:
        first, *inner = way_back.positions
        total = level.feed.total
        total = first.total if total is not None and total <= first.done and first.total else total
        has_ended = way_back.ending == "left" or total == first.done or (way_back.ending and total is None)
        places = [(level.noun, first.done + (not has_ended), total)]
        places += [(each.noun or "iteration", each.done + 1, each.total) for each in inner]
        return start_notice.loop_resumed(where(places), way_back.names, way_back.left_out, has_ended=bool(has_ended))

    def _begin_iteration(self, level: Level, *, must_mark: bool) -> None:
        level.inner_loops, level.step_at_start = 0, self.step
        self._tracker.mark_iteration(must=must_mark)
        level.began = time.monotonic()

    # Between two iterations

    def score(self, metric: float) -> None:
        if not self._way_back:  # on the way there, the checkpoint has the scores that were given
            self.levels[-1].metric, self.needs_a_check = metric, True
            self._tracker.must_mark |= len(self.levels) > 1

    def between(self, level: Level, now: float) -> None:
        """Ends an iteration after which something may be due, and saves if it is."""
        if not level.is_open:
            raise NbenvError("This loop has been closed, since its cell or the iteration around it has ended.")
        while self.levels[-1] is not level:  # an inner loop whose iterator was kept after a `break`
            self.close(self.levels[-1], "left otherwise")
        if self._way_back:
            raise no_position(
                self._way_back.saved.path,
                "it was saved inside an inner loop, which this iteration did not reach. If a loop lies between the "
                "two, wrap that too",
            )
        self._count_iteration(level)
        is_due = self._is_due(level, now)
        if level.done == level.feed.total:
            # The code after this loop may need its last temporaries, so the save waits for the next loop's turn.
            self._owes_a_save, level.marks, level.inner_loops = is_due, None, 0
            return
        has_saved = is_due and self._save(level)
        self._tracker.try_once(has_saved=has_saved)
        self._begin_iteration(level, must_mark=has_saved and (level.has_inner_loops or level.every == 0))

    def _count_iteration(self, level: Level) -> None:
        """Adds an iteration to the step, unless its inner loops have. It never shares a scored save's step."""
        self._has_done_work = True
        if not level.inner_loops or self.step in (level.step_at_start, self._scored_step):
            self.step += 1

    def _is_due(self, level: Level, now: float) -> bool:
        """Sees to what has happened since the last check, and returns whether a save is due and can be made."""
        self.needs_a_check = bool(self._signals.held or self._saver.ranks)
        if self._has_written:
            self._has_written = False
            self.resumer.registry.wait_for_saves()
        self._progress.show(self.levels, self._saver.saved_step)
        pause = level.pause or 0.0
        limit_at = now + self.resumer.registry.time_limit.left - self._timer.time_to_go_on(pause)
        self._is_at_the_limit = now >= limit_at
        due_at = min(self._timer.due_at(level.every, pause), self._timer.last_chance_at(pause), limit_at)
        level.check_at = min(due_at, self._progress.due_at, now + 1)
        is_wanted = now >= due_at or level.metric is not None or bool(self._signals.held)
        can_return = all(outer.marks is not None for outer in self.levels[:-1])
        if is_wanted and not can_return and now > due_at + _LONG_WITHOUT_A_SAVE and self.resumer.is_new_topic("gap"):
            say(f"This {self.levels[0].noun} is saved only as it ends, since {self._tracker.why_not_inside}.")
        if not self._saver.ranks:
            return is_wanted and can_return
        position = f"after iteration {'.'.join(str(each.done) for each in self.levels)}"
        answer = [is_wanted, can_return, level.metric, self._is_urgent(pause), self._is_at_the_limit]
        wants, cans, metrics, urgencies, limits = zip(*self._saver.gather(position, answer), strict=True)
        level.metric = next((metric for metric in metrics if metric is not None), None)
        self._another_rank_is_stopping, self._is_at_the_limit = any(urgencies), any(limits)
        return any(wants) and all(cans)

    def _is_urgent(self, pause: float) -> bool:
        return bool(self._signals.held) or time.monotonic() >= self._timer.last_chance_at(pause)

    def _save(self, level: Level, ahead: Ahead | None = None, ending: Ending | None = None) -> bool:
        """Returns False if the save has to wait, since a loss has yet to be given to `backward()`."""
        began, pause = time.monotonic(), level.pause or 0.0
        is_urgent = self._another_rank_is_stopping if self._saver.ranks else self._is_urgent(pause)
        is_urgent, limit = is_urgent or self._is_at_the_limit, self.resumer.registry.time_limit
        with limit.not_interrupting():
            self.resumer.registry.wait_for_saves()
            self._has_written = False
            if not self._tracker.save(self.step, ahead, ending, self._signals.stop_waiting, wait=is_urgent):
                return False
        self._files.appended.step, self._owes_a_save = self.step, False
        if ending:
            self._files.appended.forget_notes()
        else:
            self._timer.note_save(began, level.every, pause)
        if is_urgent and not ending:
            place = where([(each.noun, each.done + 1, each.feed.total) for each in self.levels])
            if (self._signals.held or self._is_at_the_limit) and not self._saver.has_failed:
                say(f"Saved. A rerun goes on at {place}.")
            self._signals.deliver_after_a_save()
            if self._is_at_the_limit:
                limit.end_the_block()
        return True

    # Ending

    def end(self, level: Level, ending: Ending) -> None:
        """Is called as a loop has run out of items or is left by `break`, while its frame is still in it."""
        if not level.is_open:
            return
        while self.levels[-1] is not level:
            self.close(self.levels[-1], "left otherwise")
        if ending == "left":
            level.feed.leave()
            self._count_iteration(level)
            level.done += 1
        if level is self.levels[0]:
            if self._way_back and ending == "finished":
                raise no_position(
                    self._way_back.saved.path, f"it is inside {level.noun} {level.done + 1}, which is gone"
                )
            if self._way_back is None and (self._has_done_work or level.done > level.done_at_start):
                if level.metric is None and self.step == self._scored_step:
                    self.step += 1
                self._save(level, "perhaps an item", ending)
            return
        can_return = all(outer.marks is not None for outer in self.levels[:-1])
        if ending == "finished" and level.metric is not None and all(self._saver.gather("at a score", can_return)):
            self._scored_step = self.step if self._save(level, "the end") else self._scored_step
        outer = self.levels[-2]
        if outer.metric is None:  # a score that could not be saved goes with the iteration around it
            outer.metric = level.metric
        self._tracker.mark_end()

    def close(self, level: Level, ending: Ending) -> None:
        """Closes a loop, and those inside it. It saves nothing, and may be called by a finalizer."""
        if not level.is_open or level not in self.levels:
            return
        while self.levels[-1] is not level:
            self.close(self.levels[-1], ending)
        level.is_open, level.check_at = False, 0.0
        if level is self.levels[0]:
            self._close_outermost(level, ending)
            return
        self.levels.pop()
        level.reading.release()
        self.levels[-1].began = time.monotonic()
        self._was_refused = ending == "refused"
        if ending in ("left otherwise", "raised", "refused"):  # a resume would pass over it, and so take another way
            self._tracker.give_up_marks("an inner loop has ended by an error, by `return`, or past its `else`")

    def close_those_left(self) -> None:
        """Closes the loops whose iterators have outlived their `for` statements."""
        if stale := next((level for level in self.levels if not self._is_running(level)), None):
            self.close(stale, "left otherwise")

    def _close_outermost(self, level: Level, ending: Ending) -> None:
        registry = self.resumer.registry
        registry.runs.remove(self)
        registry.hooks.remove("post_run_cell", self._after_cell)
        self._turn.is_over = ending not in ("raised", "refused") and not self._saver.has_failed
        if self._turn.is_over and self._has_done_work:
            self._turn.finished.add(self.resumer.folder.path)
        try:
            if self._saver.ranks and ending in ("raised", "refused"):
                self._saver.ranks.leave()
            registry.finish_save()
            if self._way_back is None and (self._has_done_work or level.done > level.done_at_start):
                self._progress.show(self.levels, self._saver.saved_step, is_last=True)
            if ending == "raised" and not self._was_refused and self._way_back is None:
                self._saver.tell_of_lost_work(self.step)
            with failing_alone("Noting what a loop has changed"):
                self._tracker.close(may_be_run_again=not self._turn.is_over or self._turn.execution is not None)
        finally:
            self.levels.clear()
            level.reading.release()
            self._saver.release_buffers()
            self._signals.deliver(may_raise=ending == "finished")

    def let_go_of_files(self) -> None:
        """Is called before Drive is unmounted, since a run on its way back reads a checkpoint as it goes."""
        for way_back in (self._way_back, self._came_from):
            if way_back and isinstance(way_back.loaded.state, SavedState):
                way_back.loaded.state.let_go_of_the_file()

    def leave_to_parent(self) -> None:
        """Gives a forked process the earlier handlers of signals, and no loop to end."""
        self._signals.remove()
        for level in self.levels:
            level.is_open = False

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Is called as this process opens or renames a file, or starts a program."""
        if threading.get_ident() != self.thread:
            return
        if event in _STARTS_A_PROGRAM:
            self._program_started_at = self.step
        elif not _is_our_own_doing(sys._getframe(2)):
            self._files.hear(event, arguments)

    def _is_running(self, level: Level) -> bool:
        statement = level.statements[-1]
        return statement.is_inside and any(frame is statement.frame for frame in callers(sys._getframe()))

    def _ask_for_a_check(self) -> None:
        self.needs_a_check = True

    def _note_a_written_save(self) -> None:
        self._has_written = self.needs_a_check = True

    def _after_cell(self, result: object) -> None:
        if self.levels and not self._is_running(self.levels[0]):
            self.close(self.levels[0], "left otherwise" if getattr(result, "success", False) else "raised")


def _require_the_same_items(level: Level, position: Position, *, has_sum: bool) -> None:
    """Raises NoPosition for an inner loop. A shorter list that is the same so far is one that it has added to."""
    total, noun = level.feed.total, level.noun
    is_short = total is not None and total < position.done
    is_same = not has_sum or position.items in (None, level.feed.checksum(position.done))
    if is_short and not (is_same and position.items is not None and isinstance(level.feed.iterable, list)):
        raise NoPosition(f"it has done {noun} {position.done:,}, and the loop now ends at {noun} {total:,}")
    if not is_same and isinstance(level.feed.iterable, range):
        raise NoPosition("the range starts or steps otherwise, or its last finished step was a short one")
    if not is_same:
        raise NoPosition(f"the {position.done:,} items that it had done are no longer the first ones, in that order")


def _is_our_own_doing(frame: FrameType) -> bool:
    """Whether nbenv, and not the user's code, has led to a call, as when a checkpoint is written."""
    for caller in callers(frame):
        if package_of(caller.f_globals) == "nbenv" and caller.f_code.co_name != "announce_and_write":
            return True
        if is_users(caller.f_globals):
            return False
    return False


@cache
def _listen_once(current_registry: CurrentRegistry) -> None:
    """Tells the open loops of each file that is opened and each program that is started. Python never drops a hook."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HEARD:
            for run in current_registry().runs:
                run.hear(event, arguments)

    sys.addaudithook(hear)
