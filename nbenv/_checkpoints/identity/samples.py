"""Takes a sample of an array from any library or device, and says whether two samples are of the same values."""

import math
import mmap
import sys
import zlib
from functools import cache
from typing import Any, NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._checkpoints.state import mlx_handlers, torch_handlers
from nbenv._checkpoints.variables import arrays, kinds

WHOLE, FEW = 1 << 20, 1 << 10  # values. An array that has no more is read whole
_MOST_SAMPLED, _BLOCKS = 1 << 16, 64
_SIGNS, _FEWEST_FOR_STATISTICS = 64, 32
_SIGMAS = 6  # so that chance never looks like an edit
_LARGEST_COPY = 1 << 24  # bytes, from an accelerator
_LARGEST_SUMMED = 1 << 30  # bytes, which take about a second
_LAST_BITS = 12  # of a float's 24, in which two machines may differ


class Sample(NamedTuple):
    """Figures of an array, from which its values cannot be told."""

    checksum: int
    # Only of fractions:
    size: int = 0  # how many were read
    width: int = 0  # the bytes of each
    totals: tuple[float, ...] = ()  # with mixed signs, so that rounding cancels out and a changed value does not
    spread: tuple[float, ...] = ()  # the mean and the deviation, of the values and of their sizes
    signs: int = 0  # a bit for each of some values that is above the middle one
    is_uneven: bool = False  # nobody has typed such numbers
    # Only of data that is too large to be read whole in the ways above:
    of_all: int | None = None  # a checksum, which shows an edit to a few rows


def is_array(value: object) -> bool:
    classes = ("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("mlx.core", "array")
    return any(is_a(value, *each) for each in classes)


def form_of(array: Any) -> str:
    """Describes an array's shape and type. Half and single precision are alike, since machines choose between them."""
    kind = str(array.dtype).rpartition(".")[2]
    kind = "float" if kind in ("float16", "bfloat16", "float32") else "text" if kind[:2] in ("<U", "|S") else kind
    return "no shape yet" if arrays.is_lazy(array) else f"{kind}{list(array.shape)}"


def places_in(count: int, most: int) -> Any:
    """Spreads places over a row in blocks, since a file that is mapped to memory is read by the page."""
    numpy, block = sys.modules["numpy"], min(most, _MOST_SAMPLED) // _BLOCKS
    starts = numpy.arange(_BLOCKS) * (count - block) // (_BLOCKS - 1)
    return (starts[:, None] + numpy.arange(block)).ravel()


def values_of(array: Any, most: int) -> Any:
    """Returns some or all values in a row of NumPy's, or None if they cannot be read."""
    with failing_alone("Reading a sample of an array"):
        if is_a(array, "mlx.core", "array"):
            mx = sys.modules["mlx.core"]
            array = mlx_handlers.to_numpy(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
        elif is_a(array, "jax", "Array") and "key<" in str(array.dtype):
            array = sys.modules["jax"].random.key_data(array)
        if "numpy" not in sys.modules:
            return None
        return _of_a_tensor(array, most) if kinds.is_tensor(array) else _of_an_array(array, most)
    return None


def _of_an_array(array: Any, most: int) -> Any:
    numpy = sys.modules["numpy"]
    is_far = is_a(array, "jax", "Array") and any(each.platform != "cpu" for each in array.devices())
    if not is_far or array.nbytes <= _LARGEST_COPY:
        array = numpy.asarray(array)
    if array.size > most:
        array = array[numpy.unravel_index(places_in(array.size, most), array.shape)]
    return numpy.asarray(array).ravel()


def _of_a_tensor(tensor: Any, most: int) -> Any:
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    if arrays.is_lazy(tensor) or tensor.device.type in ("meta", "xla"):  # reading a TPU's would run its graph
        return None
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce()
        return numpy.concatenate([_of_a_tensor(each, most) for each in (tensor.indices(), tensor.values())])
    tensor = tensor.int_repr() if tensor.is_quantized else tensor
    if not tensor.numel() or not torch_handlers.has_address(tensor):
        return None
    if tensor.device.type == "cpu" and tensor.dtype in (torch.float32, torch.float64):
        return _of_an_array(arrays.as_numpy(tensor), most)
    if tensor.numel() > most:
        places = numpy.unravel_index(places_in(tensor.numel(), most), tuple(tensor.shape))
        tensor = tensor[tuple(torch.from_numpy(each.copy()) for each in places)]
    tensor = tensor.cpu()
    return arrays.as_numpy(tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).ravel()


def checksum(values: Any) -> int:
    return zlib.crc32(sys.modules["numpy"].ascontiguousarray(values).view("u1"))


def sample_of(array: Any, most: int) -> Sample | None:
    """Returns None for an array that cannot be read, or that holds objects."""
    values = values_of(array, most)
    if values is None or values.dtype.hasobject:
        return None
    if not values.size or "float" not in values.dtype.name:
        return Sample(checksum(values))
    with sys.modules["numpy"].errstate(all="ignore"):
        return _of_fractions(values, getattr(array.dtype, "itemsize", values.itemsize))


def checksum_of_all(array: Any) -> int | None:
    """Sums up an array in parts, without its last digits. Returns None if it is too large, or lies in a file."""
    if _is_mapped(array) or (kinds.is_tensor(array) and array.layout != sys.modules["torch"].strided):
        return None
    count = math.prod(array.shape)
    if count <= WHOLE or array.nbytes > _LARGEST_SUMMED:
        return None
    numpy, total, rows = sys.modules["numpy"], 0, max(1, WHOLE * len(array) // count)
    for start in range(0, len(array), rows):
        if (values := values_of(array[start : start + rows], count)) is None:
            return None
        if "float" in values.dtype.name:
            with numpy.errstate(all="ignore"):
                values = values.astype("f4", copy=False).view("u4") >> _LAST_BITS
        total = zlib.crc32(numpy.ascontiguousarray(values).view("u1"), total)
    return total


def _is_mapped(array: Any) -> bool:
    return isinstance(array, mmap.mmap) or (is_a(array, "numpy", "ndarray") and _is_mapped(array.base))


def _of_fractions(given: Any, width: int) -> Sample:
    numpy = sys.modules["numpy"]
    values = given if given.itemsize >= 4 else given.astype("f4")
    total = checksum(values)
    if not numpy.isfinite(values).all():
        values = numpy.nan_to_num(values, nan=-7, posinf=11, neginf=-11)
    some = values[:: values.size // FEW + 1].astype("f8")
    sizes = numpy.abs(some)
    spread = tuple(float(f"{each:.6g}") for each in (some.mean(), some.std(), sizes.mean(), sizes.std()))
    if (some == some.round()).all() and (values == values.round()).all():  # whole numbers are the same everywhere
        return Sample(total, some.size, width, spread=spread)
    # On this scale a column of small numbers counts as much as one of large numbers.
    scale = float(numpy.sort(sizes[sizes > 0])[(sizes > 0).sum() // 2]) if sizes.any() else 1.0
    scaled = numpy.arcsinh((values / scale).astype("f4"))
    mixed = numpy.resize(_mixed_signs(), values.size)
    totals = (math.log(scale), *(float((scaled * each).sum(dtype="f8")) for each in (mixed, mixed[::-1] ** 3)))
    marked = some[:: max(1, some.size // _SIGNS)][:_SIGNS]
    is_above = marked > numpy.sort(marked)[(marked.size - 1) // 2]
    signs = int.from_bytes(numpy.packbits(is_above).tobytes(), "big") if marked.size == _SIGNS else 0
    is_uneven = (numpy.abs(marked - marked.round(3)) > 1e-6 * numpy.abs(marked)).any()
    return Sample(total, values.size, width, totals, spread, signs, bool(is_uneven))


@cache
def _mixed_signs() -> Any:
    numpy = sys.modules["numpy"]
    return numpy.sin(numpy.arange(1, 1022) ** 2).astype("f4")


def are_the_same(saved: Sample, now: Sample, *, is_same_machine: bool) -> bool:
    """Whether two samples differ by no more than rounding, which is coarser on another machine or in another type."""
    if saved.checksum == now.checksum:
        return True
    if not saved.totals or not now.totals or saved.size != now.size:
        return False
    is_another_type = saved.width != now.width or (now.width == 2 and not is_same_machine)  # there are two halves
    error = 4e-3 if is_another_type else 2e-6 if is_same_machine else 2e-4
    allowed = [_SIGMAS * error, *[_SIGMAS * error * math.sqrt(now.size)] * 2]
    return all(abs(a - b) <= most for a, b, most in zip(saved.totals, now.totals, allowed, strict=True))


def differ_elsewhere(saved: Sample, now: Sample) -> bool:
    """Whether two arrays differ outside their samples. Rounding would have shown in the samples too."""
    return saved.checksum == now.checksum and None not in (saved.of_all, now.of_all) and saved.of_all != now.of_all


def may_be_two_draws(saved: Sample, now: Sample) -> bool:
    """Whether chance alone may have made two samples differ, as with the starting weights of an unseeded model."""
    if not (saved.is_uneven and now.is_uneven) or resemble(saved.signs, now.signs):
        return False
    count = min(saved.size, now.size, FEW // 2)
    if count < _FEWEST_FOR_STATISTICS:
        return True
    pairs = [(saved.spread[start : start + 2], now.spread[start : start + 2]) for start in (0, 2)]
    return all(abs(a[0] - b[0]) <= _SIGMAS * math.hypot(a[1], b[1]) / math.sqrt(count) for a, b in pairs)


def resemble(signs: int, others: int) -> bool:
    """Whether two arrays rise and fall together, as weights do before and after some training."""
    return min(signs.bit_count(), others.bit_count()) >= 24 and (signs ^ others).bit_count() <= 10
