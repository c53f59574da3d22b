"""Runs a loop and those inside it: counts their iterations, saves between two, and finds the position again."""

import time
from collections.abc import Callable, Sized
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._checkpoints.loop import frames
from nbenv._checkpoints.loop.carried_state import Feeds
from nbenv._checkpoints.loop.feeds import Indexed, NoPosition, Start
from nbenv._checkpoints.loop.level import END, Level
from nbenv._checkpoints.loop.loop_saver import Keeper
from nbenv._checkpoints.loop.object_settings import contents
from nbenv._checkpoints.loop.progress_bar import ProgressBar
from nbenv._checkpoints.loop.save_timer import Timer
from nbenv._checkpoints.loop.signals import Signals
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.resumer import Resumer

How = Literal["finished", "left", "raised"]

# To be saved inside, an iteration must note the generators as it begins. That takes about a millisecond, so it is done
# only after a slow one, in a loop that has had an inner loop, and in an outermost loop short enough to be of epochs.
_SLOW_ITERATION = 0.1
_MOST_EPOCHS = 200
# The state is put back after this many of the inner loops that a resume skips, for the code that follows each.
_PUT_BACK_AFTER = 3
_NEW_RUN = "For a new run, call `checkpoints.start_over()`, or give env.checkpoints() another `config=` or `folder=`."


class Target(NamedTuple):
    """The position that the loops are on their way back to."""

    checkpoint: Path
    position: dict[str, Any]


class History:
    """What the outermost loops of a run hand on to one another."""

    def __init__(self, step: int = 0, finished: dict[str, Any] | None = None) -> None:
        self.step = step
        self.finished = dict(finished or {})  # the record of each loop that the run has left behind, by name
        self.saved_names: set[str] = set()  # of the loops that the newest checkpoint knows
        self.last_positions: dict[str, Any] | None = None  # those of a loop that has finished, for a later save()


class Nest:
    """An outermost loop while it runs, with the loops that are open inside it."""

    def __init__(self, resumer: Resumer, outermost: Level, on_end: Callable[[Level, How], None]) -> None:
        self._resumer, self._on_end = resumer, on_end
        self.history = History()
        self.keeper = Keeper(resumer, self._note_a_written_save)
        self.levels: list[Level] = []
        self.scored_step: int | None = None
        self._target: Target | None = None
        self._needs_a_check = False  # something has happened that the end of the next iteration must see to
        self._another_rank_is_stopping = self._has_written = False
        self._timer, self._progress = Timer(), ProgressBar()
        self._signals = Signals(
            resumer.folder.current_registry,
            self._ask_for_a_check,
            lambda: self.levels[-1].pause,
            lambda: bool(self.levels),
        )
        self._last_chance = time.monotonic()
        self._feeds = Feeds(self.keeper, {})
        self._open(outermost)

    def score(self, metric: float) -> None:
        if not self._target:  # on the way there, the checkpoint has the scores that were given
            self.levels[-1].metric = metric

    # Starting

    def begin_outermost(self, target: Target | None) -> Any:
        registry, folder = self._resumer.registry, self._resumer.folder.path
        if registry.open_loops.setdefault(folder, self) is not self:
            raise NbenvError(f"Another env.checkpoints() is looping in {folder}. Use that one for the inner loop too.")
        registry.hooks.add("post_run_cell", self._after_cell)
        self._target = target
        if target:
            self._feeds = Feeds(self.keeper, target.position["carried"])
        self._resumer.mark_used()
        level = self.levels[0]
        item = self._start(level)
        level.may_have_inner_loops = isinstance(level.feed, Indexed) and (level.total or 0) <= _MOST_EPOCHS
        if item is END:
            if target:
                more = "" if level.name else " If this is another loop, give it a `name=`."
                done = "1 iteration" if level.index == 1 else f"{level.index:,} iterations"
                say(f"Nothing is left to do: {level.label} has done its {done}.{more}")
            return self._finish(level)
        self._signals.install()
        return item

    def skip_outermost(self, checkpoint: Path, record: dict[str, Any], later: str) -> Any:
        """Passes over a loop that had ended before the checkpoint's own began."""
        level = self.levels[0]
        if record["place"]:
            self._target = Target(checkpoint, {"path": [record["place"]]})
            if self._fetch_first(level, record["place"]) is not END:
                raise no_position(checkpoint, f"{level.label} has more to do, but the run has gone on to {later!r}")
            self._target = None
        self.keeper.put_back_generators(record["generators"])
        say(f"Nothing is left to do in {level.label}.")
        level.is_exhausted = True
        self.close(level, "finished")
        return END

    def begin_inner(self, level: Level) -> Any:
        outer = self.levels[-1]
        level.number, level.every = outer.inner_loops, outer.every if level.every is None else level.every
        outer.inner_loops += 1
        outer.may_have_inner_loops = True
        if outer.mark is None and self._resumer.is_new_topic("unmarked"):
            say("This iteration cannot be saved before it ends, being the first of many quick ones with a loop.")
        if level.number == 1:
            outer.second_began = time.monotonic()
        self._open(level)
        if self._target and level.number < (wanted := self._target.position["path"][len(self.levels) - 1]["number"]):
            self._skip_inner(level, self._target, wanted - level.number)
            return END
        item = self._start(level)
        return self._finish(level) if item is END else item

    def _open(self, level: Level) -> None:
        level.is_open = True
        self.levels.append(level)
        with suppress(TypeError):  # as from a DataLoader over a stream
            level.total = len(level.iterable) if isinstance(level.iterable, Sized) else None

    def _skip_inner(self, level: Level, target: Target, still_to_come: int) -> None:
        self._feeds.choose(self.levels)
        self.levels.pop()
        level.is_exhausted = True
        level.let_go()
        if still_to_come <= _PUT_BACK_AFTER:
            self.keeper.put_back_all(target.checkpoint, target.position)
        if still_to_come == 1:
            after = self.levels[-1].after_inner = target.position["path"][len(self.levels) - 1]["after_inner"]
            if after:
                self.keeper.put_back_generators(after)

    def _start(self, level: Level) -> Any:
        """Fetches a loop's first item or, on the way to the target, the one that was next."""
        target, depth = self._target, len(self.levels)
        if target and depth > 1:  # the code that has run again may have changed it, and the iterable may be in it
            self.keeper.put_back_all(target.checkpoint, target.position)
        if target:
            self._feeds.note_what_exists()
        if target is None:
            item = self._fetch_first(level, None)
        elif depth < len(target.position["path"]):
            if (item := self._fetch_first(level, target.position["path"][depth - 1])) is END:
                raise no_position(
                    target.checkpoint, f"it is inside iteration {level.index + 1}, which the loop no longer has"
                )
        else:
            restored = self.keeper.capture_generators()
            item = self._fetch_first(level, target.position["path"][depth - 1])
            self._target = None
            if level.feed.can_change_the_state:
                self.keeper.put_back_all(target.checkpoint, target.position)
            else:
                self.keeper.put_back_generators(restored)
        level.has_items = True
        level.step_at_start = -1 if self._target else self.history.step
        if (note := level.feed.inexactness() if level.feed.is_new else None) and self._resumer.is_new_topic(note):
            say(note)
        level.feed.is_new = False
        self._last_chance = time.monotonic()
        if not self._target:
            self._progress.show(self.levels, self.keeper.saved_step)
        return item

    def _fetch_first(self, level: Level, position: dict[str, Any] | None) -> Any:
        keeper, epoch = self.keeper, self.levels[-2].index if len(self.levels) > 1 else 0
        self._feeds.choose(self.levels)
        start = Start(
            done=0,
            position=None,
            step=self.history.step,
            epoch=epoch,
            is_inner=len(self.levels) > 1,
            is_in_state=any(value is level.iterable for _, value in contents(self._resumer.state.objects)),
            capture=keeper.capture_generators,
            put_back=keeper.put_back_generators,
        )
        if position is None:
            level.items = level.feed.start(start)
            self._mark(level)
            return next(level.items, END)
        assert self._target
        try:
            if (position["name"], position["kind"]) != (level.name, level.feed.kind):
                raise NoPosition(
                    f"it was saved in a loop over a {position['kind']}, with name={position['name'] or None!r}"
                )
            level.index, level.mark, level.metric = position["index"], position["mark"], position["metric"]
            start = start._replace(done=level.index, position=position["mark"]["feed"], step=position["mark"]["step"])
            level.items = level.feed.start(start)
            keeper.put_back_generators(position["mark"]["generators"])
            return next(level.items, END)
        except NoPosition as cause:
            raise no_position(self._target.checkpoint, str(cause)) from None

    def _mark(self, level: Level, *, is_exhausted: bool = False) -> None:
        position = level.feed.position(level.index, is_exhausted=is_exhausted)
        level.mark = {"feed": position, "generators": self.keeper.capture_generators(), "step": self.history.step}

    # Between two passes

    def advance(self, level: Level) -> Any:
        while self.levels[-1] is not level:  # an inner loop whose iterator was kept after a `break`
            self.close(self.levels[-1], "left")
        if self._target:
            raise no_position(
                self._target.checkpoint, "it was saved inside an inner loop, which this iteration did not reach"
            )
        now = time.monotonic()
        level.pause, self._last_chance = now - self._last_chance, now
        self._count_iteration(level)
        level.index += 1
        wants_a_check = self._needs_a_check or now >= level.check_at or level.metric is not None or self.keeper.ranks
        is_due = wants_a_check and self._check(level, now)
        level.mark = None
        if is_due or level.may_have_inner_loops or level.pause >= _SLOW_ITERATION:
            level.inner_loops, level.after_inner = 0, None
            self._mark(level)
        try:
            item = next(level.items, END)
        except Exception:
            if is_due and self._signals.held:  # the same signal may have ended the loader's workers
                self._save(level, can_wait=False)
            raise
        if item is END:
            return self._finish(level)
        if is_due:
            self._save(level, can_wait=level.metric is None)
        return item

    def _count_iteration(self, level: Level) -> None:
        """Adds a finished iteration to the step, unless its inner loops have. It never shares a scored save's step."""
        history = self.history
        if history.step in (level.step_at_start, self.scored_step):
            history.step += 1
        level.step_at_start = history.step

    def _check(self, level: Level, now: float) -> bool:
        """Sees to what has happened since the last check, and returns whether a save is due."""
        self._needs_a_check = False
        if self._has_written:
            self._has_written = False
            self._resumer.registry.wait_for_saves()  # which raises if the save failed
        self._progress.show(self.levels, self.keeper.saved_step)
        pause, interval = level.pause or 0.0, self._timer.interval(level.every)
        # A second inner loop is mostly a validation, whose sums are in no state. It is not cut unless it is long.
        seconds = [outer.second_began + interval for outer in self.levels[:-1] if outer.inner_loops > 1]
        due_at = min(max([self._timer.due_at(level.every, pause), *seconds]), self._timer.last_chance_at(pause))
        level.check_at = min(due_at, self._progress.due_at, now + 1)
        is_wanted = now >= due_at or level.metric is not None or bool(self._signals.held)
        can_return = all(outer.mark for outer in self.levels[:-1])
        if self._signals.held:
            self._needs_a_check = True  # until it has been saved
        if not self.keeper.ranks:
            return is_wanted and can_return
        position = f"after iteration {'.'.join(str(each.index) for each in self.levels)}"
        answers = self.keeper.gather(position, [is_wanted, can_return, level.metric, self._is_urgent(pause)])
        wants, cans, metrics, urgencies = zip(*answers, strict=True)
        level.metric = next((metric for metric in metrics if metric is not None), None)
        self._another_rank_is_stopping = any(urgencies)
        return any(wants) and all(cans)

    def _is_urgent(self, pause: float) -> bool:
        return bool(self._signals.held) or time.monotonic() >= self._timer.last_chance_at(pause)

    def _save(self, level: Level, *, can_wait: bool, is_last: bool = False) -> None:
        history, began = self.history, time.monotonic()
        if not self.keeper.is_good_moment(history.step, can_wait=can_wait):
            return
        self._signals.stop_waiting()
        metric, level.metric = level.metric, None
        position = {
            "name": self.levels[0].name,
            "finished": dict(history.finished),
            "path": [each.position() for each in self.levels],
            "carried": dict(self._feeds.carried),
        }
        is_urgent = self._another_rank_is_stopping if self.keeper.ranks else self._is_urgent(level.pause or 0.0)
        self._resumer.registry.wait_for_saves()
        self._has_written = False
        self.keeper.save(history.step, metric, position, wait=is_urgent or is_last)
        history.saved_names |= {*history.finished, self.levels[0].name}
        if not is_last:
            self._timer.note_save(began, level.every, level.pause or 0.0)
        self._last_chance = time.monotonic()
        if is_urgent:
            self._signals.deliver_after_a_save(history.step)

    # Ending

    def _finish(self, level: Level) -> Any:
        """Ends a loop that has no more items.

        An inner loop is not saved after its last iteration, unless that has a score: a resume from there would skip all
        of its iterations, and the code that follows may need a variable that they set.
        """
        level.is_exhausted, is_outermost = True, level is self.levels[0]
        if is_outermost:
            self._mark(level, is_exhausted=True)
            if level.pause is not None:  # it has done an iteration in this run
                self._save(level, can_wait=False, is_last=True)
            self.history.last_positions = self.keeper.positions_for_a_later_save()
        elif level.metric is not None:
            self.scored_step = self.history.step
            if all(each.mark for each in self.levels):
                self._save(level, can_wait=False)
        self.close(level, "finished")
        return END

    def close(self, level: Level, how: How) -> None:
        """Closes a loop, and those inside it. It saves nothing, and may be called by a finalizer."""
        while self.levels[-1] is not level:
            self.close(self.levels[-1], how)
        if not level.is_exhausted and level.has_items:
            self._count_iteration(level)
        if level is self.levels[0]:
            self._close_outermost(level, how)
            return
        self.levels.pop()
        if level.has_items and not self._target:
            with failing_alone("Ending an inner loop") if how == "raised" else nullcontext():
                self._note_inner_end(level, how)
        level.let_go()

    def _note_inner_end(self, level: Level, how: How) -> None:
        """Notes what an inner loop leaves behind for the rest of the iteration around it, and for its next run."""
        outer = self.levels[-1]
        if outer.metric is None and how != "raised":  # a score that could not be saved goes with that pass
            outer.metric = level.metric
        self._feeds.note_end(level, self.levels)
        outer.after_inner = self.keeper.capture_generators()

    def _close_outermost(self, level: Level, how: How) -> None:
        registry, folder = self._resumer.registry, self._resumer.folder.path
        if how != "raised":
            position = level.position() if level.is_exhausted and level.mark else None
            self.history.finished.setdefault(
                level.name, {"place": position, "generators": self.keeper.capture_generators()}
            )
        if how != "finished":
            self.history.last_positions = None
        self._on_end(level, how)
        registry.hooks.remove("post_run_cell", self._after_cell)
        if registry.open_loops.get(folder) is self:
            del registry.open_loops[folder]
        try:
            self._resumer.note_rates(is_final=True)
            registry.finish_save()
            if level.has_items and not self._target:
                self._progress.show(self.levels, self.keeper.saved_step, is_last=True)
            if how == "left" and level.metric is not None:
                say(f"The iteration that the loop was left in has not been saved, nor its score of {level.metric:.4g}.")
        finally:
            self.levels.clear()
            level.let_go()
            self._feeds.release()
            self.keeper.release_buffers()
            self._signals.deliver(may_raise=how == "finished")

    def leave_to_parent(self) -> None:
        """Gives a forked process the earlier handlers of signals, and no loop to end."""
        self._signals.remove()
        for level in self.levels:
            level.is_open = False

    def _ask_for_a_check(self) -> None:
        self._needs_a_check = True

    def _note_a_written_save(self) -> None:
        self._has_written = self._needs_a_check = True

    def _after_cell(self, result: object) -> None:
        """Closes a loop whose iterator has outlived its cell."""
        if self.levels and not frames.is_running(self.levels[0].frame):
            self.close(self.levels[0], "left" if getattr(result, "success", False) else "raised")


def no_position(checkpoint: Path, cause: str) -> NbenvError:
    return NbenvError(f"{checkpoint} cannot resume this loop: {cause}. {_NEW_RUN}")
