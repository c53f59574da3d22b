"""`restore()` of a loop's checkpoint into the caller's variables, outside any loop."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._checkpoints.folder import divergence
from nbenv._checkpoints.identity.restored import Restored
from nbenv._checkpoints.identity.trained import Trained
from nbenv._checkpoints.loop.way_back import FromRecord
from nbenv._checkpoints.resumer import LOOP, Loaded, Resumer
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.variables.frames import Scope, own_scope, users_frame, visible_variables
from nbenv._checkpoints.variables.loop_variables import GLOBALS, NAMED, Variables
from nbenv._checkpoints.variables.restoring import Restorer
from nbenv._machine.facts import Saved


def variables_restorer(
    resumer: Resumer, saved: Saved, loaded: Loaded, *, only_models: bool
) -> Callable[[], None] | None:
    """Returns what restores a loop's variables, or None if the checkpoint was saved with the state that is given.

    With a state, the variables of those names are restored. With `only_models`, those that hold arrays are, and
    counters and lists of losses stay as they are.
    """
    named = resumer.state.objects
    if not loaded.state or LOOP not in loaded.state or (named and named.keys() <= set(loaded.state[LOOP]["state"])):
        return None
    frame, reached = users_frame(), loaded.state[LOOP]["reached"]
    own = own_scope("", frame)

    def restore() -> None:
        way_back = FromRecord(resumer, saved, loaded)
        present, names = dict(named) or visible_variables(frame), set(named or way_back.names)
        with way_back.explaining():
            if lacking := sorted(names - {*way_back.names, *reached}):
                raise Misfit(f"it has no {lacking[0]!r}, only {', '.join(map(repr, way_back.names))}")
            if only_models and not named:
                names = {name for name in names if divergence.holds_arrays(present.get(name))}
            for turn in (each for turns in resumer.registry.turns.values() for each in turns):
                if turn.pasts and turn.folder == saved.path.parent:  # the run may have changed more after this save
                    turn.pasts[-1].undo.apply(only=names)
            values = _restored(way_back, dict(named) or visible_variables(frame), names)
            if named:
                resumer.state.put_back(values, leaving=[name for name in named if values[name] is named[name]])
            else:
                (own or Scope("", frame.f_globals)).write(values)
        global_rng.put_back(loaded.random)

    return restore


@contextmanager
def noting_the_changes(resumer: Resumer, loaded: Loaded, frame: FrameType) -> Iterator[None]:
    """Has later loops know what the block restores: neither as an edit, nor as weights that were drawn at random."""
    registry, of_a_loop = resumer.registry, (loaded.state or {}).get(LOOP)

    def variables() -> dict[str, Any]:
        if resumer.state.objects or not of_a_loop:
            return dict(resumer.state.objects)
        return {name: value for name, value in visible_variables(frame).items() if name in of_a_loop["names"]}

    restored = Restored(variables()) if of_a_loop else None
    yield
    orders = (turn.order for turns in registry.turns.values() for turn in turns if turn.folder == resumer.folder.path)
    with failing_alone("Noting what has been restored"):
        registry.trained.append(Trained(variables().values(), next(orders, -1)))
        if restored:
            restored.finish(variables())
            registry.restored[resumer.folder.path] = restored


def _restored(way_back: FromRecord, present: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Restores some variables in a copy of the caller's, whichever function or cell the loop had them in."""
    entries = json.loads(way_back.record.text)["entries"]
    labels = {number: entry[1] for number, entry in enumerate(entries) if entry[0] == "scope"}
    used = {entry[3] for entry in entries if entry[0] == "old" and entry[1] in labels}
    variables, namespace = Variables(), {name: present[name] for name in sorted(names | used) if name in present}
    for label in labels.values():
        if label in (GLOBALS, NAMED) or label.startswith("function"):
            node = variables.reach.add_scope(Scope(label, namespace))
            variables.reach.add_variables(node, list(namespace))
    variables.reach.walk()
    restorer = Restorer(variables, way_back.record, [], None, "at the checkpoint", way_back.move(variables, None))
    restorer.restore(only=names)
    way_back.restore_handled(restorer)
    return {name: namespace[name] for name in names if name in namespace}
