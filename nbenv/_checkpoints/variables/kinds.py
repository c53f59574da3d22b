"""Sorts values into the kinds that a loop treats alike, and reads and sets their parts."""

import enum
import functools
import gc
import io
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeVar

from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.ranks import process_group
from nbenv._checkpoints.state import shards
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables.frames import Scope, is_users, is_users_class, is_users_function

T = TypeVar("T")
Content = dict[Any, Any] | list[Any] | None  # a container's items
WRAPPED = "wrapped"  # the link from a wrapper to its model


class Kind(enum.Enum):
    VALUE = enum.auto()  # it never changes, and a state can hold it
    TUPLE = enum.auto()
    HOLDER = enum.auto()  # its attributes and its items are all that there is to it
    ARRAY = enum.auto()  # also a tensor or a table
    GENERATOR = enum.auto()  # of random numbers
    CODE = enum.auto()  # a function, a class or a module, or a mere way to other values
    WRAPPER = enum.auto()  # around a model. A run may gain or lose it
    HANDLED = enum.auto()  # only a state's handler can save it
    POSITIONED = enum.auto()  # an iterator that can be asked for its position
    ITERATOR = enum.auto()
    FILE = enum.auto()
    OUTPUT = enum.auto()  # it only shows or logs something, and is left alone
    FIXED = enum.auto()  # a loop only uses it, whatever it caches meanwhile
    OUTSIDE = enum.auto()  # the loop may write through it to a file or to another process
    OPAQUE = enum.auto()


# The first row that matches the full name of a class, or of one of its bases, gives its kind.
_TABLE = (
    (
        Kind.ARRAY,
        r"numpy\.ndarray|torch\.Tensor|mlx\.core\.array|pandas\.(.*\.)?(DataFrame|Series)|builtins\.bytearray",
    ),
    (Kind.FIXED, r"random\.SystemRandom"),
    (Kind.GENERATOR, r"random\.Random|torch\._C\.Generator|numpy\.random\..*\.(Generator|RandomState|BitGenerator)"),
    (Kind.VALUE, r"builtins\.(str|int|float|bytes|complex|range)|enum\.Enum|pathlib\..*|datetime\..*|decimal\.Decimal"),
    (Kind.VALUE, r"fractions\.Fraction|numpy\.(generic|dtype)|torch\.(dtype|device|Size)|PIL\.Image\.Image"),
    (Kind.VALUE, r"jax.*\.(ArrayImpl|PRNGKeyArray)|pandas\.(.*\.)?(Index|NAType)"),
    (Kind.HANDLED, r"keras\..*\.(Layer|BaseOptimizer|Variable|Metric|SeedGenerator)|torch\.jit\..*\.ScriptModule"),
    (Kind.WRAPPER, r"torch\..*\.(OptimizedModule|DataParallel|DistributedDataParallel)"),
    (Kind.OUTPUT, r"(nbenv|tqdm|rich|matplotlib|logging|loguru|IPython|ipykernel|ipywidgets|livelossplot)\..*"),
    (Kind.OUTPUT, r"(wandb|mlflow|comet_ml|tensorboardX?|torch\.utils\.tensorboard|torch\.profiler)\..*"),
    (Kind.OUTPUT, r"keras\..*\.(CSVLogger|ProgbarLogger|RemoteMonitor|TensorBoard)"),
    (Kind.OUTSIDE, r"multiprocessing\.(managers\.BaseProxy|sharedctypes\..*)|_thread\._local|pyarrow\..*Writer"),
    (Kind.OPAQUE, r"sqlite3\.(Connection|Cursor)|(xgboost\.core|lightgbm\.basic)\.Booster|pandas\..*\.ExtensionArray"),
    (Kind.TUPLE, r"torch\.return_types\..*"),
    (Kind.FIXED, r"pandas\..*\.BaseGroupBy|weakref\.(Callable)?ProxyType|builtins\.weak(callable)?proxy"),
    (Kind.FIXED, r"(_thread|threading|concurrent|multiprocessing|asyncio|socket|ssl|re)\..*"),
    (Kind.FIXED, r"bitsandbytes\..*\.(QuantState|MatmulLtState|GlobalPageManager)"),
    (Kind.FIXED, r"tensorflow\..*\.(DatasetV2|Tensor)"),
    (Kind.FIXED, r"inspect\.Signature|typing_extensions\.(?!Protocol$).*"),
    (Kind.FIXED, r"requests\.sessions\..*|(httpx|openai|anthropic)\.(.*Client|OpenAI|Anthropic)|urllib3\..*"),
    (Kind.FIXED, r"tokenizers\.Tokenizer|transformers\..*\.PreTrainedTokenizerBase|datasets\.arrow_dataset\.Dataset"),
    (Kind.FIXED, r"(pyarrow|h5py|zipfile|jaxlib|jax|mlx\.core|torch\.cuda\.streams)\..*|.*\.(ProcessGroup|DeviceMesh)"),
    (
        Kind.FIXED,
        r"accelerate\.state\.(AcceleratorState|PartialState)|builtins\.(ellipsis|code)|os\._Environ|_csv\.Dialect",
    ),
)
_LINKS = r"builtins\.(dict_(keys|values|items)|mappingproxy|property|staticmethod|classmethod|module)|_csv\.writer"
# Of these classes only some attributes count. The others are caches, or belong to this process.
_ONLY = {
    "accelerate.accelerator.Accelerator": ("step", "scaler", "gradient_state"),
    "accelerate.state.GradientState": ("sync_gradients",),
    "datasets.iterable_dataset.IterableDataset": ("_epoch",),
}
_ALL_BUT = {
    "torch.optim.optimizer.Optimizer": ("step",),  # which a scheduler wraps
    "torch.nn.modules.module.Module": ("_compiled_call_impl", "_hf_hook", "_old_forward"),
    "flax.nnx.tracers.TraceState": ("_jax_trace",),
    "torch_xla.distributed.parallel_loader.MpDeviceLoader": ("_parallel_loader",),
    "keras.src.callbacks.callback.Callback": ("_model", "params"),
    "lightning.pytorch.core.module.LightningModule": ("_trainer", "_hparams_initial"),
    "pytorch_lightning.core.module.LightningModule": ("_trainer", "_hparams_initial"),
    "lightning.pytorch.core.datamodule.LightningDataModule": ("trainer",),
    "pytorch_lightning.core.datamodule.LightningDataModule": ("trainer",),
}
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_MADE_IN_PYTHON, _MADE_IN_C = 1 << 9, 1 << 7 | 1 << 8  # among a class's flags


def _once_for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


def kind_of(value: Any) -> Kind:
    kind = _kind_of_class(type(value))
    if kind is Kind.HOLDER and _is_torchs(type(value)) and process_group() and is_sharded(value):
        return Kind.HANDLED
    if kind is Kind.FILE and any(value is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return Kind.OUTPUT
    return Kind.OUTSIDE if kind is Kind.FIXED and _is_an_archive_being_written(value) else kind


def _is_an_archive_being_written(value: Any) -> bool:
    if is_a(value, "h5py", "HLObject"):
        return bool(value) and value.file.mode != "r"
    return is_a(value, "zipfile", "ZipFile") and value.fp is not None and value.mode != "r"


def is_database(value: object) -> bool:
    return is_a(value, "sqlite3", "Connection") or is_a(value, "sqlite3", "Cursor")


@_once_for_each_class
def _kind_of_class(kind: type) -> Kind:
    names, base = _names_of(kind), native_base(kind)
    if kind in PLAIN:
        return Kind.VALUE
    if issubclass(kind, Scope) or kind is CellType:
        return Kind.HOLDER
    if issubclass(kind, (type, weakref.ref, functools.partial)) or any(re.fullmatch(_LINKS, name) for name in names):
        return Kind.CODE
    listed = next((found for found, row in _TABLE if any(re.fullmatch(row, name) for name in names)), None)
    is_callable = any("__call__" in vars(each) for each in kind.__mro__)
    # JAX and MLX also have containers, and compiled functions.
    is_other = listed is Kind.FIXED and names[0].startswith(("jax", "mlx")) and (is_callable or base in (tuple, dict))
    if listed and not is_other:
        return listed
    if issubclass(kind, io.IOBase):
        return Kind.FILE
    if issubclass(kind, Iterator) and not (is_users_class(kind) and base is object):
        return Kind.POSITIONED if hasattr(kind, "set_state") or hasattr(kind, "load_state_dict") else Kind.ITERATOR
    if base in (tuple, frozenset):
        return Kind.TUPLE
    if base in (object, SimpleNamespace, *_CONTAINERS):
        return Kind.HOLDER
    return Kind.CODE if is_callable else Kind.OPAQUE


@_once_for_each_class
def _names_of(kind: type) -> list[str]:
    return [f"{each.__module__}.{each.__qualname__}" for each in kind.__mro__]


@_once_for_each_class
def native_base(kind: type) -> type:
    """Returns the nearest class that is written in C, and so may hold more than attributes."""
    for each in kind.__mro__:
        is_pythons = each.__flags__ & _MADE_IN_PYTHON and not each.__flags__ & _MADE_IN_C
        if each.__module__ != "typing" and (not is_pythons or type(vars(each).get("__new__")) is BuiltinFunctionType):
            return each
    return object


def _is_torchs(kind: type) -> bool:
    return not {"torch.nn.modules.module.Module", "torch.optim.optimizer.Optimizer"}.isdisjoint(_names_of(kind))


def is_optimizer(value: object) -> bool:
    return "torch.optim.optimizer.Optimizer" in _names_of(type(value))


def is_loader(value: object) -> bool:
    return "torch.utils.data.dataloader.DataLoader" in _names_of(type(value))


def is_tensor(value: object) -> bool:
    return "torch.Tensor" in _names_of(type(value))


def is_parameter(value: object) -> bool:
    return "torch.nn.parameter.Parameter" in _names_of(type(value))


def is_sharded(value: Any) -> bool:
    """Whether it is a model or an optimizer of which each rank has a part."""
    if not _is_torchs(type(value)):
        return False
    groups = value.param_groups if is_optimizer(value) else [{"params": value.parameters()}]
    return any(
        shards.is_sharded(each) or hasattr(each, "_fsdp_flattened") or hasattr(each, "_is_flat_param")
        for group in groups
        for each in group["params"]
    )


@_once_for_each_class
def _layout_of(kind: type) -> tuple[tuple[str, ...], tuple[str, ...] | None, tuple[str, ...]]:
    """Returns a class's slots, the only attributes that count if there are such, and those that do not count."""
    members = [(name, each) for base in kind.__mro__ for name, each in vars(base).items()]
    slots = tuple(name for name, each in members if type(each) is MemberDescriptorType and not name.startswith("__"))
    only = next((_ONLY[name] for name in _names_of(kind) if name in _ONLY), None)
    return slots, only, tuple(each for name in _names_of(kind) for each in _ALL_BUT.get(name, ()))


def can_be_made(kind: type) -> bool:
    """Whether an empty instance that is given its attributes is all right, and dropping it runs no code."""
    return _kind_of_class(kind) is Kind.HOLDER and _layout_of(kind)[1] is None and not hasattr(kind, "__del__")


def make_empty(kind: Any, maxlen: int | None) -> Any:
    if kind is CellType or _names_of(kind)[0] == "flax.nnx.tracers.TraceState":
        return kind()
    value = native_base(kind).__new__(kind)  # type: ignore[call-overload]
    if isinstance(value, deque):
        deque.__init__(value, (), maxlen)
    return value


def attributes_of(value: Any, kind: Kind) -> dict[str, Any]:
    """Returns a copy of the attributes that a loop may change."""
    if type(value) in (list, dict, tuple):
        return {}
    if kind is Kind.ARRAY:
        if not (is_tensor(value) and value.is_leaf):
            return {}
        hooks = {"_backward_hooks": value._backward_hooks} if is_parameter(value) else {}
        return {"requires_grad": value.requires_grad, "grad": value.grad, **hooks}
    if kind is Kind.CODE:
        is_class = issubclass(type(value), type) and is_users_class(value)
        items = vars(value).items() if is_class or is_users_function(value) else ()
        return {name: item for name, item in items if not name.startswith(("__", "_abc_"))}
    if kind is not Kind.HOLDER:
        return {}
    if issubclass(type(value), Scope):
        return value.read()  # type: ignore[no-any-return]
    slots, only, left_out = _layout_of(type(value))
    attributes = dict(namespace_of(value))
    for name in ("cell_contents",) if type(value) is CellType else slots:
        with suppress(AttributeError, ValueError):  # it has not been set
            attributes[name] = object.__getattribute__(value, name)
    for name in left_out:
        attributes.pop(name, None)
    if "_iterator" in attributes and is_loader(value):  # what counts is whether its workers are there to stay
        attributes["_iterator"] = bool(value.persistent_workers and attributes["_iterator"] is not None)
    return attributes if only is None else {name: attributes[name] for name in only if name in attributes}


def set_attributes(value: Any, attributes: Mapping[str, Any], deleted: list[str]) -> None:
    """Sets attributes without running a class's own `__setattr__`."""
    if issubclass(type(value), Scope):
        value.write(attributes, deleted)
        return
    is_native = issubclass(type(value), type) or is_tensor(value) or type(value) is CellType
    for name in (*attributes, *deleted):
        if name == "_iterator" and is_loader(value):
            vars(value)[name] = vars(value).get(name) if attributes.get(name) else None
        elif is_native or name in _layout_of(type(value))[0]:
            owner: Any = type if issubclass(type(value), type) else object
            owner.__setattr__(value, name, attributes[name]) if name in attributes else owner.__delattr__(value, name)
        elif name in attributes:
            vars(value)[name] = attributes[name]
        else:
            del vars(value)[name]


def content_of(value: Any, kind: Kind) -> Content:
    """Returns a copy of a container's items, without running a subclass's own code."""
    base: Any = native_base(type(value))
    if kind is not Kind.TUPLE and not (kind is Kind.HOLDER and base in _CONTAINERS):
        return None
    return dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))


def set_content(value: Any, content: Content) -> None:
    base: Any = native_base(type(value))
    base.clear(value)
    if isinstance(content, dict):
        for key, item in content.items():
            base.__setitem__(value, key, item)
    else:
        (base.update if base is set else base.extend)(value, content or ())


def links_of(value: Any, kind: Kind) -> dict[str, Any]:
    """Returns the values that this one leads to, and that no loop puts others in the place of."""
    if kind is Kind.HOLDER:
        return {"class": type(value)} if type(value) not in _CONTAINERS and is_users_class(type(value)) else {}
    if kind is Kind.WRAPPER:
        return {WRAPPED: next(iter(value._modules.values()))}
    if kind is Kind.ITERATOR and is_a(value, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        return {"dataset": value._dataset, "sampler": value._index_sampler, "collate_fn": value._collate_fn}
    if kind is Kind.ITERATOR:
        return _numbered(each for each in gc.get_referents(value) if not isinstance(each, (type, dict)))
    return _links_of_code(value) if kind is Kind.CODE else {}


def _links_of_code(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        if not is_users_class(value):
            return {}
        methods = {name: each for name, each in vars(value).items() if name.startswith("__") and callable(each)}
        return methods | _numbered(value.__bases__)
    if type(value) is FunctionType:
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        if is_users(value.__globals__):
            return cells | {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
        # A decorator. What else a library's function holds is that library's own business.
        held = {name: attributes_of(cell, Kind.HOLDER).get("cell_contents") for name, cell in cells.items()}
        return {name: each for name, each in held.items() if is_users_concern(each)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, weakref.ref):
        return {}
    if type(value) is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if type(value) is BuiltinFunctionType:
        return {"__self__": value.__self__}
    if isinstance(value, type(sys)):
        return {}
    if wrapped := namespace_of(value).get("__wrapped__"):
        return {"__wrapped__": wrapped}
    return _numbered(each for each in gc.get_referents(value) if not callable(value) or is_users_concern(each))


def is_users_concern(value: object) -> bool:
    is_model = _is_torchs(type(value)) or is_a(value, "mlx.nn", "Module") or is_a(value, "flax.nnx", "Module")
    return is_model or type(value) in (FunctionType, MethodType, functools.partial) or is_users_class(type(value))


def _numbered(values: Any) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values)}
