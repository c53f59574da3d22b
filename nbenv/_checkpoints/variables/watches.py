"""Notices that a value has changed in place, where its attributes and its items do not show that."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from nbenv._base.modules import is_a, namespace_of
from nbenv._base.threads import Background, stop_if_abandoned
from nbenv._base.words import MIB
from nbenv._checkpoints.state import read_only_weights, state
from nbenv._checkpoints.state.walk import are_plain
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.reach import Node

SMALL = MIB
# So much is summed up, and copied, before the loop starts. A copy undoes a run that failed before its first save.
_AT_ONCE = 32 * MIB
_LARGEST_COPY = 4 * MIB


class Watch:
    """How one value was when the loop began. Once it has been seen to differ, it counts as changed for good."""

    def __init__(self, node: Node) -> None:
        self.node, self.has_changed = node, False
        self.is_array = node.kind is Kind.ARRAY
        self.size = arrays.size_of(node.value) if self.is_array else 0
        self.form = arrays.form_of(node.value) if self.is_array else ""
        is_quick = node.kind is Kind.GENERATOR or kinds.is_database(node.value)
        self.is_small = is_quick or (self.is_array and self.size <= SMALL)
        self._compiled = self._compilation()
        self.rate = rate_of(node.value) if node.kind is Kind.HANDLED else None
        self._file = node.value.filename if _is_unread_picture(node.value) else None
        self.copy: Any = None
        self.total: int | None = None  # None if it cannot be summed up
        self._glance = self.glance()
        tensor = node.value if kinds.is_tensor(node.value) else None
        self._device, self._dtype = getattr(tensor, "device", None), getattr(tensor, "dtype", None)

    @property
    def has_moved(self) -> bool:
        return bool(self.node.value.device != self._device)

    @property
    def is_cast(self) -> bool:
        return bool(self.node.value.dtype != self._dtype)

    def _compilation(self) -> object:
        """Returns the settings of a Keras model's last `compile()`."""
        return namespace_of(self.node.value).get("_compile_config") if self.node.kind is Kind.HANDLED else None

    def is_compiled_anew(self) -> bool:
        return self._compilation() is not self._compiled

    def glance(self) -> object:
        """Returns what is quick to read, and shows most changes."""
        value = self.node.value
        if not self.is_array or arrays.is_lazy(value):
            return None
        version = value._version if kinds.is_tensor(value) and not value.is_inference() else 0
        is_on_a_device = kinds.is_tensor(value) and value.device.type != "cpu"
        sample = None if self.is_small or is_on_a_device else arrays.checksum(value, is_sampled=True)
        return version, sample, arrays.form_of(value), str(getattr(value, "device", ""))

    def sum_up(self) -> int | None:
        node, value = self.node, self.node.value
        try:
            if self.is_array:
                return arrays.checksum(value)
            if node.kind is Kind.VALUE:
                return None if self._file else hash(value.tobytes())
            if kinds.is_database(value):
                return int(getattr(value, "connection", value).total_changes)
            if node.kind is Kind.HANDLED:
                return None if kinds.is_sharded(value) else _sum_of_weights(value)
            return arrays.digest(node.content) if node.is_data else arrays.digest(value, opens=True)
        except Exception:  # a library's own object may raise anything when it is pickled
            return None

    def look(self, *, is_thorough: bool) -> bool:
        """Returns whether it has changed. Unless it `is_thorough`, a large value gets only a glance."""
        if self.is_array and read_only_weights.is_repacked(self.node.value):
            return False
        if self.node.kind is Kind.VALUE:
            self.has_changed = self.has_changed or (is_thorough and self._is_drawn_on())
            return self.has_changed
        if not self.has_changed:
            self.has_changed = self.glance() != self._glance
        if not self.has_changed and (is_thorough or self.is_small):
            is_unknown = self.total is None and self.node.kind is not Kind.OPAQUE
            self.has_changed = is_unknown or (self.total is not None and self.sum_up() != self.total)
        return self.has_changed

    def _is_drawn_on(self) -> bool:
        """A picture that was only open is compared with its file, once it has been read. A closed one has no pixels."""
        if _is_unread_picture(self.node.value):
            return False
        if self._file:
            with suppress(OSError), sys.modules["PIL.Image"].open(self._file) as first:
                self.total = hash(first.tobytes())
            self._file = None
        return self.sum_up() not in (None, self.total)


class Changes:
    """Watches the arrays, the data and the libraries' own objects that a loop can reach."""

    def __init__(self) -> None:
        self.watches: dict[int, Watch] = {}  # by the id of each value
        self._summing: Background[None] | None = None

    def watch(self, nodes: Iterable[Node], *, may_write_items: bool) -> None:
        """Starts to watch values. Large ones are summed up while the loop runs, if its code could not spoil that."""
        self.wait()
        room, later = _AT_ONCE, []
        for node in nodes:
            if id(node.value) in self.watches or not _needs_watching(node):
                continue
            watch = self.watches[id(node.value)] = Watch(node)
            # torch counts the writes to a tensor, and a GPU is quick.
            is_tensor = kinds.is_tensor(node.value)
            can_wait = node.value.device.type == "cpu" if is_tensor else not may_write_items
            if watch.size > max(SMALL, room) and can_wait and not is_a(node.value, "mlx.core", "array"):
                later.append(watch)
                continue
            watch.total = watch.sum_up()
            if node.kind is Kind.GENERATOR and state.can_hold(node.value):
                watch.copy = state.generator_as_data(node.value)
            elif 0 < watch.size <= min(room, _LARGEST_COPY) and _can_be_filled(node.value):
                watch.copy = arrays.copy_of(node.value)
            room -= watch.size if watch.size <= room else 0
        if later:
            self._summing = Background(lambda: _sum_up(later), "nbenv-sums")

    def wait(self) -> None:
        if self._summing:
            self._summing.outcome()
            self._summing = None

    def stop(self) -> None:
        if self._summing:
            self._summing.abandon()


def _sum_up(watches: list[Watch]) -> None:
    for watch in watches:
        stop_if_abandoned()
        if not watch.has_changed:
            watch.total = watch.sum_up()


def _is_unread_picture(value: Any) -> bool:
    return is_a(value, "PIL.ImageFile", "ImageFile") and bool(value.tile and value.filename)


def _can_be_filled(array: Any) -> bool:
    """Reading a tensor of torch_xla's would run its graph."""
    return not str(getattr(array, "device", "")).startswith("xla") and not read_only_weights.is_quantized(array)


def _needs_watching(node: Node) -> bool:
    if node.is_data:
        content = node.content or ()
        return not are_plain(content.values() if isinstance(content, dict) else content)
    if node.kind is Kind.VALUE:  # a picture may be drawn on
        return is_a(node.value, "PIL.Image", "Image")
    if node.kind is Kind.ARRAY:
        return arrays.can_change(node.value)
    return node.kind in (Kind.GENERATOR, Kind.HANDLED, Kind.OPAQUE)


def weights_of(model: Any) -> list[Any]:
    """Lists the arrays of one of Keras's objects, or of a model that torch has compiled to its own language."""
    if hasattr(model, "state_dict") and not hasattr(model, "variables"):
        return list(model.state_dict().values())
    variables = getattr(model, "variables", None) or [getattr(model, "state", model)]
    return [each.value for each in (*variables, *getattr(getattr(model, "optimizer", None), "variables", ()))]


def rate_of(value: Any) -> float | None:
    """Reads the learning rate of one of Keras's models or optimizers, unless a schedule gives it."""
    rate: Any = namespace_of(optimizer_of(value)).get("_learning_rate")
    return float(rate) if hasattr(rate, "assign") else None


def optimizer_of(value: Any) -> Any:
    optimizer = getattr(value, "optimizer", value)
    return getattr(optimizer, "inner_optimizer", optimizer)  # under mixed precision


def _sum_of_weights(model: Any) -> int:
    return hash(tuple(map(arrays.checksum, weights_of(model))))
