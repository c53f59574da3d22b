"""Finds the identity of a loop that is about to begin, also where its cell has run before in this kernel."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbenv._checkpoints.identity.above import Above
from nbenv._checkpoints.identity.identity import Identity, this_machine
from nbenv._checkpoints.identity.loop_survey import Survey
from nbenv._checkpoints.identity.seeds import Seeds
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.identity.traits import Trait
from nbenv._checkpoints.identity.values import Values
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.turns import Past, Turn
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.variables.undoing import Stuck

_OF_CONTENT = ("data", "array", "weights")


@dataclass
class Sighting:
    """A loop as it is now."""

    identity: Identity
    objects: dict[str, int]  # the ids of its variables' values
    optimized: set[int]  # the ids of the weights that an optimizer has
    subsets: list[Any]  # that an unseeded `random_split` has drawn
    stuck: list[str]  # the variables that are as an earlier time has left them, since that cannot be undone
    typed: set[str]  # the variables whose numbers stand in the code


def sight(
    level: Level,
    state: Mapping[str, Any],
    turn: Turn,
    texts: Texts,
    registry: Registry,
    undone: Past | None = None,
    stuck: Collection[Stuck] = (),
) -> Sighting:
    """`undone` is the earlier time whose changes have just been taken back."""
    alike = [
        each for turns in registry.turns.values() for each in turns if turn.cell_id and each.cell_id == turn.cell_id
    ]
    own_cells = turn.cells.union(*(each.cells for each in alike))
    above, ignore = Above(level.statements[0].frame, own_cells), level.options.ignore
    seeds = Seeds(above)
    survey = Survey(level.statements, {*ignore, *above.made_for_this_run()}, Values(texts, seeds, registry.trained))
    traits = survey.find(level.feed.iterable, state, are_items_checked=level.feed.checks_its_items)
    objects, same = survey.code.objects, set[str]()
    if undone:  # an id alone may have been used again
        same = {name for name, each in objects.items() if undone.objects.get(name) == each}
        same -= above.assigned_since(undone.cells_before)
    if "seed" not in ignore:
        traits |= seeds.traits(undone.identity.traits if undone and same and same == objects.keys() else None)
    _note_where_weights_are_from(traits.values(), above, seeds)
    subsets = [trait for trait in traits.values() if trait.live.subset is not None]
    drawn = [trait.live.subset for trait in subsets] if subsets and seeds.splits_at_random() else []
    for trait in subsets if drawn else ():
        trait.may_be_drawn = trait.is_saved = True
        if trait.live.subset in registry.used_subsets:  # an earlier loop has relied on these rows
            trait.live = trait.live._replace(subset=None)
    # A model that has been made anew is not stuck, though a graph may keep the weights of the old one alive.
    stuck = [each for each in stuck if each.value is None or each.value in survey.reached or each.variable == "items"]
    if undone:
        _as_they_began(traits, undone, stuck, same, registry)
    names = list(dict.fromkeys(each.variable for each in stuck))
    identity = Identity(traits, this_machine())
    return Sighting(identity, objects, survey.objects.optimized, drawn, names, above.typed_numbers())


def _note_where_weights_are_from(traits: Iterable[Trait], above: Above, seeds: Seeds) -> None:
    if weights := [trait for trait in traits if trait.sort == "weights"]:
        loaded, draws = above.loaded_models(), seeds.draws_of_torch()
        seeded = seeds.made_after_torchs_seed() if draws else ()
        for trait in weights:
            trait.is_loaded = trait.live.variable in loaded
            trait.draws = draws if trait.live.variable in seeded else None


def _as_they_began(
    traits: dict[str, Trait], past: Past, stuck: Collection[Stuck], same: set[str], registry: Registry
) -> None:
    """Gives the traits that they had to what is still as the loop left it, or as it was at another of its epochs."""
    all_ = list(registry.trained)
    since = all_[all_.index(past.trained) + 1 :] if past.trained in all_ else []
    above = {each for each in since if each.order < past.trained.order}  # a cell above has trained it anew
    own = {trait.live.variable for trait in traits.values() if past.trained in trait.live.known_by}
    own -= {trait.live.variable for trait in traits.values() if not above.isdisjoint(trait.live.known_by)}
    own &= same
    values = {each.value for each in stuck}
    left = {each.variable for each in stuck} | {
        each.live.variable for each in traits.values() if each.live.array in values
    }
    for name, old in past.identity.traits.items():
        is_stuck = old.live.variable in left and old.sort in _OF_CONTENT
        if name in traits and (is_stuck or (old.live.variable in own and old.is_saved)):
            traits[name] = replace(old, live=traits[name].live._replace(checksum=None))
