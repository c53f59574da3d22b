"""Which of a model's weights `trainable_only` leaves out, and whether they are the same when it is restored."""

import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.state.walk import Restorer, Saver

Fingerprint = Callable[[Any], str]


def left_out(
    weights: Mapping[str, Any], frozen: Collection[str], fingerprint: Fingerprint, path: KeyPath, saver: Saver
) -> dict[str, str] | None:
    """Returns the fingerprints of the frozen weights that are as they were given. None without `trainable_only`."""
    if not saver.start.trainable_only:
        saver.frozen_bytes |= {id(weights[name]): _bytes_of(weights[name]) for name in frozen}
        return None
    if saver.is_trial:  # those that are trained have one too, since they may be frozen before the first step
        saver.start.fingerprints[path.text] = {name: fingerprint(weight) for name, weight in weights.items()}
        return {}
    first = saver.start.fingerprints.get(path.text, {})
    return {name: first[name] for name in frozen if name in first and fingerprint(weights[name]) == first[name]}


def _bytes_of(weight: Any) -> int:
    return int(getattr(getattr(weight, "value", weight), "nbytes", 0))  # Keras wraps its arrays


def require_same_base(
    weights: Mapping[str, Any],
    base: Mapping[str, str] | None,
    fingerprint: Fingerprint,
    path: KeyPath,
    restorer: Restorer,
) -> None:
    """Raises Misfit unless the model has the very weights that were left out."""
    if base is None:
        return
    for name, expected in base.items():
        if name not in weights or fingerprint(weights[name]) != expected:
            raise Misfit(
                f"it was saved with trainable_only=True, without the frozen weights of {path.short}, and on another "
                f"base: {name} {'has other values, or another type' if name in weights else 'is missing'}. Load the "
                "same pretrained weights as then, or set the same seed before you build the model"
            )
    # The other weights have been changed by the run, even if they were like this when the state was given.
    restorer.change_later(restorer.start.fingerprints.__setitem__, path.text, dict(base))


def fingerprint_of_array(array: Any) -> str:
    """Returns a checksum of a NumPy array's type, shape and content."""
    description = f"{array.dtype.name}{array.shape}".encode()
    return f"{zlib.crc32(array.ravel().view('u1'), zlib.crc32(description)):08x}"
