"""Takes apart the objects and the containers that a loop reaches, so that an edit has a name such as `model.drop.p`."""

import gc
import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any

from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.identity import keras_settings, samples, splits
from nbenv._checkpoints.identity.contents import is_an_address, is_not_content
from nbenv._checkpoints.identity.findings import Findings, Way
from nbenv._checkpoints.identity.reached_code import ReachedCode
from nbenv._checkpoints.identity.traits import ITEMS, Trait, digest_of
from nbenv._checkpoints.identity.usage import Usage
from nbenv._checkpoints.identity.values import Values
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.state import read_only_weights
from nbenv._checkpoints.state.walk import PLAIN, are_plain
from nbenv._checkpoints.variables import kinds, watches
from nbenv._checkpoints.variables.frames import is_users, is_users_class
from nbenv._checkpoints.variables.kinds import Kind

_MOST_PARTS, _FEW_PARTS = 200, 8  # a container that has more than the first is data
_KEEPS_THE_ORDER = r"\w*iterator|zip|map|filter|enumerate|islice|iterrows|itertuples|<genexpr>"
_HAS_TWO_MODES = r"Dropout|BatchNorm|InstanceNorm|RReLU|DropPath|StochasticDepth"
_BARE_BASES = ("object", "Module", "Dataset", "IterableDataset", "Iterable", "Generic", "ABC")


class ReachedObjects:
    def __init__(self, findings: Findings, usage: Usage, code: ReachedCode, values: Values) -> None:
        self._findings, self._usage, self._code, self._values = findings, usage, code, values
        self.optimized: set[int] = set()  # the ids of the weights that an optimizer has
        self.keys: dict[str, Any] = {}  # of dicts, by the step that hides each
        self._offloaded: dict[int, Callable[[], Any]] = {}  # what loads each such weight, by its id
        self._layers: list[tuple[Any, Way]] = []
        self._dicts: list[tuple[Any, dict[Any, Any], Way]] = []

    def add(self, value: Any, kind: Kind, way: Way) -> None:
        if type(value).__module__ not in ("builtins", "collections"):
            self._findings.note_a_class(type(value).__name__.removeprefix("FSDP"), way)
            self._code.add_class(type(value))
        if kinds.is_optimizer(value):
            self._add_optimizer(value, way._replace(library="torch"))
            return
        attributes, content = _attributes_of(value, kind, is_the_items=way.name == ITEMS), kinds.content_of(value, kind)
        if kinds.is_loader(value) and type(value.sampler).__name__ != "SequentialSampler":
            way = way._replace(may_grow=False)
        elif is_a(value, "torch.utils.data", "Subset"):
            way = way._replace(may_grow=False)
            if splits.may_be_drawn(value):
                self._findings.note(self._values.subset(value), way.to_attribute("indices"))
                del attributes["indices"]
        elif is_a(value, "torch.nn", "Module"):
            self._add_layers(value, attributes, way._replace(library="torch", may_grow=False))
        self._add_attributes(value, attributes, way)
        if isinstance(content, dict):
            self._add_dict(value, content, way._replace(may_grow=False))
        elif content is not None:
            self._add_items(value, content, way)

    def _add_layers(self, layer: Any, attributes: dict[str, Any], way: Way) -> None:
        self._offloaded |= {id(empty): load for _, empty, load in read_only_weights.offloaded_in(layer)}
        for part in ("_modules", "_parameters", "_buffers"):
            for key, each in attributes.pop(part, {}).items():
                own = way.to_attribute(key, is_required=each is not None)
                if load := self._offloaded.get(id(each)):
                    self._findings.note(self._values.array(each, samples.FEW, is_weights=True, values=load()), own)
                elif read_only_weights.is_quantized(each):
                    self._findings.note(Trait("data", [read_only_weights.fingerprint_with_scales(each, layer)]), own)
                elif part != "_buffers" or "cache" not in key:  # which is made or grows at the first batch
                    self._findings.add(each, own)
        attributes.pop("_non_persistent_buffers_set", None)
        attributes.pop("training", None)
        self._layers.append((layer, way))

    def _add_attributes(self, value: Any, attributes: dict[str, Any], way: Way) -> None:
        """Of a library's object all may count. Of the user's own, only what some code reads does."""
        kind = type(value)
        is_own = is_users_class(kind) or kind.__name__ in ("Namespace", "SimpleNamespace")
        theirs = [each for each in kind.__mro__ if not is_users_class(each) and each.__name__ not in _BARE_BASES]
        library = theirs[0].__module__ if theirs and (is_users_class(kind) or not is_own) else ""
        is_torchs = is_a(value, "torch.nn", "Module") or is_a(value, "torch.utils.data", "Dataset")
        if is_own and not is_torchs:
            self._usage.note_an_object(kind, way)
        for name, each in attributes.items():
            if name.endswith("_hooks") and isinstance(each, dict):  # whose keys count all that the process has made
                hooks = [
                    hook
                    for hook in each.values()
                    if kinds.is_users_concern(hook) and (type(hook) is not FunctionType or is_users(hook.__globals__))
                ]
                if hooks:
                    self._add_parts(hooks, way.to_attribute(name))
            elif (library or not is_own) and _counts(name, each):
                own = way.to_attribute(name, value, library=library or "torch")
                self._findings.add_if(partial(self._usage.may_use, name), each, own)
            elif is_own:
                is_read = partial(self._usage.reads, name, None if is_torchs or library else way)
                self._findings.add_if(is_read, each, way.to_attribute(name, value, library=""))

    def _add_items(self, value: Any, items: list[Any], way: Way) -> None:
        is_a_set = isinstance(value, (set, frozenset))
        if len(items) <= _FEW_PARTS and are_plain(items) and not is_a_set:
            self._findings.note(self._values.short_list(items, way), way.on("[]", "", place=way.place))
        elif len(items) > _MOST_PARTS or are_plain(items) or is_a_set:
            self._findings.note(self._values.data(value if is_a_set else items), way.on("[]", ""))
        else:
            self._findings.note(Trait("data", [str(len(items))]), way.on("[]", ""))
            names, is_many = getattr(type(value), "_fields", ()), way.is_one_of_many or len(items) > _FEW_PARTS
            for number, item in enumerate(items):
                step = f".{names[number]}" if len(names) == len(items) else f"[{number}]"
                self._findings.add(item, way.on(step, is_one_of_many=is_many))
        if (limit := getattr(value, "maxlen", None)) is not None:
            self._findings.add(limit, way.to_attribute("maxlen"))

    def _add_dict(self, value: Any, content: dict[Any, Any], way: Way) -> None:
        if len(content) > _MOST_PARTS:
            self._findings.note(self._values.data(content), way.on("[]", ""))
            return
        self._dicts.append((value, content, way))
        is_many = way.is_one_of_many or len(content) > _FEW_PARTS
        for number, (key, item) in enumerate(content.items()):
            if type(item) not in PLAIN and not (way.library and type(key) is str and is_not_content(key)):
                is_a_name = type(key) in PLAIN and not is_an_address(key)
                self.keys[step := f"[#{digest_of(repr(key))[:6] if is_a_name else number}]"] = key
                own = way.on(step, f"[{key!r}]" if is_a_name else "[...]", place=(value, key), is_one_of_many=is_many)
                self._findings.add_if(partial(self._usage.looks_up, key, way), item, own)

    def add_what_depends_on_all_the_code(self) -> None:
        self._add_entries_of_dicts()
        words = self._usage.words
        for layer, way in self._layers if words.isdisjoint(("train", "eval")) else ():  # else the loop sets the mode
            has_modes = re.search(_HAS_TWO_MODES, type(layer).__name__) or isinstance(vars(layer).get("dropout"), float)
            if has_modes or ("training" in words and is_users_class(type(layer))):
                self._findings.add(layer.training, way.to_attribute("training", layer))
        self._layers.clear()

    def _add_entries_of_dicts(self) -> None:
        """Names each number or text whose key is in the code. The other keys may be data, so those share one trait."""
        for value, content, way in self._dicts:
            others = []
            for key, item in content.items():
                is_plain = type(item) in PLAIN
                if way.library and type(key) is str and (is_not_content(key) or key.startswith("_")):
                    continue
                if is_plain and type(key) is str and key in self._usage.words:
                    self._findings.add(item, way.on(f"[{key!r}]", last=key, place=(value, key)))
                elif self._usage.looks_up(key, way):
                    trait = self._values.setting(item, str(key)) if is_plain else None
                    name = self._values.contents.checksum(None if is_an_address(key) else key)
                    others += [f"{name} {trait and trait.sums[0]}"] if trait or not is_plain else []
            others = others if way.last in self._usage.iterated else sorted(others)
            others += [str([key for key in content if type(key) is str])] * (way.last in self._usage.iterated)
            place = way.place if way.library and are_plain(content.values()) else None
            self._findings.note(Trait("data", [digest_of(str(others))]), way.on("[]", "", place=place))
        self._dicts.clear()

    def _add_optimizer(self, optimizer: Any, way: Way) -> None:
        groups = optimizer.param_groups
        shapes = [[samples.form_of(each).partition("[")[2] for each in group["params"]] for group in groups]
        self._findings.note(Trait("data", [digest_of(str(shapes))]), way.on(".param_groups"))
        use = "used" if any(optimizer.state.values()) else "new"
        self._findings.note(Trait("class", [use], use), way.on(".state"))
        for number, group in enumerate(groups):
            self.optimized.update(map(id, group["params"]))
            own = way.on(f".param_groups[{number}]") if number else way
            for key, setting in group.items():
                if key not in object_settings.NOT_A_GROUPS_SETTINGS or key == "initial_lr":
                    self._findings.add(object_settings.number_in(setting), own.to_attribute(key, group))

    def add_handled(self, value: Any, way: Way) -> None:
        """Adds a model of Keras's, a scripted one or a sharded one, whose attributes say little."""
        for part, settings in object_settings.describe("", value).items():
            for key, text in settings.items():
                if key == object_settings.KIND:
                    self._findings.note_a_class(text, way.on(part, is_required=bool(part)))
                elif not is_not_content(key):
                    owner = getattr(value, "optimizer", value) if key == "learning_rate" else None
                    trait = Trait("setting", [digest_of(text)], object_settings.number_in_text(text))
                    self._findings.note(trait, way.on(part).to_attribute(key, owner))
        layers = value._flatten_layers() if hasattr(value, "_flatten_layers") else [value]
        numbers = {id(layer): number for number, layer in enumerate(layers)}
        for layer in layers:
            self._code.add_class(type(layer))
            self._add_what_a_layer_holds(layer, numbers, way.on(f".all_layers[{numbers[id(layer)]}]", ".layers"))
        if callable(loss := namespace_of(value).get("loss")):
            self._findings.add(loss, way.on(".loss()", ".loss", library="keras"))
        if is_a(value, "keras", "Layer") or is_a(value, "keras", "Optimizer"):
            for name, part in keras_settings.parts_of(value).items():
                self._findings.add(part, way.to_attribute(name, library="keras", may_grow=False, is_required=True))
        if not kinds.is_sharded(value):
            weights = [each.value for each in value.weights] if hasattr(value, "weights") else watches.weights_of(value)
            for number, weight in enumerate(weights):
                trait = self._values.array(weight, samples.FEW, is_weights=True)
                self._findings.note(trait, way.on(f".weights[{number}]"))

    def _add_what_a_layer_holds(self, layer: Any, numbers: dict[int, int], way: Way) -> None:
        """Adds the regularizers and the functions of one of Keras's layers, and the layers that feed it."""
        for name, each in namespace_of(layer).items():
            if name.endswith(("_regularizer", "_constraint")) or (
                name in ("function", "activation") and callable(each)
            ):
                self._findings.add(each, way.to_attribute(name, library="keras"))
        for node in namespace_of(layer).get("_inbound_nodes", [])[:1]:
            feeding = [numbers.get(id(parent.operation)) for parent in node.parent_nodes]
            self._findings.note(Trait("data", [str(feeding)]), way.on(".inputs"))

    def add_iterator(self, iterator: Any, way: Way) -> None:
        """Adds what a stream of items is made from."""
        name = iterator.__name__ if type(iterator) is GeneratorType else type(iterator).__name__
        way = way._replace(may_grow=way.may_grow and bool(re.fullmatch(_KEEPS_THE_ORDER, name)))
        if is_a(iterator, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
            for key, part in kinds.links_of(iterator, Kind.ITERATOR).items():
                self._findings.add(part, way.to_attribute(key, library="torch"))
            return
        self._findings.note_a_class(name.replace("_ascii", ""), way)
        if type(iterator) is GeneratorType and (frame := iterator.gi_frame):
            if is_users(frame.f_globals):
                self._code.add_code(frame.f_code, frame.f_globals, way.on(".code", ""))
            for key, part in dict(frame.f_locals).items():
                self._findings.add(part, way.on(f".{key.strip('.')}", "" if key in (".0", "self") else None))
        elif type(iterator).__module__ == "builtins" and re.fullmatch(
            r"\w*iterator|zip|map|filter|enumerate|reversed", name
        ):
            _, arguments, *position = iterator.__reduce__()
            self._add_parts([*arguments, (position and position[0]) or 0], way)
        elif type(iterator).__module__ in ("itertools", "_csv"):  # these say no more of themselves
            held = [each for each in gc.get_referents(iterator) if each is not None and not isinstance(each, type)]
            self._add_parts([repr(iterator)] if name == "count" else held, way)

    def _add_parts(self, parts: list[Any], way: Way) -> None:
        for number, part in enumerate(parts):
            self._findings.add(part, way.on(f"[{number}]", "", is_required=way.last.endswith("_hooks")))


def _attributes_of(value: Any, kind: Kind, *, is_the_items: bool) -> dict[str, Any]:
    if is_a(value, "accelerate", "Accelerator"):
        return {"gradient_accumulation_steps": value.gradient_accumulation_steps}
    if is_a(value, "datasets", "IterableDataset"):
        steps = value._ex_iterable  # of which a last `take()` only says how many items there are
        return {
            "steps": steps.ex_iterable if type(steps).__name__ == "TakeExamplesIterable" and is_the_items else steps
        }
    attributes = kinds.attributes_of(value, kind)
    if is_a(value, "torch.utils.data", "DistributedSampler"):
        del attributes["num_samples"]  # which follows the number of ranks
    elif is_a(value, "mlx.nn", "Module"):
        attributes["settings"] = value._extra_repr()
    elif is_a(value, "mlx.optimizers", "Optimizer"):
        attributes["learning_rate"] = object_settings.number_in(attributes.pop("_state").get("learning_rate"))
    return attributes


def _counts(attribute: str, value: object) -> bool:
    """Whether an attribute of a library's object may decide a result."""
    is_private = attribute.startswith("_") and attribute not in ("_anneal_func_type", "_val")
    is_bookkeeping = is_private and (type(value) in PLAIN or attribute in ("_last_lr", "_state_dict"))
    return not is_bookkeeping and not is_not_content(attribute) and not is_a(value, "torch", "dtype")
