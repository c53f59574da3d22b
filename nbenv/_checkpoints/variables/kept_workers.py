"""Reads and sets the random generators of a DataLoader's persistent workers, which go on from one epoch to the next."""

import json
import multiprocessing
import queue
import random
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.state import global_rng, state
from nbenv._checkpoints.state.walk import Pending
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.frames import Scope, callers
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.reach import Reach

# On a loader's iterator: whether a loop has it open, and so sees to its workers itself, and the last answers.
IS_READ, _ANSWERS = "_nbenv_is_read", "_nbenv_answers"


class Lane:
    """Gets and sets the generators that loading draws from: the global ones, and any that a loader's parts hold."""

    def __init__(self, **parts: Any) -> None:
        reach = Reach(follows_code=True)
        reach.add_variables(reach.add_scope(Scope("loader", parts)), parts)
        reach.walk()
        self._own = [node.value for node in reach.nodes.values() if node.kind is Kind.GENERATOR]
        self._own = list(filter(state.can_hold, self._own))

    def capture(self) -> list[Any]:
        numpy, torchs = sys.modules.get("numpy"), sys.modules["torch"].get_rng_state()
        own = [state.generator_as_data(each) for each in self._own]
        numpys = numpy and numpy.random.get_state(legacy=False)
        return [random.getstate(), numpys, torchs.numpy() if numpy else torchs.tolist(), own]

    def put_back(self, states: list[Any]) -> None:
        pythons, numpys, torchs, own = states
        torch = sys.modules["torch"]
        global_rng.set_python_state(random, pythons)
        if numpys:
            sys.modules["numpy"].random.set_state(numpys)
        torch.set_rng_state(torch.tensor(torchs, dtype=torch.uint8, device="cpu"))
        for generator, saved in zip(self._own, own, strict=False):
            state.revive(Pending(*saved), generator)


def iterator_of(loader: Any) -> Any:
    """Returns the iterator that has a DataLoader's persistent workers, or None."""
    iterator = vars(loader).get("_iterator") if kinds.is_loader(loader) else None
    return iterator if iterator is not None and iterator._num_workers and iterator._persistent_workers else None


def start(loader: Any) -> None:
    """Starts the workers that a loader had kept. That draws a seed and an order, which the run has drawn already."""
    if loader._iterator is None:
        lane = Lane(sampler=loader._index_sampler, generator=loader.generator)
        generators, attributes = lane.capture(), dict(getattr(loader.sampler, "__dict__", {}))
        iter(loader)
        lane.put_back(generators)
        getattr(loader.sampler, "__dict__", {}).update(attributes)  # such as a count of the epochs


def capture(loader: Any) -> list[str]:
    """Returns each worker's state as JSON, once it has loaded the batches that it has been asked for."""
    iterator = loader._iterator
    place, answers = vars(iterator).get(_ANSWERS, (None, []))
    if place != (now := (iterator._sampler_iter, iterator._send_idx)):
        answers = [_ask(*each) for each in zip(iterator._workers, iterator._index_queues, strict=True)]
        vars(iterator)[_ANSWERS] = now, answers
    return answers  # type: ignore[no-any-return]


def put_back(loader: Any, states: list[str]) -> None:
    iterator = iterator_of(loader)
    if iterator is not None and IS_READ not in vars(iterator) and len(states) == iterator._num_workers:
        vars(iterator).pop(_ANSWERS, None)
        for tasks, saved in zip(iterator._index_queues, states, strict=True):
            tasks.put(_Errand(_take, saved))


def _ask(worker: Any, tasks: Any) -> str:
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        if worker.is_alive():
            tasks.put(_Errand(_answer, writer))
        while not reader.poll(0.1):
            if not worker.is_alive():
                raise NbenvError(
                    "A DataLoader's persistent workers have ended, and their random generators with them, so the loop "
                    "cannot save. A rerun goes on from the last checkpoint."
                )
        return str(reader.recv())


class _Errand:
    """A task that a worker does as it unpickles it. So it needs no hook, and the worker may be running already."""

    def __init__(self, function: Callable[[Any], None], argument: Any) -> None:
        self._call = function, argument

    def __reduce__(self) -> tuple[Any, ...]:
        return _run, self._call


def _run(function: Callable[[Any], None], argument: Any) -> NoReturn:
    function(argument)
    raise queue.Empty  # on which the worker waits for its next task


@cache
def _workers_lane() -> Lane:
    given = next(frame.f_locals for frame in callers(sys._getframe()) if frame.f_code.co_name == "_worker_loop")
    collate_fn = getattr(given["dataset"], "users_collate_fn", given["collate_fn"])  # if a loop started the worker
    return Lane(dataset=sys.modules["torch"].utils.data.get_worker_info().dataset, collate_fn=collate_fn)


def _answer(writer: Any) -> None:
    """A dataset may also seed by the worker's seed and an epoch, which the worker's copy counts for itself."""
    info = sys.modules["torch"].utils.data.get_worker_info()
    attributes = getattr(info.dataset, "__dict__", {}).items()
    epochs = {name: each for name, each in attributes if "epoch" in name and type(each) is int}
    writer.send(json.dumps([_workers_lane().capture(), info.seed, epochs], default=lambda array: array.tolist()))


def _take(saved: str) -> None:
    info, (generators, seed, epochs) = sys.modules["torch"].utils.data.get_worker_info(), json.loads(saved)
    _workers_lane().put_back(generators)
    object.__setattr__(info, "seed", seed)
    getattr(info.dataset, "__dict__", {}).update(epochs)
