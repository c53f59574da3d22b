"""Walks from a loop's code to all that decides its result, and gives each part a trait under the user's name for it.

This follows less than a loop saves. A method that nothing calls, or a setting that only a print reads, may change.
"""

import os
import re
from collections.abc import Collection, ItemsView, Mapping, Sequence, ValuesView
from itertools import islice
from types import FunctionType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._checkpoints.identity import samples
from nbenv._checkpoints.identity.contents import format_of, is_read_whole
from nbenv._checkpoints.identity.findings import Findings, Way
from nbenv._checkpoints.identity.reached_code import ReachedCode
from nbenv._checkpoints.identity.reached_objects import ReachedObjects
from nbenv._checkpoints.identity.traits import ITEMS, Trait, digest_of
from nbenv._checkpoints.identity.usage import Usage
from nbenv._checkpoints.identity.values import Values, can_grow
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.loop.feeds import base_of
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.bytecode import For
from nbenv._checkpoints.variables.frames import visible_variables
from nbenv._checkpoints.variables.kinds import Kind

_MOST_TRAITS, _MOST_MODELS = 30_000, 100
_MACHINES_VARIABLES = r"(SLURM|CUDA|COLAB|KAGGLE|MASTER|OMP)_\w+|\w*(RANK|WORLD_SIZE|HOME|PATH|DIR|HOSTNAME|USER)"
_MACHINES_CLASSES = ("GradScaler", "autocast", "nullcontext")


class Survey:
    """Finds the traits of one outermost loop, before its first iteration."""

    def __init__(self, statements: Sequence[For], ignore: Collection[str], values: Values) -> None:
        self._statements, self._ignore, self._values = statements, ignore, values
        self._findings, self._usage = Findings(), Usage()
        values.contents.on_code = self._add_code_in_data
        self.code = ReachedCode(statements, self._findings, self._usage)
        self.objects = ReachedObjects(self._findings, self._usage, self.code, self._values)
        self.reached: set[int] = set()  # the ids of the values, once they are found
        self._seen: dict[int, tuple[Any, str]] = {}  # by id: each value, which keeps that its own, and its name

    def find(self, items: Any, state: Mapping[str, Any], *, are_items_checked: bool) -> dict[str, Trait]:
        """`state` has the objects that the user has named. Items that the loop checks itself add only their code."""
        visible = visible_variables(self._statements[0].frame)
        label = next((name for name, value in visible.items() if value is items and name[0] != "_"), ITEMS)
        way = Way(ITEMS, label, label, may_grow=True)
        if not are_items_checked:
            self._findings.add(items, way)
        elif is_a(items, "datasets", "Dataset"):
            self._findings.note(self._values.data(format_of(items)), way)
        elif type(items) in (list, tuple) or isinstance(items, (ValuesView, ItemsView)):
            self._add_models_among(list(islice(items, _MOST_MODELS)), way._replace(may_grow=False))
        self.code.add_the_loop(counts_up=isinstance(items, range) and items.step > 0)
        self._walk()
        self._usage.wholes.update(state)
        for name, value in state.items():
            if id(value) not in self._seen or type(value) is dict:
                self._seen.pop(id(value), None)  # all of a dict is restored, so all of it counts
                self._findings.add(value, Way.from_variable(name))
        self._walk()
        self.objects.add_what_depends_on_all_the_code()
        self._add_environment_variables()
        self._walk()
        traits = {
            re.sub(r"\[#\w+\]", self._key_in_the_code, name): each for name, each in self._findings.traits.items()
        }
        if len(traits) > _MOST_TRAITS:  # another machine may reach the limit at another layer
            for trait in traits.values():
                trait.is_required = False
        self.reached = set(self._seen)
        self._seen.clear()
        self._findings.clear()
        self._values.contents.on_code = None
        return traits

    def _add_models_among(self, items: list[Any], way: Way) -> None:
        """The loop's own check of its items leaves out weights, which may be drawn at random, and all code."""
        self._values.contents.checksum(items[:1])
        for number, item in enumerate(items):
            parts = item.values() if type(item) is dict else item if type(item) in (list, tuple) else [item]
            if type(item) is FunctionType or any(map(object_settings.is_model, islice(parts, _MOST_MODELS))):
                self._findings.add(item, way.on(f"[#{number}]", f"[{number}]"))

    def _add_environment_variables(self) -> None:
        words = self._usage.words
        for name in sorted(words & os.environ.keys()) if {"environ", "getenv"} & words else ():
            if not re.fullmatch(_MACHINES_VARIABLES, name):
                self._findings.add(os.environ[name], Way.from_variable(name))

    def _key_in_the_code(self, step: re.Match[str]) -> str:
        key = self.objects.keys.get(step[0])
        return f"[{key!r}]" if type(key) is str and key in self._usage.words else step[0]

    def _add_code_in_data(self, value: Any) -> None:
        if type(value) is FunctionType:
            self._findings.add(value, Way.from_variable(value.__name__))
        else:
            self.code.add_class(type(value))

    def _walk(self) -> None:
        for value, way in self._findings.waiting():
            if way.label in self._ignore or len(self._findings.traits) > _MOST_TRAITS:
                continue
            if type(value) in PLAIN and not (way.may_grow and type(value) is str):
                self._findings.note(self._values.setting(value, way.last, library=way.library), way)
                continue
            value = base_of(object_settings.unwrapped(value))
            value = value._items if is_a(value, "wandb", "Config") else value  # which is no mere output
            kind = kinds.kind_of(value)
            if kind in (Kind.OUTPUT, Kind.OUTSIDE) or type(value).__name__.endswith(_MACHINES_CLASSES):
                continue
            if id(value) in self._seen and kind not in (Kind.VALUE, Kind.TUPLE):
                self._note_another_name(value, kind, way)
            else:
                self._seen[id(value)] = value, way.name
                with failing_alone(f"Describing a {type(value).__name__}"):  # a library's object may raise anything
                    self._add(value, kind, way)

    def _note_another_name(self, value: Any, kind: Kind, way: Way) -> None:
        first = self._seen[id(value)][1]
        if kind is Kind.CODE and (trait := self._findings.traits.get(first)):
            self._findings.note(Trait(trait.sort, trait.sums, trait.shown), way)
        elif kind in (Kind.HOLDER, Kind.ARRAY, Kind.HANDLED) and first != way.name:
            self._findings.note(Trait("class", [digest_of(first)]), way)

    def _add(self, value: Any, kind: Kind, way: Way) -> None:
        if way.may_grow and can_grow(value):
            self._findings.note(self._values.growing(value), way)
        elif kind is Kind.CODE:
            self.code.add(value, way)
        elif kind in (Kind.ITERATOR, Kind.POSITIONED):
            self.objects.add_iterator(value, way)
        elif kind is Kind.HANDLED:
            self.objects.add_handled(value, way)
        elif kind in (Kind.HOLDER, Kind.TUPLE) and not is_read_whole(value):
            self.objects.add(value, kind, way)
        elif samples.is_array(value):
            is_weights = kinds.is_parameter(value) or way.is_required or way.library.startswith("mlx")
            most = samples.FEW if is_weights or way.is_one_of_many else samples.WHOLE
            self._findings.note(self._values.array(value, most, is_weights=is_weights), way)
            for number, hook in enumerate((kinds.attributes_of(value, kind).get("_backward_hooks") or {}).values()):
                self._findings.add(hook, way.on(f".hooks[{number}]"))
        else:
            self._findings.note(self._values.other(value, kind, way.last), way)
