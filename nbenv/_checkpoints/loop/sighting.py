"""Finds the identity of a loop that is about to begin, also where its cell has run before in this kernel."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbenv._checkpoints.identity import seeds
from nbenv._checkpoints.identity.identity import Identity, this_machine
from nbenv._checkpoints.identity.loop_survey import Survey
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.identity.traits import Trait
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.turns import Past, Turn
from nbenv._checkpoints.registry import Registry

_OF_CONTENT = ("data", "array", "weights")


@dataclass
class Sighting:
    """A loop as it is now."""

    identity: Identity
    objects: dict[str, int]  # the ids of its variables' values
    optimized: set[int]  # the ids of the weights that an optimizer has
    subsets: list[Any]  # that an unseeded `random_split` has drawn
    stuck: list[str]  # the variables that are as an earlier time has left them, since that cannot be undone


def sight(
    level: Level,
    state: Mapping[str, Any],
    turn: Turn,
    texts: Texts,
    registry: Registry,
    undone: Past | None = None,
    stuck: Collection[str] = (),
) -> Sighting:
    """`undone` is the earlier time whose changes have just been taken back."""
    survey = Survey(level.statements, level.options.ignore, texts, registry.trained)
    traits = survey.find(level.feed.iterable, state, are_items_checked=level.feed.checks_its_items)
    objects, ran = survey.code.objects, seeds.code_before(level.statements[0].frame, turn.cells)
    same = _still_the_same(objects, undone, turn) if undone else set()
    if "seed" not in level.options.ignore:
        is_intact = bool(same) and same == objects.keys()
        traits |= _seeds(ran, undone.identity.traits if undone and is_intact else None)
    subsets = [trait for trait in traits.values() if trait.live.subset is not None]
    drawn = [trait.live.subset for trait in subsets] if subsets and seeds.splits_at_random(ran) else []
    for trait in subsets if drawn else ():
        trait.may_be_drawn = trait.is_saved = True
        if trait.live.subset in registry.used_subsets:  # an earlier loop has relied on these rows
            trait.live = trait.live._replace(subset=None)
    if undone:
        _as_they_began(traits, undone, stuck, same, registry)
    return Sighting(Identity(traits, this_machine()), objects, survey.objects.optimized, drawn, list(stuck))


def _still_the_same(objects: Mapping[str, int], past: Past, turn: Turn) -> set[str]:
    """Names the variables that hold the very objects that they held. An id alone may have been used again."""
    assigned = seeds.assigned_since(past.cells_before, turn.cells)
    return {name for name, each in objects.items() if past.objects.get(name) == each and name not in assigned}


def _seeds(ran: list[seeds.Ran], earlier: Mapping[str, Trait] | None) -> dict[str, Trait]:
    """With `earlier` traits, only the loop's cell is run again, and no seed of a cell below counts."""
    found = seeds.seeds_in(ran if earlier is None else [each for each in ran if each.is_in_this_cell])
    traits = {
        f"{library} seed": Trait(
            "seed", [str(numbers)], numbers[0] if len(numbers) == 1 else str(numbers), is_required=True
        )
        for library, numbers in found.items()
    }
    kept = {name: trait for name, trait in (earlier or {}).items() if name.endswith(" seed")}
    return kept | traits if earlier is None or seeds.sets_a_seed(ran) else kept


def _as_they_began(
    traits: dict[str, Trait], past: Past, stuck: Collection[str], same: set[str], registry: Registry
) -> None:
    """Gives the traits that they had to what is still as the loop left it, or as it was at another of its epochs."""
    all_ = list(registry.trained)
    since = all_[all_.index(past.trained) + 1 :] if past.trained in all_ else []
    above = {each for each in since if each.order < past.trained.order}  # a cell above has trained it anew
    own = {trait.live.variable for trait in traits.values() if past.trained in trait.live.known_by}
    own -= {trait.live.variable for trait in traits.values() if not above.isdisjoint(trait.live.known_by)}
    own &= same
    for name, old in past.identity.traits.items():
        is_stuck = old.live.variable in stuck and old.sort in _OF_CONTENT
        if name in traits and (is_stuck or (old.live.variable in own and old.is_saved)):
            traits[name] = replace(old, live=traits[name].live)
