"""Follows the variables of one run through its loops: marks them on the way, saves them, and brings them back."""

import json
import time
from collections.abc import Callable
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._base.words import MIB
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.loop.level import Level, Mark, Position, where
from nbenv._checkpoints.loop.loop_files import Files, warn_of_lost
from nbenv._checkpoints.loop.loop_saver import LoopSaver
from nbenv._checkpoints.loop.readers import set_count
from nbenv._checkpoints.loop.run_identity import RunIdentity
from nbenv._checkpoints.loop.way_back import FromRecord, WayBack
from nbenv._checkpoints.messages import say, tell_of_hidden_dropout
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.resumer import Contents, Resumer
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.variables.calls import Call
from nbenv._checkpoints.variables.entries import Record
from nbenv._checkpoints.variables.frames import Locals, Scope, visible_variables
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.loop_variables import ITEMS, NAMED, STREAM, Homes, Variables, is_appending
from nbenv._checkpoints.variables.moving import Machine, accelerator_in_use
from nbenv._checkpoints.variables.recording import Purpose, Recorder
from nbenv._checkpoints.variables.stack import Ahead, Stack
from nbenv._checkpoints.variables.undoing import Undo

# A mark takes a few milliseconds. Loops that are too quick for that are saved only between their outer iterations.
_SECONDS_FOR_MARKS, _SHARE_FOR_MARKS = 0.25, 0.03
_SLOW_ITERATION = 0.1  # seconds. One that has had no inner loop may yet get one
_MOST_OF_MARKS = 16 * MIB  # in one iteration
_LONGEST_WAIT_FOR_BACKWARD = 16, 60.0  # iterations of the outermost loop, and seconds


class Tracker:
    """Works on the run's own list of open loops, of which the last is the one that a call is about."""

    def __init__(
        self, resumer: Resumer, identity: RunIdentity, levels: list[Level], files: Files, saver: LoopSaver
    ) -> None:
        self._resumer, self.identity, self._levels, self._files, self._saver = resumer, identity, levels, files, saver
        self.variables = Variables()
        self.must_mark = self._is_resuming = False
        self.why_not_inside = ""
        self._began, self._marking = time.monotonic(), 0.0
        self._tried: set[object] = set()
        self._outline: dict[str, Any] = {}
        self._first_generators: dict[str, Any] | None = None
        self._awaited: dict[str, tuple[int, float]] = {}  # by variable: the saves that have waited, and since when

    def begin(self, way_back: WayBack | None) -> None:
        """Finds the variables. Raises NbenvError."""
        level, variables, state = self._levels[0], self.variables, self._resumer.state
        self._is_resuming = way_back is not None
        self.identity.begin(way_back, level, self._saver)
        named = Scope(NAMED, dict(state.objects))
        variables.find(level.statements, [named, Scope(f"{ITEMS} 0", level.feed.variables)], level.options.ignore)
        variables.save_always(variables.reach.scopes[NAMED], has_weights=not state.trainable_only)
        self._files.appended.counts = self.identity.may_say_what_is_done(variables.counts(), level.options.ignore)
        self.identity.follow(variables)
        variables.start_watching()
        self._first_generators, self._machine = global_rng.capture(), Machine.of(variables)
        if way_back:
            way_back.machine = self._machine
        read = {name: value for name, value in variables.by_name().items() if id(value) in variables.reach.nodes}
        self._outline = object_settings.outline(read | dict(state.objects))
        if way_back and not self.identity.edits:
            self._files.read.sums = dict(way_back.loaded.run.get("identity", {}).get("files", {}))
        self._files.names.is_under_way = way_back is not None and way_back.ending is None
        self._files.written.begin(variables.texts())
        self._files.appended.flush(self._held_files())
        if isinstance(way_back, FromRecord) and self.identity.edits:
            with way_back.explaining():
                for name in self._outline.keys() & way_back.outline.keys() & {*way_back.names, *state.objects}:
                    if difference := object_settings.difference(way_back.outline[name], self._outline[name]):
                        raise Misfit(f"its {name} {difference}")

    def begin_inner(self) -> None:
        level, began = self._levels[-1], time.monotonic()
        self.variables.ignore(level.options.ignore, level.statements)
        if self._is_resuming or self._levels[-2].marks is not None:
            self.variables.find_in(stack := self._stack("perhaps an item"))
            level.homes = Homes(self.variables, stack)
            if not self._is_resuming:
                level.homes.release()
        self._marking += time.monotonic() - began

    def close(self, *, may_be_run_again: bool) -> None:
        self.variables.changes.stop()
        self._resumer.follow_variables(self._levels[0].statements[-1].frame)
        self._resumer.note_rates(is_final=True)
        variables, self.variables = self.variables, Variables()
        is_wanted = may_be_run_again and self._first_generators
        self.identity.close(variables, Undo(variables, self._first_generators or {}) if is_wanted else None)

    def _stack(self, ahead: Ahead) -> Stack:
        others: list[Scope] = []
        for depth, level in enumerate(self._levels):
            others += [Scope(f"{ITEMS} {depth}", level.feed.variables)] if depth else []
            others += [Locals(f"{STREAM} {depth}", frame)] if (frame := level.feed.frame) else []
        return Stack([level.statements for level in self._levels], ahead, others)

    def _ahead(self) -> Ahead:
        return "perhaps an item" if self._levels[-1].feed.total is None else "an item"

    def _record(self, purpose: Purpose, ahead: Ahead) -> Record:
        stack = self._stack(ahead)
        record = Recorder(self.variables, stack, self._levels[-1].homes, purpose).record()
        if not self._is_resuming and any(level.done for level in self._levels):
            self.variables.let_go(record.old, stack)
        return record

    def _held_files(self) -> list[Any]:
        homes = self._levels[-1].homes
        nodes = [*self.variables.reach.nodes.values(), *(homes.reach.nodes.values() if homes else ())]
        files = (node for node in nodes if node.kind is Kind.FILE and not self.variables.is_ignored(node))
        return [node.value for node in files if is_appending(node.value)]

    def _bars_that_are_updated_by_hand(self) -> dict[str, Any]:
        frames = [frame for frame in self._stack("an item").frames if "update" in frame.f_code.co_names]
        readers = {key for level in self._levels for key in (*level.reading.bar_ids, *map(id, level.reading.bars))}
        values = {name: value for frame in frames for name, value in visible_variables(frame).items()}
        return {name: bar for name, bar in values.items() if is_a(bar, "tqdm.std", "tqdm") and id(bar) not in readers}

    # Marks

    def _has_time_for_marks(self) -> bool:
        allowed = _SECONDS_FOR_MARKS + _SHARE_FOR_MARKS * (time.monotonic() - self._began)
        return self.must_mark or self._levels[-1].every == 0 or self._marking < allowed

    def _mark(self, purpose: Purpose, ahead: Ahead) -> tuple[Mark, Record]:
        began, record = time.monotonic(), self._record(purpose, ahead)
        mark = Mark(record.text, record.leaves, json.dumps(global_rng.capture()))
        self._marking += time.monotonic() - began
        return mark, record

    def mark_opening(self) -> None:
        level = self._levels[-1]
        if level.feed.draws and (level is self._levels[0] or self._levels[-2].marks is not None):
            level.opening, _ = self._mark("mark", "an item")

    def mark_iteration(self, *, must: bool) -> None:
        """Marks the start of an iteration, if it may well have an inner loop that is saved."""
        level = self._levels[-1]
        is_slow = (level.pause or 0.0) >= _SLOW_ITERATION or level.pause is None
        is_wanted = must or ((level.has_inner_loops or is_slow) and self._has_time_for_marks())
        level.marks, level.size_of_marks = None, 0
        if len(self._levels) == 1:
            self._files.iteration_began = time.time()
        if is_wanted and all(outer.marks is not None for outer in self._levels[:-1]):
            level.marks, level.feed_at_start = [self._mark("mark", "an item")[0]], level.feed.position(level.done)
        else:
            self.why_not_inside = "the iterations before it were too quick to be followed"

    def mark_end(self) -> None:
        """Marks the end of an inner loop, which a resume into a later one passes over."""
        outer = self._levels[-2]
        if outer.marks is None:
            return
        mark, record = self._mark("mark at an end", "the end")
        outer.marks.append(mark)
        outer.size_of_marks += record.size + len(mark.generators)
        if record.gap:
            outer.marks, self.why_not_inside = None, f"`{record.gap}` is needed after an inner loop, and is too large"
        elif outer.size_of_marks > _MOST_OF_MARKS or not self._has_time_for_marks():
            outer.marks, self.why_not_inside = None, "it has very many inner loops. Wrap the loop around those too"

    def give_up_marks(self, reason: str) -> None:
        self._levels[-1].marks, self.why_not_inside = None, reason

    def try_once(self, *, has_saved: bool) -> None:
        """Refuses after a loop's first iteration what its first save would."""
        statement = self._levels[-1].statements[0]
        if (site := (statement.flow.code, statement.head)) not in self._tried:
            self._tried.add(site)
            self._files.require_no_changed_database(self.variables.ignored)
            if not has_saved and all(outer.marks is not None for outer in self._levels[:-1]):
                self._record("mark", "an item")
            if not has_saved:
                self.prepare_to_save()

    def prepare_to_save(self) -> None:
        with failing_alone("Preparing for the first save"):
            self._saver.prepare_for(self.variables.tensors_in_training)

    # Saving

    def save(
        self, step: int, ahead: Ahead | None, ending: str | None, on_start: Callable[[], None], *, wait: bool
    ) -> bool:
        """Returns False if it has to wait for a `backward()`, or if the code after the loop would lack a variable."""
        levels, level = self._levels, self._levels[-1]
        self._files.require_no_changed_database(self.variables.ignored)
        # A resume runs the code after each inner loop that it passes over, which may look at that loop's last batch.
        has_temporaries = ahead is not None or any(each.number for each in levels)
        record = self._record("save with temporaries" if has_temporaries else "save", ahead or self._ahead())
        if any(self._saver.gather(f"about to save step {step}", not ending and self._must_wait(record))):
            return False
        is_asked_for = level.metric is not None or self._resumer.state.objects
        if ending and any(self._saver.gather("about to end", bool(record.gap) and not is_asked_for)):
            say(
                f"The end of this loop is not saved, since `{record.gap}` cannot be, and the code below reads it. A "
                "rerun repeats the iterations since the last save."
            )
            return False
        on_start()
        self._files.appended.flush(record.files)
        files, copies = self._files.take(self.variables.present_texts(self._stack("an item")), is_last=bool(ending))
        metric, level.metric = level.metric, None
        values = self.variables.by_name()
        targets = {name for each in levels for statement in each.statements for name in statement.targets}
        names = [name for name in record.names if name not in targets]
        own = {
            "positions": [each.position(is_innermost=each is level).as_data() for each in levels],
            "ending": ending,
            "names": sorted(names, key=lambda name: not object_settings.has_settings(values.get(name))),
            "left_out": record.left_out,
            "bars": {name: bar.n for name, bar in self._bars_that_are_updated_by_hand().items()},
            "outline": self._outline,
            "splits": self.identity.splits,
            "reached": list(values),
            "state": list(self._resumer.state.objects),
            "files": files,
            "machine": list(self._machine),
            "accelerator": accelerator_in_use(),
            "loss scales": record.loss_scales,
            "ranks": self._saver.ranks.count if self._saver.ranks else 1,
        }
        self._resumer.follow_variables(levels[0].statements[-1].frame)
        values |= self._resumer.state.objects
        changed = {name: values[name] for name in names if name in values}
        place = where([(each.noun, each.done + (each is not level), each.feed.total) for each in levels])
        described = self.identity.as_data(record.names, levels[0], ending, is_inside=level is not levels[0])
        described["files"] = self._files.read.as_they_are({*self._files.written.files, *self._files.appended.paths})
        contents = Contents(
            loop=self.identity.key, identity=described, changed=changed, files=copies, is_last=bool(ending), place=place
        )
        checkpoint = Checkpoint(path=self._resumer.folder.path / stored.name_of(step), step=step, metric=metric)
        self._saver.save(checkpoint, record, own, contents, wait=wait or bool(ending))
        return True

    def _must_wait(self, record: Record) -> bool:
        """Whether a variable has a graph that `backward()` may yet need. One that stays unused for long is let be."""
        if isinstance(self._levels[-1].statements[0], Call):  # a library's epoch has ended
            return False
        self._awaited = {name: self._awaited.get(name, (0, time.monotonic())) for name in record.awaiting_backward}
        if len(self._levels) > 1:
            return any(saves < _LONGEST_WAIT_FOR_BACKWARD[0] for saves, _ in self._awaited.values())
        most_saves, seconds = _LONGEST_WAIT_FOR_BACKWARD
        for name, (saves, since) in self._awaited.items():
            self._awaited[name] = (most_saves + 1 if time.monotonic() > since + seconds else saves + 1), since
        return any(saves <= most_saves for saves, _ in self._awaited.values())

    # Resuming

    def restore(self, way_back: WayBack, *, is_final: bool) -> None:
        has_ended = way_back.ending is not None
        if not own_rank():
            self._files.put_back(way_back.saved.path, way_back.files, has_ended=has_ended)
            lost = self._files.put_back_written(
                way_back.saved.path, way_back.files, way_back.names, has_ended=has_ended
            )
            if lost and is_final:
                warn_of_lost(lost)
            elif not is_final:
                self._files.set_aside(way_back.files)
        way_back.restore(self.variables, self._stack("an item"), self._levels[-1].homes, is_final=is_final)
        self._resumer.follow_variables(self._levels[0].statements[-1].frame)
        if is_final:
            self.identity.in_force.apply()
            for name, bar in self._bars_that_are_updated_by_hand().items():
                set_count(bar, way_back.bars.get(name, bar.n))
            self._files.appended.flush(self._held_files())
            self._files.appended.cut_back(way_back.saved.step or 0, way_back.files, way_back.names, has_ended=has_ended)

    def rewind(self, way_back: WayBack, mark: Mark) -> None:
        way_back.rewind(mark, self.variables, self._stack("an item"), self._levels[-1].homes)

    def rewind_to_opening(self, way_back: WayBack, position: Position) -> None:
        if position.opening:
            self.rewind(way_back, position.opening)
        self.mark_opening()

    def pass_over(self, way_back: WayBack) -> None:
        """Gives the variables what an inner loop that a resume leaves out had left in them."""
        level, outer = self._levels[-1], way_back.positions[len(self._levels) - 2]
        self.restore(way_back, is_final=False)
        self.rewind(way_back, outer.marks[level.number + 1])
        level.done = level.feed.total or 0
        level.reading.skip(level.done)

    def arrive(self) -> None:
        self._is_resuming = False
        reaches = [self.variables.reach, *(level.homes.reach for level in self._levels if level.homes)]
        tell_of_hidden_dropout(node.value for reach in reaches for node in reach.nodes.values())
        for level in self._levels:
            if level.homes:
                level.homes.release()
