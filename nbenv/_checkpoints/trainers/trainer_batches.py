"""Gives a Trainer that resumes inside an epoch the batches that it would have had, also if loading them is random.

Trainer restores the generators only after it has drawn the epoch's order, seeded its workers and loaded a batch.
"""

import math
import pickle
import sys
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.variables.kinds import Kind, kind_of


class TrainersBatches:
    """Takes the place of a Trainer's `get_batch_samples()`, which loads the batches of one step."""

    def __init__(
        self, trainer: Any, loader: Any, checkpoint: Path, saved: Mapping[str, Any], ignore: Collection[str]
    ) -> None:
        """`saved` is what `as_data()` gave at the checkpoint."""
        self._load, self._load_generators = trainer.get_batch_samples, trainer._load_rng_state
        self._loader, self._checkpoint = loader, checkpoint
        self._in_a_step, step = trainer.args.gradient_accumulation_steps, trainer.state.global_step
        steps = math.ceil(len(loader) / self._in_a_step) if isinstance(loader.dataset, Sized) else sys.maxsize
        self._epoch, done = divmod(step, max(steps, 1))
        self.has_to_catch_up = bool(done) and done == saved.get("done") and not trainer.args.ignore_data_skip
        # The steps of this epoch, and the generators as its first and its latest began to load.
        self._position = dict(saved) if self.has_to_catch_up else {"done": done}
        loading = () if step else ("data_collator", "train_dataset")
        self._unchecked = {name: getattr(trainer, name) for name in loading if name not in ignore}
        self._given: Iterator[Any] | None = None
        self._used: Iterator[Any] | None = None

    def as_data(self) -> dict[str, Any]:
        return self._position if "first" in self._position else {}

    def __call__(self, batches: Iterator[Any], count: int, *others: Any) -> Any:
        if self._given is None and self.has_to_catch_up:
            self._given, self._used = batches, self._catch_up(*others)
        elif batches is not self._given:
            if self._given is not None or not self._position["done"]:
                self._position = {"done": 0, "first": global_rng.capture()}
            self._given = self._used = batches
        self._position.update(done=self._position["done"] + 1, latest=global_rng.capture())
        unchecked, self._unchecked = self._unchecked, {}
        before, loaded = _generators_in(unchecked), self._load(self._used, count, *others)
        if drawn := sorted(dict(_generators_in(unchecked).items() - before.items())):
            raise NbenvError(
                f"Loading a batch draws from `{drawn[0]}`, which Trainer does not save, so a resume would get other "
                "batches. Use the global generator, as a collator without `seed=` does. If that does not matter to "
                f'you, give env.checkpoints() `ignore=["{drawn[0].partition(".")[0]}"]`.'
            )
        return loaded

    def _catch_up(self, *others: Any) -> Iterator[Any]:
        """Loads the last step again, which reads one batch ahead. A worker's draws follow from all of its batches."""
        done, loader = self._position["done"], self._loader
        skipped = 0 if loader.num_workers else max(done - 2, 0)
        loader.set_epoch(self._epoch)
        if skipped:
            loader = sys.modules["accelerate"].skip_first_batches(loader, skipped * self._in_a_step)
            loader.set_epoch(self._epoch)
        batches: Iterator[Any] = iter(loader)
        global_rng.put_back(self._position["first"])
        for step in range(skipped + 1, done + 1):
            if step == done:
                global_rng.put_back(self._position["latest"])
            self._load(batches, self._in_a_step, *others)
        self._load_generators(str(self._checkpoint))
        return batches


def _generators_in(owners: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns the state of each random generator that is an attribute of one of these."""
    return {
        f"{owner}.{name}": pickle.dumps(each.get_state().tolist() if is_a(each, "torch", "Generator") else each)
        for owner, value in owners.items()
        for name, each in namespace_of(value).items()
        if kind_of(each) is Kind.GENERATOR
    }
