"""Sums up data of any type by its content, in the same way in every process. Of much data it reads a sample."""

import enum
import math
import re
import sys
import zlib
from collections import UserDict, UserList, deque
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from types import FunctionType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._base.words import MIB
from nbenv._checkpoints.identity import samples
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.walk import are_plain
from nbenv._checkpoints.variables import kinds, library_objects
from nbenv._checkpoints.variables.frames import is_users_class
from nbenv._checkpoints.variables.kinds import Kind

MUCH, LITTLE = 4096, 256  # values to look at: in a variable, and in one item of a loop
_NOT_CONTENT = (
    r"((run|job|process|request|session|trace)_)?(id|uuid|pid)|(\w+_)?(time|timestamp|started|host|version|lock)"
    r"|(log|logging|output|save)_dir|(train|test|predict)_function|name|training|built|stop_(training|\w+ing)"
    r"|.*(device|cache|handle|workers|thread|pin_memory|prefetch|verbose|logger|timeout|tracker|_warned|_fields_set).*"
    r"|call_count|.*gradient_checkpointing.*|_parent|_metadata|_hf_hook|_old_forward|_original_forward|_iterator|_nbenv\w+"
    r"|n_jobs|num_replicas|total_size|multiprocessing_context|in_order"
)
_PLAIN_FOR_ONE, _FEWEST_ITEMS, _MOST_FIELDS, _DEEPEST = 50, 16, 64, 12
_MOST_TEXT, _PART_OF_A_TEXT = 16 * MIB, 2048


class Contents:
    """`on_code` is given each function and each of the user's classes that turns up in the data."""

    def __init__(self, texts: Texts, *, reads_weights: bool = True) -> None:
        self._texts, self._reads_weights = texts, reads_weights
        self.on_code: Callable[[Any], None] | None = None
        self._open: dict[int, int] = {}  # the depth of each value that is being read, since it may hold itself
        self._left = 0

    def checksum(self, value: object, room: int = LITTLE, so_far: int = 0) -> int:
        self._left = 8 * room
        return zlib.crc32(self._spell(value, room).encode(errors="surrogatepass"), so_far)

    def _spell(self, value: Any, room: int) -> str:
        if isinstance(value, (str, PurePath)) and not isinstance(value, enum.Enum):
            return self._texts.without_places(f"{value}\0")
        if type(value) is float:  # another machine may round otherwise
            return f"{value if value.is_integer() else format(value, '.9g')};"
        if value is None or type(value) in (int, bool):
            return f"{value};"
        self._left -= 1
        if id(value) in self._open or len(self._open) > _DEEPEST or self._left < 0:
            return f"^{self._open.get(id(value))};"
        self._open[id(value)] = len(self._open)
        try:
            return f"<{self._spell_an_object(value, room)}>"
        finally:
            del self._open[id(value)]

    def _spell_an_object(self, value: Any, room: int) -> str:
        if type(value) in (list, tuple):
            return self._items(value, room)
        if type(value) is dict:
            return self._pairs(value, room)
        kind, name = kinds.kind_of(value), type(value).__name__
        if self.on_code and (is_users_class(type(value)) or type(value) is FunctionType):
            self.on_code(value)
        with failing_alone(f"Reading a {name}"):  # a library's object may raise anything
            if (special := self._special(value, room)) is not None:
                return special
        if kind in (Kind.HOLDER, Kind.TUPLE):
            fields, content = kinds.attributes_of(value, kind), kinds.content_of(value, kind)
            if not is_users_class(type(value)):
                fields = {key: each for key, each in fields.items() if _is_content(value, key)}
            items = self._pairs(content, room) if isinstance(content, dict) else self._items(content or (), room)
            return f"{name}{self._pairs(fields, room)}{items}"
        if kind is Kind.CODE:
            return str(getattr(value, "__name__", name))
        if kind in (Kind.VALUE, Kind.OPAQUE):
            with failing_alone(f"Reading a {name}"):
                parts = library_objects.take_apart(value)
                return self._items(parts, room) if parts else re.sub(r" at 0x\w+", "", repr(value))
        return name

    def _special(self, value: Any, room: int) -> str | None:
        if samples.is_array(value):
            return self._array(value, room)
        if isinstance(value, (bytes, bytearray, memoryview)) or is_a(value, "array", "array"):
            data = memoryview(value).cast("B")
            starts = range(0, len(data), max(len(data) // 64, 4 * room))
            return f"{len(data)} {[zlib.crc32(data[start : start + 4 * room]) for start in starts]}"
        if isinstance(value, (KeysView, ValuesView, ItemsView)):
            return self._items(list(value), room)
        if isinstance(value, Set):
            return self._set(value, room)
        if isinstance(value, (UserList, UserDict)):
            return self._spell(value.data, room)
        if is_a(value, "numpy", "generic"):
            return self._spell(value.item(), room) if value.dtype.kind in "biufU" else str(value)
        if isinstance(value, enum.Enum):
            return value.name
        if is_a(value, "uuid", "UUID"):
            return str(value)
        if isinstance(value, re.Pattern):
            return f"{value.pattern!r}{value.flags}"
        return self._of_a_library(value, room)

    def _of_a_library(self, value: Any, room: int) -> str | None:
        if is_table(value) or is_a(value, "pandas", "Index"):
            return self._table(value, room)
        if is_a(value, "pandas.core.groupby.groupby", "BaseGroupBy"):
            return self._items([value.obj, value.keys], room)
        if is_a(value, "datasets", "Dataset"):
            affordable = int(_MOST_TEXT / (1 + value._data.nbytes / max(1, value._data.num_rows)))
            rows = rows_of(value, _spread(len(value), max(_FEWEST_ITEMS, min(room // 8, affordable))))
            return f"{len(value)}{self._items(rows, room)}{self._items(format_of(value), LITTLE)}"
        if is_a(value, "pyarrow", "Table") or is_a(value, "pyarrow", "Array") or is_a(value, "pyarrow", "ChunkedArray"):
            rows = [value.slice(place, 1).to_pylist() for place in _spread(len(value), min(room, LITTLE))]
            return f"{len(value)}{self._items(rows, room)}"
        if is_a(value, "xgboost", "DMatrix"):
            is_quantized = type(value).__name__ != "DMatrix"  # and so cannot be sliced
            sample = None if is_quantized else value.slice(list(_spread(value.num_row(), LITTLE)), True).get_data()
            return self._items([value.num_row(), value.num_col(), value.get_label(), value.get_weight(), sample], room)
        if is_a(value, "h5py", "Dataset"):
            rows = [value[place] for place in _spread(len(value), _FEWEST_ITEMS)] if value.shape else [value[()]]
            return f"{value.shape}{self._items(rows, room)}"
        if is_a(value, "h5py", "Group"):
            return self._pairs(dict(islice(value.items(), _MOST_FIELDS)), room)
        if is_a(value, "zipfile", "ZipFile"):
            return self._items([each.CRC for each in value.infolist()], room)
        if is_a(value, "PIL.Image", "Image"):  # the pixels of a file that is only open are not loaded for this
            is_open = bool(getattr(value, "filename", ""))
            pixels = value.filename if is_open else value.resize((64, 64), 0).tobytes()
            return f"{value.size}{value.mode}{self._spell(pixels, room)}"
        if is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            settings = value.name_or_path, len(value), value.padding_side, value.model_max_length, value.chat_template
            return self._items([*settings, str(value.pad_token), value.truncation_side], room)
        if is_a(value, "tokenizers", "Tokenizer"):
            tokens = [value.id_to_token(place) for place in _spread(value.get_vocab_size(), LITTLE)]
            steps = value.normalizer, value.pre_tokenizer, value.truncation, value.padding
            return re.sub(r" at 0x\w+", "", str([tokens, *steps]))
        return None

    def _array(self, array: Any, room: int) -> str:
        is_read = self._reads_weights or not kinds.is_parameter(array)
        values = samples.values_of(array, max(64, 4 * room)) if is_read else None
        if values is None:
            return samples.form_of(array)
        is_text = values.dtype.hasobject or values.dtype.kind == "U"
        return f"{samples.form_of(array)}{self._items(values.tolist(), room) if is_text else _rounded(values)}"

    def _table(self, table: Any, room: int) -> str:
        length = len(table)
        table = table.to_frame(index=False) if is_a(table, "pandas", "Index") else table
        table = table.to_frame() if table.ndim == 1 else table
        columns = _spread(table.shape[1], 4 * _MOST_FIELDS)
        some, cells = table, length * len(columns)
        if cells > room * LITTLE and length >= 64:
            some = table.iloc[samples.places_in(length, min(length, max(64, room)))]
        parts = [some.index.to_numpy()]
        for place in columns:  # numbers are quick to read, so far more of them count
            is_quick = some.iloc[:, place].dtype.kind in "biuf" and cells <= room * room
            parts.append((table if is_quick else some).iloc[:, place].to_numpy())
        spelt = [self._items(each.tolist(), room) if each.dtype.hasobject else _rounded(each) for each in parts]
        return f"{length}{self._items(list(map(str, table.columns)), room)}{spelt}"

    def _items(self, items: Sequence[Any], room: int) -> str:
        items, count = list(items) if isinstance(items, deque) else items, len(items)
        some = items[:: count // (room * _PLAIN_FOR_ONE) + 1]
        if count > _FEWEST_ITEMS and are_plain(some):
            return f"{count}[{zlib.crc32(self._plain_items(some, room).encode(errors='surrogatepass'))}]"
        places = _spread(count, max(_MOST_FIELDS if count <= _MOST_FIELDS else _FEWEST_ITEMS, room // 4))
        each_has = max(1, room // len(places)) if places else 0
        return f"{count}[{''.join([self._spell(items[place], each_has) for place in places])}]"

    def _plain_items(self, items: Sequence[Any], room: int) -> str:
        types = set(map(type, items))
        if types == {str}:
            if sum(map(len, items)) > _MOST_TEXT:
                items = [each[:_PART_OF_A_TEXT] for each in items[:: len(items) // MUCH + 1]]
            return self._texts.without_places("\0".join(items) + "\0")
        return repr(list(items)) if not types & {str, float} else "".join([self._spell(each, room) for each in items])

    def _pairs(self, pairs: Mapping[Any, Any], room: int) -> str:
        """A dict that was made from a set has another order in each process, so the order of texts does not count."""
        keys = list(pairs)
        if len(keys) <= room * _PLAIN_FOR_ONE and set(map(type, keys)) == {str}:
            keys.sort()
        values = list(map(pairs.__getitem__, keys))
        return self._items([None if is_an_address(key) else key for key in keys], room) + self._items(values, room)

    def _set(self, items: Set[Any], room: int) -> str:
        if len(items) > room * _PLAIN_FOR_ONE:
            return str(len(items))
        with suppress(TypeError):
            if are_plain(items):
                return self._items(sorted(items), room)
        is_short = len(items) <= max(room, _MOST_FIELDS)
        return "".join(sorted(self._spell(each, 1) for each in items)) if is_short else str(len(items))


def is_read_whole(value: object) -> bool:
    """Whether an object has attributes, but its content is not in those."""
    return is_a(value, "uuid", "UUID") or is_a(value, "xgboost", "DMatrix")


def format_of(dataset: Any) -> list[Any]:
    """Lists what a table of `datasets` does to each row that it gives."""
    return [dataset._format_type, dataset._format_columns, dataset._format_kwargs]


def rows_of(dataset: Any, places: Iterable[int]) -> list[Any]:
    """Reads rows of a table of `datasets` as they are stored, so that no picture is decoded and no transform runs."""
    stored, order = dataset._data, dataset._indices
    places = places if order is None else [order.column(0)[place].as_py() for place in places]
    return [stored.fast_slice(place, 1).to_pylist() for place in places]


def is_an_address(value: Any) -> bool:
    """Whether a number may be what `id()` gives. One that has been typed is far rounder."""
    is_in_range = type(value) is int and 1 << 40 < value < 1 << 48 and not value % 8
    return is_in_range and bool(value % 10**9 and value % 2**30)


@lru_cache(maxsize=4096)
def is_not_content(attribute: str) -> bool:
    """Whether an attribute of a library's object belongs to this process or this machine."""
    return bool(re.fullmatch(_NOT_CONTENT, attribute))


def _is_content(owner: object, attribute: str) -> bool:
    """The fields of a record are all content, and a library's other objects also hold what is not."""
    fields = getattr(type(owner), "__dataclass_fields__", None) or getattr(type(owner), "__pydantic_fields__", ())
    return attribute in fields or type(owner).__module__ == "types" or not is_not_content(attribute)


def _spread(count: int, most: int) -> Sequence[int]:
    most = max(most, 2)
    return range(count) if count <= most else [number * (count - 1) // (most - 1) for number in range(most)]


def _rounded(values: Any) -> int:
    """Sums up a row of numbers without the last digits of doubles, in which machines differ."""
    if values.dtype.kind != "f" or values.itemsize < 8:
        return samples.checksum(values)
    numpy = sys.modules["numpy"]
    with numpy.errstate(all="ignore"):
        rounded = numpy.where(values == values.round(), values, values.astype("f4"))
        return samples.checksum(numpy.where(values == values, rounded, math.inf))
