"""Puts a record's changes back: in place what was changed in place, and by its name what was bound anew."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.words import with_article
from nbenv._checkpoints.state import machine_parts, state, torch_handlers
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.state_errors import Misfit, a_kind
from nbenv._checkpoints.state.walk import Pending
from nbenv._checkpoints.variables import arrays, kept_workers, kinds
from nbenv._checkpoints.variables.entries import LEFT, SAME, Record
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.kinds import WRAPPED, Kind
from nbenv._checkpoints.variables.loop_variables import ITEMS, STREAM, Homes, Variables
from nbenv._checkpoints.variables.moving import Move
from nbenv._checkpoints.variables.reach import GONE, Missing, Node, Step, is_same
from nbenv._checkpoints.variables.rebuilding import NO_VALUE, Made, Moment, Rebuilder, set_position
from nbenv._checkpoints.variables.switches import Switches


class Restorer:
    """Puts one record back, once."""

    def __init__(
        self,
        variables: Variables,
        record: Record,
        scopes: Sequence[Scope],
        homes: Homes | None,
        moment: Moment,
        move: Move,
        made: Made | None = None,
    ) -> None:
        self._move, self._saved_types = move, dict[int, Any]()  # the second by the id of each tensor
        self._variables, self._record = variables, json.loads(record.text)
        self._is_mark, self._is_final = moment == "at a mark", moment == "at the checkpoint"
        self._entries = self._record["entries"]
        self._rebuilder = Rebuilder(
            variables, self._entries, record.leaves, scopes, homes, moment, Made() if made is None else made, move
        )

    def restore(self, *, only: Collection[str] | None = None) -> None:
        """Also undoes each change that the record does not have. `only` limits it to some variables. Raises Misfit."""
        patches: dict[int, tuple[Node, dict[str, Any]]] = {}
        for patch in self._record["patches"]:
            try:
                node = self._target(patch)
            except Missing:
                is_optional = self._entries[patch["of"][0]][0] == "scope" or "is_scalers" in patch
                if self._is_final and only is None and not is_optional:
                    raise
            else:
                if "is_scalers" not in patch or any(machine_parts.is_scaling(each.value) for each in node.lineage()):
                    patches[id(node.value)] = node, patch
        others: list[tuple[Node, dict[str, Any]]] = [
            (node, {}) for key, node in self._variables.reach.nodes.items() if key not in patches
        ]
        for node, patch in (*patches.values(), *others):
            is_wanted = only is None or not node.parent or node.variable in only
            if type(node.value) is Switches and not (self._is_mark or self._is_final):
                continue  # should the way end in an error, the cell is not left without gradients
            if is_wanted and not patch.get("left") and not self._variables.is_ignored(node):
                self._put_back(node, patch, only)
        for value in self._rebuilder.filled:
            if kinds.is_optimizer(value):
                self._settle_optimizer(value)
            else:
                kept_workers.start(value)
        for loader, states in self._record.get("workers", ()) if only is None else ():
            kept_workers.put_back(self._rebuilder.slot(loader, None), list(map(self._rebuilder.value, states)))
        for node, patch in patches.values():
            if self._is_final and "sample" in patch:
                self._require_the_same_sample(node.value.read()["items"], patch["sample"])

    def _settle_optimizer(self, optimizer: Any) -> None:
        """Moves an optimizer's state to where, and to the precision in which, it would have made that here."""
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        for group in optimizer.param_groups:
            if group.get("capturable") and all(weight.is_cpu for weight in group["params"]):
                group["capturable"] = False  # as torch.compile has set it on a GPU
            for weight in group["params"]:
                values, as_saved = optimizer.state.get(weight, {}), (weight.shape, self._saved_types.get(id(weight)))
                for name, item in [each for each in values.items() if kinds.is_tensor(each[1])]:
                    follows_the_weight = is_torchs and name != "step" and (item.shape, item.dtype) == as_saved
                    device = _device_for(name, item, weight, group, is_torchs=is_torchs)
                    values[name] = item.to(device, weight.dtype if follows_the_weight else item.dtype)
                    self._rebuilder.keep_for_the_next_restore(item, values[name])

    def rescale_gradients(self, saved: list[float]) -> None:
        """Fits the gradients that are being added up to this machine's scaler, or to its having none."""
        values = {id(each): each for each in (*self._move.values, *self._rebuilder.values_so_far())}.values()
        if (now := machine_parts.loss_scales(values)) == saved:
            return
        for each in values:
            if kinds.is_tensor(each) and each.is_leaf and each.grad is not None:
                if len(now) == len(saved) == 1 and saved[0]:
                    each.grad.mul_(now[0] / saved[0])
                else:  # nothing tells which of several scalers a gradient belongs to
                    each.grad.zero_()

    def _require_the_same_sample(self, items: Any, saved: list[float]) -> None:
        """Another machine may round otherwise."""
        now, numpy = self._variables.sample_of_new_arrays(items), sys.modules.get("numpy")
        if len(now) != len(saved) or (numpy and not numpy.allclose(now, saved, 1e-3, 1e-4, equal_nan=True)):
            raise NbenvError(
                "The inner loop's items are not those of the checkpoint. They were too large to be saved, and are made "
                "from something that the loop has changed since. Keep them in a global variable, which is saved, and "
                "start over."
            )

    def handled_objects(self) -> dict[str, Any]:
        """Returns what a state has to restore, by name, and puts back what their own states leave out."""
        objects = {}
        for described in self._record["handled"]:
            try:
                value = objects[described["name"]] = self._rebuilder.value(described["of"])
            except Missing:
                if self._is_final:
                    raise
                continue
            if "training" in described:
                objects |= self._put_back_mid_step(value, described)
        return objects

    def _put_back_mid_step(self, model: Any, described: Mapping[str, Any]) -> dict[str, Any]:
        for layer, is_training in zip(model.modules(), described["training"], strict=False):
            layer.training = is_training
        shared = {}
        for number, parameter in enumerate(model.parameters()):
            parameter.grad, own = None, described["own"].get(str(number))
            if str(number) in described["shared"]:
                shared[str(number)] = parameter.grad = sys.modules["torch"].zeros_like(parameter)
            elif own and self._rebuilder.value(own).shape == parameter.shape:
                parameter.grad = self._rebuilder.value(own).to(parameter.device)
        return {f"{described['name']} gradients": shared} if shared else {}

    def _target(self, patch: Mapping[str, Any]) -> Node:
        node = self._rebuilder.node(patch["of"][0])
        while node.kind is Kind.WRAPPER:
            node = self._variables.reach.child(node, ("link", WRAPPED))
        if patch.get("was", node.type.__name__) != node.type.__name__:
            raise Misfit(f"its {node.name} is {with_article(patch['was'])}, not {a_kind(node.value)}")
        watch = self._variables.changes.watches.get(id(node.value))
        if watch and patch.get("form", watch.form) != watch.form:
            raise Misfit(f"its {node.name} has {patch['form']}, not {watch.form.removeprefix('the shape ')}")
        return node

    def _put_back(self, node: Node, patch: Mapping[str, Any], only: Collection[str] | None) -> None:
        value, watch = node.value, self._variables.changes.watches.get(id(node.value))
        if patch:
            self._move.come_to(node)
        if "generator" in patch:
            state.revive(Pending(*patch["generator"]), value)
        elif patch.get("picture", LEFT) != LEFT:
            picture = self._rebuilder.value(patch["picture"])
            if (value.size, value.mode) == (picture.size, picture.mode):
                value.paste(picture)  # in the memory that an ImageDraw may be holding
            else:  # as after thumbnail()
                value.load()
                vars(value).update(vars(picture))
        elif patch.get("position", LEFT) != LEFT:
            set_position(value, self._rebuilder.value(patch["position"]))
        elif patch.get("values", LEFT) != LEFT:
            if patch["device"]:
                value.data = value.data.to(torch_handlers.device_named(patch["device"]) or "cpu")
            values = self._rebuilder.value(patch["values"])
            if kinds.is_tensor(value) and value.is_floating_point() and not patch["is_cast"]:
                self._saved_types[id(value)] = values.dtype
                values = values.to(value.dtype)  # the precision is the machine's
            arrays.fill(value, values.copy() if is_table(values) else values)
            if "shares" in patch:
                value.data = self._rebuilder.value(patch["shares"]).data
        elif "values" not in patch and watch and watch.is_array and watch.copy is not None and not self._is_mark:
            if watch.sum_up() != watch.total:
                arrays.fill(value, arrays.copy_of(watch.copy))
        elif patch.get("class", LEFT) != LEFT:
            value.__class__ = self._rebuilder.value(patch["class"])
        if watch and not self._is_mark and not patch.keys().isdisjoint(("values", "data", "picture")):
            watch.has_changed = True
        for block, places in patch.get("rows", ()):
            self._put_back_rows(node, self._rebuilder.value([block]), places)
        if node.kind in (Kind.HOLDER, Kind.ARRAY, Kind.CODE):
            self._put_back_attributes(node, patch, None if node.parent else only)
        if node.kind is Kind.HOLDER and node.content is not None:
            self._put_back_content(node, patch)

    def _put_back_rows(self, node: Node, saved: list[Any], places: Any) -> None:
        """Fills a block of a long container's rows."""
        for row, content in zip(self._rebuilder.items_of(node, places), saved, strict=True):
            if type(row) is not type(content):
                raise Misfit(f"its {node.name} holds {a_kind(content)} in the place of {a_kind(row)}")
            kinds.set_content(row, content)

    def _put_back_attributes(self, node: Node, patch: Mapping[str, Any], only: Collection[str] | None) -> None:
        live, is_scope = kinds.attributes_of(node.value, node.kind), not node.parent
        if not patch and is_same(node.attributes, live):
            return
        wanted = {} if patch.get("whole") else dict(node.attributes)
        if is_scope and (node.step[1] not in self._variables.reach.scopes or not self._is_final or not patch):
            wanted = live | wanted
        for name in patch.get("deleted", ()) if self._is_final or not is_scope else ():
            wanted.pop(name, None)
        # A clock goes on from the present, unless the code has not set it yet.
        clocks = {name: each for name, each in patch.get("clocks", {}).items() if name not in live}
        for name, reference in {**patch.get("attributes", {}), **clocks}.items():
            is_optional = name in patch.get("temporaries", ()) or str(node.step[1]).startswith((ITEMS, STREAM))
            self._move.come_to(node, name)
            if name not in node.attributes and self._move.keeps(name, live, reference):
                reference = LEFT
            wanted[name] = self._rebuilder.slot(
                reference, live.get(name, NO_VALUE), is_optional=is_optional or only is not None
            )
            if reference != LEFT and self._is_final:
                node.restored.add(("attribute", name))
        if only is not None:
            wanted = {name: (wanted if name in only else live).get(name, NO_VALUE) for name in {**live, **wanted}}
        ignored = self._variables.ignored if is_scope else ()
        self._rebuilder.set_attributes(
            node.value, live, {**wanted, **{name: live.get(name, NO_VALUE) for name in ignored}}
        )

    def _put_back_content(self, node: Node, patch: Mapping[str, Any]) -> None:
        live, saved = kinds.content_of(node.value, node.kind), patch.get("content")
        if saved == LEFT:
            return
        try:
            wanted = node.content if saved is None else self._rebuilder.content(saved, live, node.content)
        except Missing:
            if self._is_final:
                raise
            return
        if saved is not None and self._is_final:
            node.restored.update(_steps_in(saved, wanted))
        if isinstance(wanted, dict) and isinstance(live, dict):
            wanted = {key: live.get(key, NO_VALUE) if item is GONE else item for key, item in wanted.items()}
            wanted = {key: item for key, item in wanted.items() if item is not NO_VALUE}
        elif any(item is GONE for item in wanted or ()):
            return
        if not is_same(live, wanted):
            kinds.set_content(node.value, wanted)
            if node.parent and kinds.is_optimizer(node.parent.value):
                self._rebuilder.filled.append(node.parent.value)


def _steps_in(saved: Any, content: Any) -> list[Step]:
    """Lists the items that a patch has changed: some of a dict's, or all of the content."""
    if not (isinstance(saved, dict) and "deleted" in saved):
        return [("content", None)]
    return [("item", key) for key, each in zip(content, saved["values"], strict=False) if each not in (SAME, LEFT)]


def _device_for(name: str, item: Any, weight: Any, group: dict[str, Any], *, is_torchs: bool) -> Any:
    """Returns the device on which an optimizer would have made a part of its state on this machine."""
    if item.ndim or machine_parts.counts_on_the_device(group) or (name != "step" and not weight.ndim):
        return weight.device
    return "cpu" if name == "step" and is_torchs else item.device
