"""The outermost loops of one `Checkpoints`: which checkpoint each goes on from, and which may follow which."""

from functools import partial
from typing import Any, NamedTuple

from nbenv._base.errors import NbenvError
from nbenv._base.words import listing
from nbenv._checkpoints.loop.level import END, Level
from nbenv._checkpoints.loop.nest import History, How, Nest, Target, no_position
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.resumer import DoesNotFit, Resumer
from nbenv._machine.hosts.frontends import current_cell_id, current_execution


class LoopEnding(NamedTuple):
    """How an outermost loop ended."""

    how: How
    execution: object
    site: object
    cell: str | None


class Loops:
    """Starts, advances and closes every loop of one `Checkpoints`, and resumes each outermost one."""

    def __init__(self, resumer: Resumer) -> None:
        self.resumer = resumer
        self.nest: Nest | None = None
        self.history = History()
        self._endings: dict[str, LoopEnding] = {}
        self._wanted_step: int | None = None
        self._has_put_off_restoring = False
        self._sites: set[object] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Loops, (self.resumer,)

    def is_new_site(self, level: Level) -> bool:
        is_new = level.site not in self._sites
        self._sites.add(level.site)
        return is_new

    def restore(self, which: int | str | None) -> int:
        """Restores a checkpoint that the user asked for, and has the next loop go on from it. Returns its step."""
        folder, found = self.resumer.folder, self.resumer.find(which)
        if found is None:
            folder.went_back_to = self._wanted_step = None
            self.resumer.start_afresh()
            return 0
        saved, loaded = found
        self.resumer.resume(saved, loaded)
        if not self.nest:  # a loop keeps its own count of steps
            folder.went_back_to = None if which is None else saved.step
        follows_a_loop = self.nest or any(each.execution == current_execution() for each in self._endings.values())
        self._wanted_step = None if follows_a_loop else folder.went_back_to
        return saved.step or 0

    def before_own_save(self, step: int) -> dict[str, Any] | None:
        """Allows a save of the user's own. Returns the position of a loop that has finished before it, if one has."""
        self._refuse_inside_a_loop("A save of your own")
        self._wanted_step = None
        return self.history.last_positions if step >= self.history.step else None

    def score(self, metric: float) -> None:
        if self.nest is None:
            raise NbenvError("score() works only inside a loop(). Elsewhere, call `save(step, metric=...)`.")
        self.nest.score(metric)

    def start_over(self) -> None:
        self._refuse_inside_a_loop("start_over()")
        self.resumer.start_over()
        self._forget()

    def begin(self, level: Level) -> Any:
        """Starts a loop, and returns its first item."""
        level.has_begun = True
        if self.nest:
            return self.nest.begin_inner(level)
        before = self._endings.get(level.name)
        is_again = before is not None and before.how != "raised" and before.execution == current_execution()
        if before and is_again and (before.site != level.site or before.how == "left"):
            raise _needs_a_name(level)
        if before and before.how != "raised" and before.cell and current_cell_id() not in (None, before.cell):
            raise _needs_a_name(level)
        self.resumer.folder.went_back_to = None
        nest = self.nest = Nest(self.resumer, level, partial(self._note_ending, level.site))
        nest.history = self.history
        if self._endings.keys() - {level.name} and level.name not in self.history.saved_names:
            self._require_the_others_done(level)
            self.history.finished.pop(level.name, None)
            return nest.begin_outermost(None)
        item = self._resume(nest, level)
        if item is END and before and is_again and before.how == "finished":
            raise _needs_a_name(level)
        return item

    def advance(self, level: Level) -> Any:
        """Ends an iteration, and returns the next item."""
        if level.is_open and self.nest:
            return self.nest.advance(level)
        if level.is_exhausted:
            return END
        raise NbenvError(
            "This loop has been closed, since its cell or the iteration around it has ended. Start it anew."
        )

    def close(self, level: Level, how: How) -> None:
        if level.is_open and self.nest:
            self.nest.close(level, how)

    def _refuse_inside_a_loop(self, call: str) -> None:
        if self.nest:
            raise NbenvError(
                f"{call} cannot be used inside a loop(), which saves by itself. `score(metric)` has it save as this "
                "pass ends, and `every=0` after each iteration."
            )

    def _forget(self) -> None:
        self.history, self._endings, self._wanted_step = History(), {}, None

    def _note_ending(self, site: object, level: Level, how: How) -> None:
        self.nest = None
        if level.has_items or how != "raised":  # one that was refused has not run
            self._endings[level.name] = LoopEnding(how, current_execution(), site, current_cell_id())

    def _resume(self, nest: Nest, level: Level) -> Any:
        resumer, keeper = self.resumer, nest.keeper
        wanted, self._wanted_step = self._wanted_step, None
        resumer.registry.wait_for_saves()
        keeper.gather("starting a loop")
        found = resumer.find(wanted)
        if wanted is not None and found and (keeper.position_in(found[1]) or {}).get("name") != level.name:
            wanted, found = None, resumer.find()  # that restore() was between two loops, and the second has saved
        keeper.gather(f"resuming from step {found[0].step}" if found else "starting afresh")
        if found is None:
            self._forget()
            nest.history = self.history
            resumer.start_afresh()
            return nest.begin_outermost(None)
        saved, loaded = found
        position = keeper.position_in(loaded)
        if position is None:
            raise no_position(saved.path, "save() wrote it, outside a loop. `restore()` returns its step")
        if level.name != position["name"] and level.name not in position["finished"]:
            names = listing(
                repr(name) if name else "a loop with no name" for name in (*position["finished"], position["name"])
            )
            raise no_position(saved.path, f"it knows only {names}. If this loop comes after that, run that one first")
        follows = any(each.execution == current_execution() and each.how != "raised" for each in self._endings.values())
        try:
            resumer.resume(saved, loaded, position, looks_for_edits=not follows or self._has_put_off_restoring)
            keeper.put_back_the_rest(saved.path, position)
            self._has_put_off_restoring = False
        except DoesNotFit:
            if level.name == position["name"]:
                raise
            self._has_put_off_restoring = True  # the code between the loops may add to the objects
            say(f"The objects will be restored as the loop {position['name']!r} begins, since they do not fit it yet.")
        del found, loaded
        resumer.folder.went_back_to = wanted
        history = self.history = nest.history = History(saved.step or 0, position["finished"])
        history.saved_names, keeper.saved_step = {*history.finished, position["name"]}, saved.step
        nest.scored_step = None if saved.metric is None else saved.step
        if level.name in history.finished:
            return nest.skip_outermost(saved.path, history.finished[level.name], position["name"])
        return nest.begin_outermost(Target(saved.path, position))

    def _require_the_others_done(self, level: Level) -> None:
        others = (self.history.saved_names | self._endings.keys()) - {level.name}
        for name in sorted(others):
            if name not in self._endings or self._endings[name].how == "raised":
                other = f"the loop {name!r}" if name else "the loop with no name"
                raise NbenvError(f"Cannot start {level.label}, since {other} has not finished. Run that first.")
        if level.name in self._endings:
            say(f"Starting {level.label} again. It had saved nothing, so its changes to the state still stand.")


def _needs_a_name(level: Level) -> NbenvError:
    return NbenvError(
        f"{'A loop with this name' if level.name else 'A loop'} has just run with these checkpoints. If a loop goes "
        "around this one, wrap that too, as in `for epoch in checkpoints.loop(range(10)):`. If this one follows "
        "another, give each a `name=` of its own. To make a loop longer, edit it where it is."
    )
