"""Hints for a worker process that has died or could not start: a DataLoader's, or a pool's."""

import dis
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from multiprocessing.process import BaseProcess
from types import CodeType, FunctionType, MethodType, ModuleType

from nbenv._base.modules import namespace_of
from nbenv._base.words import listing, size
from nbenv._doctor.hints.tracebacks import Frame, frames_of, message_of, own_frames
from nbenv._machine.devices.framework_memory import device_of
from nbenv._machine.facts import Facts

_HAS_DIED = r"DataLoader worker \(pid.*(exited unexpectedly|killed by signal)|process .*terminated|terminated abruptly"
_CANNOT_BE_SENT = r"Can't (pickle|get) (<function|local object)"
_USED_THE_GPU = r"(?s)in DataLoader worker.*(Cannot re-initialize CUDA in forked|CUDA error: initialization error)"
_STARTS_AFRESH = ("spawn", "forkserver")
_MOST_OBJECTS, _MOST_ITEMS, _MOST_NAMED = 2000, 50, 3


def worker_hint(
    causes: Sequence[BaseException], read_facts: Callable[[], Facts], has_seen_a_kill: Callable[[], bool]
) -> str | None:
    """Words a hint for an error and those that led to it. `has_seen_a_kill` tells of one for RAM, during this cell."""
    message = "\n".join(map(message_of, causes))
    has_died, has_used_the_gpu = re.search(_HAS_DIED, message), re.search(_USED_THE_GPU, message)
    if not (has_died or has_used_the_gpu or re.search(_CANNOT_BE_SENT, message)):
        return None
    frames = [frame for error in causes for frame in frames_of(error)]
    held = _variables(frames)
    loader = next((namespace_of(each) for each in held if "_collate_fn" in namespace_of(each)), {})
    if has_used_the_gpu:
        return _used_the_gpu(loader.get("_dataset"))
    workers = [each for each in (*held, *loader.get("_workers", ())) if isinstance(each, BaseProcess)]
    fewer = "Use a smaller batch, or `num_workers=0`." if "DataLoader" in message else "Use fewer workers."
    ends = {worker.exitcode for worker in workers} - {None, 0}
    if "DataLoader" in message and ("Bus error" in message or -getattr(signal, "SIGBUS", 0) in ends):
        shm = read_facts().hardware.memory.shm
        limit = f", which holds {size(shm)} here" if shm else ""
        return f"DataLoader workers hand over batches in /dev/shm{limit}. {fewer}"
    if has_died and has_seen_a_kill():
        cause = (
            "The system killed a process for lack of RAM while this cell ran, so that is probably why the worker died."
        )
        return f"{cause} Each worker holds its own share of the data. {fewer}"
    if "killed by signal" in message or any(end and end < 0 for end in ends):
        return None
    if loader:
        method = next((str(getattr(worker, "_start_method", "")) for worker in workers), None)
        given = [loader.get(name) for name in ("_dataset", "_collate_fn", "_worker_init_fn")]
        return _cannot_import(method, given, ", or use `num_workers=0`")
    return _for_a_pool(frames) if has_died else None


def _variables(frames: Sequence[Frame]) -> list[object]:
    """Lists what the calls of torch's loader hold."""
    own = (frame for frame in frames if frame.module == "torch.utils.data.dataloader")
    return [value for frame in own for value in frame.frame.f_locals.values()]


def _for_a_pool(frames: Sequence[Frame]) -> str | None:
    """Finds a broken `ProcessPoolExecutor` in the notebook's code, and the functions that this code gave it."""
    for frame in own_frames(frames):
        variables = {**frame.frame.f_globals, **frame.frame.f_locals}
        for name, value in variables.items():
            pool = namespace_of(value) if type(value).__name__ == "ProcessPoolExecutor" else {}
            if pool.get("_broken") and (given := list(_given_to(name, frame.frame.f_code, variables))):
                return _cannot_import(pool["_mp_context"].get_start_method(), given, "")
    return None


def _given_to(pool: str, code: CodeType, variables: Mapping[str, object]) -> Iterator[object]:
    """Yields the function of each `pool.map()` and `pool.submit()` in some code, also in a comprehension."""
    names = " ".join(str(step.argval) for step in dis.get_instructions(code) if step.opname.startswith("LOAD"))
    for name in re.findall(rf"\b{pool} (?:map|submit) (?:(?:functools )?partial )?(\w+)", names):
        yield variables.get(name)
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from _given_to(pool, inner, variables)


def _cannot_import(method: str | None, given: Sequence[object], alternative: str) -> str | None:
    """Words the hint for a worker that starts as a new Python, and is given what only the notebook defines."""
    if method not in _STARTS_AFRESH or "__file__" in namespace_of(sys.modules["__main__"]):  # it runs a script again
        return None
    kinds = (each if type(each) is FunctionType or isinstance(each, type) else type(each) for each in _parts(given))
    names = list(dict.fromkeys(kind.__name__ for kind in kinds if kind.__module__ == "__main__"))[:_MOST_NAMED]
    if not names:
        return None
    spelt = listing("a lambda" if name == "<lambda>" else f"`{name}`" for name in names)
    them = "it" if len(names) == 1 else "them"
    return (
        f"Workers start as a new Python here ({method}), so they do not have {spelt}, which this notebook defines. "
        f"Define {them} by name in a .py file and import {them} from there{alternative}."
    )


def _used_the_gpu(dataset: object) -> str:
    devices = (device_of(each) for each in _parts([dataset]))
    device = next((each for each in devices if each and each.startswith("cuda")), None)
    holds = f", and the dataset holds data on {device}" if device else ""
    return (
        f"A worker is a fork of this kernel, so it cannot use the GPU{holds}. Keep the dataset and its transforms on "
        "the CPU and move each batch in your loop, or use `num_workers=0`."
    )


def _parts(given: Sequence[object]) -> Iterator[object]:
    """Yields these objects and some of what they hold, which would be sent to a worker with them."""
    found, seen = list(given), set()
    for value in islice(found, _MOST_OBJECTS):
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, (list, tuple, dict)):
            found += islice(dict.values(value) if isinstance(value, dict) else value, _MOST_ITEMS)
        elif isinstance(value, partial):
            found += [value.func, value.args, value.keywords]
        elif type(value) is MethodType:
            found.append(value.__self__)
        elif not isinstance(value, (type, FunctionType, ModuleType)) and not _chooses_what_is_sent(type(value)):
            found += namespace_of(value).values()


def _chooses_what_is_sent(kind: type) -> bool:
    own_ways = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in own_ways)
