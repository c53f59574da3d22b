"""The frames that run the open loops at one moment, and what their code will do with each variable."""

from collections.abc import Sequence
from types import FrameType
from typing import Literal

from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import Fate, For
from nbenv._checkpoints.variables.frames import Scope, callers, is_users, own_scope

Ahead = Literal["an item", "perhaps an item", "the end"]  # what comes next in the innermost loop


class Stack:
    """The user's frames from the outermost loop to the innermost.

    Each loop is given as its `for` statements, which are several if generators hand its items on.
    """

    def __init__(self, loops: Sequence[Sequence[For]], ahead: Ahead, others: Sequence[Scope] = ()) -> None:
        self._loops, self._ahead = loops, ahead
        self.frames: list[FrameType] = []
        for frame in callers(loops[-1][0].frame):
            if is_users(frame.f_globals) or any(frame is each.frame for loop in loops for each in loop):
                self.frames.insert(0, frame)
            if frame is loops[0][-1].frame:
                break
        self.own = {frame: own_scope(f"function {depth}", frame) for depth, frame in enumerate(self.frames)}
        self._frames = {scope.label: frame for frame, scope in self.own.items() if scope}
        self.scopes = [*filter(None, self.own.values()), *others]  # besides the globals

    def fate(self, scope: Scope, variable: str, *, goes_on: bool = False) -> Fate:
        """Says what becomes of a variable's value. With `goes_on`, the innermost loop is taken to have an item."""
        if own := self._frames.get(scope.label):
            fate = self._fate_in(own, variable, goes_on)
            return "replaced" if fate == "kept" and variable not in own.f_code.co_freevars else fate
        frames = [frame for frame in self.frames if frame.f_globals is scope.namespace]
        fates = {self._fate_in(frame, variable, goes_on) for frame in frames if variable in frame.f_code.co_names}
        return "read" if "read" in fates else "replaced" if fates == {"replaced"} else "kept"

    def is_about_to_return(self, scope: Scope) -> bool:
        """Whether these are the variables of a function that only the innermost loop keeps open."""
        frame = self._frames.get(scope.label)
        return frame is not None and self.frames.index(frame) > self.frames.index(self._loops[-2][-1].frame)

    def _fate_in(self, frame: FrameType, variable: str, goes_on: bool) -> Fate:
        flow, ahead = bytecode.flow_of(frame.f_code), "an item" if goes_on else self._ahead
        innermost = self._loops[-1][0]
        # A resume also runs the code from each outer `for` to the inner one again.
        starts = [each.head + 1 for loop in self._loops[:-1] for each in loop if each.frame is frame]
        if frame is not innermost.frame:
            starts += flow.following(flow.number_at(frame.f_lasti))
        else:
            starts += [] if ahead == "the end" else [innermost.head + 1]
            starts += [] if ahead == "an item" else [flow.exit_of(innermost.head)]
        return flow.fate(variable, tuple(starts))
