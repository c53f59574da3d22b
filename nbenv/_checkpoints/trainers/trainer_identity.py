"""Describes a Trainer's model, data and code by the traits that a loop has, and finds the edits to them."""

import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from nbenv._checkpoints.identity import wording
from nbenv._checkpoints.identity.above import Above
from nbenv._checkpoints.identity.identity import Identity, this_machine
from nbenv._checkpoints.identity.loop_survey import Survey
from nbenv._checkpoints.identity.seeds import Seeds
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.identity.traits import Trait
from nbenv._checkpoints.identity.values import Values
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.edits import Edit, KnownObject
from nbenv._checkpoints.ranks import current_ranks
from nbenv._checkpoints.registry import Registry, TrainersView
from nbenv._checkpoints.trainers.fit_loop import name_of
from nbenv._checkpoints.trainers.trainer_stops import stoppers_of
from nbenv._checkpoints.variables.calls import Call, Given
from nbenv._machine.hosts.frontends import current_cell_source

# What Trainer sets, what a model notes in its config as it is saved, and what only loading or generating reads.
_NO_EDITS = (
    r"model\b.*\.(training|forward|architectures|(torch_)?dtype"
    r"|\w*generation(_config)?|_(keep_in|no_split|keys_to)_\w+)\b.*"
)


class TrainersIdentity:
    """Is made with the Trainer. If it `is_late`, Trainer may have loaded a checkpoint already."""

    def __init__(
        self, trainer: Any, texts: Texts, ignore: Collection[str], registry: Registry, view: TrainersView, is_late: bool
    ) -> None:
        running, self._view = sys._getframe(), view
        above = Above(running, [current_cell_source() or ""])
        seeds, self._ignore = Seeds(above, is_reseeded=True), {*ignore, *above.made_for_this_run()}

        def survey(**objects: Any) -> dict[str, Trait]:
            call, values = Call(running, Given(objects, {}, {}, {})), Values(texts, seeds, registry.trained)
            found = Survey([call], self._ignore, values).find(None, {}, are_items_checked=True)
            return {name: each for name, each in found.items() if not re.fullmatch(_NO_EDITS, name)}

        changing = {"model": trainer.model, "data_collator": trainer.data_collator, **stoppers_of(trainer)}
        loss = getattr(trainer, "compute_loss_func", None)
        traits = survey(**changing, train_dataset=trainer.train_dataset, compute_loss_func=loss, Trainer=type(trainer))
        if trainer.args.metric_for_best_model:  # else an evaluation only shows something
            # Of a metric only the code counts, since its objects hold the scores so far and the names of their files.
            judges = survey(compute_metrics=trainer.compute_metrics)
            judges = {name: each for name, each in judges.items() if each.sort == "code"}
            traits = judges | survey(eval_dataset=trainer.eval_dataset) | traits
        is_loaded = name_of(trainer.model, running) in above.loaded_models()
        _excuse_what_is_restored(traits, trainer.model, is_loaded=is_loaded, is_late=is_late)
        traits |= seeds.traits(None)
        self._as_new: dict[KnownObject, dict[str, Trait]] = {}
        for name, value in changing.items():
            known = edits.recognise(name, value, registry.known_objects, registry.container_ids)
            own = {key: each for key, each in traits.items() if (each.live.variable or "model") == name}
            self._as_new[known] = _as_they_began(own, view.as_new.get(known))
            traits = {key: each for key, each in traits.items() if key not in own} | self._as_new[known]
        self._identity = Identity(traits, this_machine())
        self._identity.let_go()
        if ranks := current_ranks():  # which must choose one run, though each may have data and shards of its own
            self._identity = Identity.from_data(ranks.gather("describing the Trainer", self.as_data())[0])

    def as_data(self) -> dict[str, Any]:
        return self._identity.as_data()

    def begin(self) -> None:
        """Remembers how the objects that training changes have looked, for when the Trainer's cell is run again."""
        self._view.as_new.update(self._as_new)

    def edits_since(self, saved: Any) -> list[Edit]:
        """`saved` is what `as_data()` gave. A checkpoint may have none."""
        found = []
        with suppress(AttributeError, KeyError, TypeError):
            found = self._identity.differences_from(Identity.from_data(saved))
        found = [each for each in found if ("seed" if each.sort == "seed" else each.variable) not in self._ignore]
        if not found:
            return []
        fits = not any(each.variable == "model" and each.sort in ("class", "weights") for each in found)
        edit = Edit(wording.for_a_name(found), "value" if fits else object_settings.KIND, "#", "#", is_used=True)
        return [edit._replace(words=wording.sentence(found), cause=wording.likely_cause(found))]


def _excuse_what_is_restored(traits: dict[str, Trait], model: Any, *, is_loaded: bool, is_late: bool) -> None:
    """Lets the weights differ by chance that a checkpoint replaces. Of a model with an adapter, it has no others."""
    has_an_adapter, tokens = hasattr(model, "peft_config"), None
    with suppress(AttributeError, NotImplementedError):
        tokens = model.get_input_embeddings().num_embeddings
    for name, trait in list(traits.items()):
        if trait.sort == "weights" and trait.live.variable == "model":
            is_unused = ".original_module." in name  # a head, of which the adapter has a copy
            trait.is_saved = not has_an_adapter or is_unused or not trait.shown.startswith("frozen")
            trait.is_loaded = is_loaded
            if is_late or re.search(rf"\[{tokens}\b", trait.shown):  # the rows of added tokens are drawn at random
                trait.sample = None
        elif name.endswith(".problem_type") and trait.shown == "None":  # the first batch sets it
            del traits[name]


def _as_they_began(now: dict[str, Trait], began: Mapping[str, Trait] | None) -> dict[str, Trait]:
    """Takes back what training may have done to an object, which leaves its code, its layers and what is frozen."""
    if began is None:
        return now
    traits = {name: each for name, each in began.items() if each.sort not in ("code", "class", "weights")}
    for name, each in now.items():
        if each.sort in ("code", "class", "weights") and name not in traits:
            traits[name] = began[name] if name in began and began[name].sums == each.sums else each
    return traits
