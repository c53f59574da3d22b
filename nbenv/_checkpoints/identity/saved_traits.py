"""Says which starting values a checkpoint replaces, since only those may differ by chance in the next run."""

from collections.abc import Collection, Iterable

from nbenv._base.words import MIB
from nbenv._checkpoints.identity.traits import Trait
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.loop_variables import Variables


class SavedTraits:
    def __init__(self, traits: Iterable[Trait], optimized: Collection[int], variables: Variables) -> None:
        """Also has the loop save those weights of a model in training that have not changed so far."""
        self._variables, nodes = variables, variables.reach.nodes
        of_arrays = [trait for trait in traits if trait.sort in ("array", "weights") and not trait.is_saved]
        self._unsaved = [(trait, trait.live.array in nodes) for trait in of_arrays]
        weights = [
            (trait, nodes[trait.live.array].value)
            for trait, is_reached in self._unsaved
            if is_reached and kinds.is_parameter(nodes[trait.live.array].value)
        ]
        learning = [trait for trait, weight in weights if id(weight) in optimized and weight.requires_grad]
        checksums = {trait.live.checksum for trait in learning if trait.may_be_drawn}
        # A copy of such a model, as a target network is, may first change long after the first save.
        models = {trait.live.variable for trait, _ in weights if trait.live.checksum in checksums}
        drawn = [(trait, weight) for trait, weight in weights if trait.live.variable in models and trait.may_be_drawn]
        frozen = [weight for trait, weight in drawn if trait.live.checksum not in checksums]
        is_little = sum(map(arrays.size_of, frozen)) <= MIB
        for trait, weight in drawn:
            if is_little or trait.live.checksum in checksums:
                variables.always_saved.add(id(weight))

    def note_a_save(self, names: Collection[str]) -> None:
        """`names` are the variables that the save has."""
        unsaved = []
        for trait, is_reached in self._unsaved:
            trait.is_saved = self._is_saved(trait.live.array) if is_reached else trait.live.variable in names
            if not trait.is_saved:
                unsaved.append((trait, is_reached))
            elif trait.live.is_a_buffer:  # such as a running mean, which any trial of the model moves
                trait.sample = None
        self._unsaved = unsaved

    def _is_saved(self, array: int) -> bool:
        variables = self._variables
        node, watch = variables.reach.nodes.get(array), variables.changes.watches.get(array)
        if node is None or array in variables.always_saved or (watch and watch.has_changed):
            return True
        return not kinds.is_parameter(node.value) and not node.is_in_its_place()
