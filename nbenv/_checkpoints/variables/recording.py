"""Writes down what a loop has changed.

A record is a JSON text and a list of its arrays. Its `entries` are the values, and its `patches` the changes to those
that were there before the loop. Plain rows of a long container go in blocks, as pickles that may name no code.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._base.words import MIB
from nbenv._checkpoints.state import machine_parts, read_only_weights, rows
from nbenv._checkpoints.state.walk import PLAIN, are_plain
from nbenv._checkpoints.variables import arrays, kept_workers, kinds
from nbenv._checkpoints.variables.entries import (
    LARGE,
    LEFT,
    MANY,
    SAME,
    TINY,
    Entries,
    Record,
    TooLarge,
    Unsavable,
    generator_state,
    position_of,
)
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.kinds import Content, Kind
from nbenv._checkpoints.variables.loop_variables import (
    ITEMS,
    STREAM,
    Homes,
    Variables,
    is_appending,
    refusal,
)
from nbenv._checkpoints.variables.reach import GONE, Node, Step, is_same, may_be_an_id
from nbenv._checkpoints.variables.stack import Stack
from nbenv._checkpoints.variables.switches import SWITCHES

# A "mark" holds only the small values. It lets a resume run the code between two loops as it ran the first time.
Purpose = Literal["save", "save with temporaries", "mark", "mark at an end"]
_LARGEST_ITEMS, _MOST_TEMPORARIES = 16 * MIB, 100_000_000
_ALWAYS_WRITTEN = (Kind.GENERATOR, Kind.POSITIONED)  # the next run may begin with another seed or position


class Recorder:
    """Makes one record."""

    def __init__(self, variables: Variables, stack: Stack, homes: Homes | None, purpose: Purpose) -> None:
        self._variables, self._stack, self._purpose = variables, stack, purpose
        self._is_mark, self._record = purpose.startswith("mark"), Record("", [])
        self._entries = Entries(self._record, variables, homes, is_mark=self._is_mark)
        self._patches: list[dict[str, Any]] = []
        self._temporaries: list[tuple[str, Any, bool, dict[str, Any]]] = []
        self._patched_items: set[int] = set()
        self._tensors: dict[object, Any] = {}  # for each piece of memory, the first weight that has it

    def record(self) -> Record:
        """Raises NbenvError for a change that cannot be saved."""
        variables, record = self._variables, self._record
        variables.require_no_new_module()
        if not self._is_mark:
            variables.changes.wait()
        scopes = variables.reach.scopes
        new = [Node(scope, Kind.HOLDER, None, ("scope", scope.label)) for scope in self._stack.scopes]
        for node in scopes.values():
            self._patch_scope(node, node.attributes)
        for node in new:
            if node.step[1] not in scopes:
                self._patch_scope(node, {})
        for node in list(variables.reach.nodes.values()):
            is_watched = id(node.value) in variables.changes.watches
            if node.parent and (is_watched or node.kind not in (Kind.VALUE, Kind.OUTPUT, Kind.FIXED)):
                self._patch(node)
        self._add_temporaries()
        handled = [self._describe_handled(*each) for each in self._entries.handled]
        workers = self._describe_workers()
        self._entries.resolve_ids()
        names = [name for name in dict.fromkeys(record.names) if name]
        content = {"entries": self._entries.table, "patches": self._patches, "handled": handled, "workers": workers}
        record.text, record.names = json.dumps(content, separators=(",", ":")), names
        record.old = list(self._entries.old.values())
        if not self._is_mark:
            old = (node.value for node in variables.reach.nodes.values())
            record.loss_scales = machine_parts.loss_scales([*old, *self._entries.values_so_far()])
        return record

    def _patch_scope(self, node: Node, before: dict[str, Any]) -> None:
        scope: Scope = node.value
        now, changed = scope.read(), dict[str, Any]()
        patch: dict[str, Any] = {
            "of": self._entries.add_old(node),
            "attributes": changed,
            "deleted": [n for n in before if n not in now],
        }
        self._patches.append(patch)
        for name, value in now.items():
            if before.get(name, GONE) is value and ("attribute", name) not in node.restored:
                continue
            self._entries.variable, changed[name] = name, LEFT
            if name in self._variables.ignored or not name.isidentifier():
                continue
            if scope.label.startswith((ITEMS, STREAM, SWITCHES)):
                limit = _LARGEST_ITEMS if scope.label.startswith(ITEMS) else LARGE
                changed[name] = self._attempt(value, limit, on_failure=lambda error: None)
                if changed[name] is LEFT and scope.label.startswith(ITEMS) and not self._is_mark:
                    patch["sample"] = self._variables.sample_of_new_arrays(value)
            elif name in self._variables.clocks:
                patch.setdefault("clocks", {})[name] = self._attempt(value, TINY, on_failure=lambda error: None)
            elif self._variables.fate(self._stack, scope, name) == "read":
                changed[name] = self._variable_that_is_read(scope, name, value, patch)
                if name in patch["deleted"]:
                    del changed[name]
            elif not self._is_mark:
                is_kept = self._variables.fate(self._stack, scope, name, goes_on=True) == "kept"
                self._temporaries.append((name, value, is_kept, patch))

    def _variable_that_is_read(self, scope: Scope, name: str, value: Any, patch: dict[str, Any]) -> Any:
        def fail(error: Exception) -> None:
            if self._purpose == "mark at an end":
                if isinstance(error, Unsavable) or self._stack.is_about_to_return(scope):
                    self._record.gap = name
            elif isinstance(error, Unsavable):
                if self._variables.fate(self._stack, scope, name, goes_on=True) == "read":
                    raise refusal(name, error.value, error.way) from None
                if not self._is_mark:  # only the code after the loop reads it, and must not find an older value
                    self._record.gap = name
                    self._record.left_out.append(name)
                    patch["deleted"].append(name)

        self._entries.has_left_out = False
        reference = self._attempt(value, float("inf"), on_failure=fail)
        if self._entries.has_left_out:
            fail(TooLarge())
        if reference is not LEFT:
            self._record.names.append(name)
        return reference

    def _add_temporaries(self) -> None:
        """Adds the variables that the loop assigns before it reads them, as far as there is room."""
        room = _MOST_TEMPORARIES if self._purpose == "save with temporaries" else 0
        self._entries.variable = ""
        for name, value, is_kept, patch in self._temporaries:
            before, failures = self._record.size, list[Exception]()
            reference = self._attempt(value, float("inf") if is_kept else max(room, LARGE), on_failure=failures.append)
            room -= self._record.size - before
            patch["attributes"][name] = reference
            patch.setdefault("temporaries", []).append(name)
            if failures:
                del patch["attributes"][name]
                patch["deleted"].append(name)
                is_data = kinds.kind_of(value) not in (Kind.FILE, Kind.ITERATOR, Kind.CODE, Kind.OUTSIDE)
                self._record.left_out += [name] if is_data else []

    def _patch(self, node: Node, *, is_whole: bool = False) -> None:
        """Writes the changes of one value. An item of data is written whole, since nothing is known of how it was."""
        variables, value = self._variables, node.value
        watch = variables.changes.watches.get(id(value))
        is_left_out = self._is_mark and kinds.is_parameter(value)
        has_changed = is_whole or bool(watch and not is_left_out and watch.look(is_thorough=not self._is_mark))
        is_named = id(value) in variables.always_saved
        attributes, content = kinds.attributes_of(value, node.kind), kinds.content_of(value, node.kind)
        is_as_it_was = is_same(node.attributes, attributes) and is_same(node.content, content)
        has_other_parts = not is_as_it_was or bool(node.restored)
        is_handled = id(value) in variables.with_state_dict
        if node.kind is Kind.FILE and is_appending(value) and not variables.is_ignored(node):
            self._record.files.append(value)
        if not (has_changed or has_other_parts or is_named or is_handled or node.kind in _ALWAYS_WRITTEN):
            return
        if variables.is_ignored(node):
            self._patches.append({"of": self._entries.add_old(node), "left": True})
            return
        self._entries.variable = node.variable
        patch: dict[str, Any] = {"of": self._entries.add_old(node), "was": node.type.__name__, "whole": is_whole}
        if self._is_mark and any(_is_weights(each) for each in node.lineage()):
            self._patches.append({**patch, "left": True})
            return
        if node.kind is Kind.OPAQUE and has_changed and not variables.falls_back_on_state_dict(node):
            raise refusal(node.name, value)
        if has_changed and read_only_weights.is_quantized(value):
            raise refusal(node.name, value)
        if watch and watch.is_compiled_anew():
            raise NbenvError(
                f"The loop has compiled `{node.name}` again, which a checkpoint cannot repeat. Write one loop for "
                "each phase, and call compile() between them."
            )
        if node.kind is Kind.VALUE and has_changed:
            patch["picture"] = self._guarded(node, lambda: self._entries.reference(value.copy()))
        elif node.kind is Kind.GENERATOR:
            patch["generator"] = self._guarded(node, lambda: generator_state(value))
        elif node.kind is Kind.POSITIONED:
            patch["position"] = self._slot(node, "", position_of(value))
        elif node.kind is Kind.ARRAY and (has_changed or is_named) and arrays.can_change(value):
            patch["form"] = watch.form if watch else arrays.form_of(value)
            patch["values"] = self._guarded(node, lambda: self._entries.values(value))
            patch["device"] = str(value.device) if kinds.is_tensor(value) and watch and watch.has_moved else None
            patch["is_cast"] = kinds.is_tensor(value) and (watch is None or watch.is_cast)
            if kinds.is_parameter(value) and (span := arrays.span_of(value)):  # as after `a.data = b.data`
                first = self._tensors.setdefault((span, value.shape, value.stride()), patch["of"])
                if first is not patch["of"]:
                    patch["shares"] = first
        elif node.kind is Kind.HOLDER and type(value) is not node.type:  # as a lazy layer does at its first batch
            patch["class"] = self._slot(node, "", type(value))
        if node.is_data and (has_changed or is_named) and not self._is_mark:
            is_whole = patch["data"] = self._patch_items_of_data(node, patch)
        before: Any = {} if patch["whole"] else node.attributes
        if changed := {
            name: item for name, item in attributes.items() if self._differs(node, before, ("attribute", name), item)
        }:
            patch["attributes"] = {name: self._slot(node, f".{name}", item) for name, item in changed.items()}
        if deleted := [name for name in before if name not in attributes]:
            patch["deleted"] = deleted
        if node.kind is Kind.HOLDER and content is not None:
            self._patch_content(node, content, patch, is_whole=is_whole)
        if has_changed or has_other_parts:
            self._record.names.append("" if node.lineage()[0].step[1].startswith(ITEMS) else node.variable)
        is_handled = id(value) in variables.with_state_dict or node.kind is Kind.HANDLED
        if is_handled and not self._is_mark:
            self._entries.handled.append((patch["of"][0], node.name, value))
        if len(patch) > 3:
            is_scalers = any(machine_parts.is_scaling(each.value) for each in node.lineage())
            self._patches.append({**patch, "is_scalers": True} if is_scalers else patch)

    def _patch_items_of_data(self, node: Node, patch: dict[str, Any]) -> bool:
        """Writes each item of a long container that something inside has changed. Returns whether tuples were met."""
        has_tuples = not node.has_places
        for item in self._patch_rows(node, patch) if node.has_places else ():
            if type(item) in PLAIN or id(item) in self._variables.reach.nodes or id(item) in self._patched_items:
                continue
            self._patched_items.add(id(item))
            child = self._variables.reach.node_of(item)
            if child and child.kind in (Kind.HOLDER, Kind.ARRAY, Kind.GENERATOR):
                self._patch(child, is_whole=True)
            has_tuples |= bool(child and child.kind is Kind.TUPLE)
        return has_tuples

    def _patch_rows(self, node: Node, patch: dict[str, Any]) -> Iterator[Any]:
        """Writes the items that are plain lists and dicts in blocks, and yields the other items, and the keys."""
        content = node.content or []
        keys, items = (list(content), list(content.values())) if isinstance(content, dict) else ([], content)
        for start, block in rows.in_blocks(items):
            own_keys, ids = keys[start : start + rows.BLOCK], set(map(id, block))
            has_names = all(type(key) is str or (type(key) is int and not may_be_an_id(key)) for key in own_keys)
            are_free = self._patched_items.isdisjoint(ids) and self._variables.reach.nodes.keys().isdisjoint(ids)
            fits = has_names and are_free and {dict, list}.issuperset(map(type, block))
            if fits and (number := self._entries.rows(block, ids)) is not None:
                places = self._entries.content(own_keys) or {"from": start, "count": len(block)}
                patch.setdefault("rows", []).append([number, places])
                self._patched_items |= ids
            else:
                yield from (*own_keys, *block)

    def _patch_content(self, node: Node, content: Content, patch: dict[str, Any], *, is_whole: bool) -> None:
        is_kept = id(node.value) in self._variables.named_containers or ("content", None) in node.restored
        if not isinstance(content, dict) or is_whole or self._is_a_table(content):
            if is_whole or is_kept or not is_same(node.content, content):
                patch["content"] = self._guarded(node, lambda: self._entries.content(content))
            return
        before: Any = node.content
        changed = {key for key, item in content.items() if self._differs(node, before, ("item", key), item)}
        if not changed and is_same(before, content):
            return

        def pairs() -> list[Any]:
            kept = [self._entries.reference(key) for key in content]
            gone = [self._entries.reference(key) for key in before if key not in content]
            return [kept, gone]

        if (keys := self._guarded(node, pairs)) is LEFT:
            patch["content"] = LEFT
            return
        values = [self._slot(node, f"[{_spell(k)}]", item) if k in changed else SAME for k, item in content.items()]
        patch["content"] = {"keys": keys[0], "values": values, "deleted": keys[1]}

    def _is_a_table(self, content: dict[Any, Any]) -> bool:
        """Whether a dict has so many plain values or rows that it is written whole, and not key by key."""
        if len(content) <= MANY:
            return False
        return are_plain(content.values()) or (rows.are_rows(content.values()) and not self._is_mark)

    def _differs(self, node: Node, before: dict[Any, Any], step: Step, item: Any) -> bool:
        variables = self._variables
        if (
            before.get(step[1], GONE) is not item
            or step in node.restored
            or id(node.value) in variables.named_containers
        ):
            return True
        return id(item) in variables.always_saved and variables.reach.nodes[id(item)].kind is Kind.VALUE

    def _slot(self, node: Node, step: str, value: Any) -> Any:
        is_simple = type(value) in PLAIN and not may_be_an_id(value)
        if is_simple and not self._entries.has_secrets and not self._variables.ignored:
            return value
        if self._variables.ignored and node.name + step in self._variables.ignored:
            return LEFT
        return self._guarded(node, lambda: self._entries.reference(value, may_be_left=True), step)

    def _guarded(self, node: Node, write: Callable[[], Any], step: str = "") -> Any:
        """Writes a part of a value that was there, and refuses the loop if that cannot be done."""

        def fail(error: Exception) -> None:
            if not isinstance(error, Unsavable) or self._variables.falls_back_on_state_dict(node):
                return
            if self._purpose != "mark at an end":
                raise refusal(node.name + step, error.value, error.way) from None
            self._record.gap = node.name

        return self._entries.all_or_nothing(write, float("inf"), fail)

    def _attempt(self, value: Any, limit: float, *, on_failure: Callable[[Exception], None]) -> Any:
        return self._entries.all_or_nothing(lambda: self._entries.reference(value, may_be_left=True), limit, on_failure)

    def _describe_workers(self) -> list[Any]:
        """Writes each loader that has persistent workers, with their states."""
        nodes, entries, described = self._variables.reach.nodes, self._entries, []
        old = (node.value for node in nodes.values() if "_iterator" in node.attributes)
        new = (value for value in entries.values_so_far() if id(value) not in nodes)
        for loader in (*old, *new) if "torch" in sys.modules else ():
            iterator, node = kept_workers.iterator_of(loader), nodes.get(id(loader))
            if iterator is None or (node and self._variables.is_ignored(node)):
                continue
            if kept_workers.IS_READ not in vars(iterator) or self._purpose == "mark at an end":
                states = [entries.add(["leaf", entries.leaf(each)]) for each in kept_workers.capture(loader)]
                described.append([entries.reference(loader), states])
        return described

    def _describe_handled(self, number: int, name: str, value: Any) -> dict[str, Any]:
        named = self._variables.reach.scopes.get("state")
        given = [key for key, each in named.value.read().items() if each is value] if named else []
        name = given[0] if given else f"{name} ({number})"
        self._record.handled[name] = value
        described: dict[str, Any] = {"of": [number], "name": name}
        if is_a(value, "torch.nn", "Module"):
            described["training"] = [layer.training for layer in value.modules()]
            gradients = {str(n): each.grad for n, each in enumerate(value.parameters()) if each.grad is not None}
            shared = {key: each for key, each in gradients.items() if hasattr(each, "to_local")}
            described["shared"] = list(shared)
            described["own"] = {
                key: self._entries.reference(each) for key, each in gradients.items() if key not in shared
            }
            if shared:
                self._record.handled[f"{name} gradients"] = shared
        return described


def _is_weights(node: Node) -> bool:
    is_state = node.parent and node.step[1] == "state" and kinds.is_optimizer(node.parent.value)
    return bool(is_state) or kinds.is_parameter(node.value)


def _spell(key: object) -> str:
    return repr(key) if type(key) in PLAIN else "..."
