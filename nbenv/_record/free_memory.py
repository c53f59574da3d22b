"""`env.free_memory()`."""

import gc
import sys
import traceback
from collections.abc import Mapping

from nbenv._base.log import failing_alone
from nbenv._base.output import write
from nbenv._base.words import MIB, listing, size
from nbenv._machine.devices import framework_memory, started_frameworks
from nbenv._machine.hosts.frontends import current_shell
from nbenv._record.process_usage import Meter

_NAMED = 5


def free_memory(notes: started_frameworks.Notes) -> None:
    """Frees what can be freed, and tells the user how much that was, and which variables are the largest."""
    shell = current_shell()
    variables = shell.user_ns if shell else vars(sys.modules["__main__"])
    ram, held = Meter().read(ask_children=False).ram or 0, framework_memory.held_on_accelerators(notes)
    _release_last_error()
    gc.collect()
    framework_memory.empty_caches(notes)
    freed = [f"{size(max(0, ram - (Meter().read(ask_children=False).ram or 0)))} of RAM"]
    if held is not None:
        freed.insert(
            0, f"{size(max(0, held - (framework_memory.held_on_accelerators(notes) or 0)))} of accelerator memory"
        )
    write(f"Freed {listing(freed)}. {_heaviest(variables)}", sys.stdout)


def _release_last_error() -> None:
    """Clears the frames of the last error.

    A failed call's locals live for as long as its traceback does, and IPython keeps that in several places.
    """
    errors: list[BaseException | None] = [getattr(sys, "last_value", None)]
    for error in errors:
        if error is None:
            continue
        errors += [other for other in (error.__cause__, error.__context__) if not any(other is each for each in errors)]
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            with failing_alone("Releasing a frame's variables"):
                len(frame.f_locals)  # before Python 3.13, this also empties the copy that printing the error made


def _heaviest(variables: Mapping[str, object]) -> str:
    weights = {}
    for name, value in list(variables.items()):
        # `_5` is what cell 5 showed, which IPython keeps. Its other names only repeat those.
        if name not in ("In", "Out") and (not name.startswith("_") or name[1:].isdigit()):
            weights[name] = framework_memory.weigh(value)
    heaviest = sorted((n for n in weights if sum(weights[n]) >= MIB), key=lambda n: weights[n][::-1], reverse=True)
    if not heaviest:
        return "No variable holds much."
    lines = ["These hold the most. `del` those that you no longer need, and call this again."]
    for name in heaviest[:_NAMED]:
        in_ram, on_accelerator = weights[name]
        places = {"on the accelerator": on_accelerator, "in RAM": in_ram}
        amounts = listing([f"{size(count)} {place}" for place, count in places.items() if count >= MIB / 2])
        note = f" (the output of cell {name[1:]}; `%reset -f out` drops it)" if name.startswith("_") else ""
        lines.append(f"  {name}: {amounts}{note}")
    return "\n".join(lines)
