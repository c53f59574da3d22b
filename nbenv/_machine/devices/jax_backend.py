"""JAX."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nbenv._machine.devices.backend import DeviceRequest, Started, amp_dtype_name, own_index


def start(request: DeviceRequest) -> Started:
    import jax
    import jax.numpy as jnp

    with _overheard() as log:  # JAX itself prefers a TPU to a GPU to the CPU
        devices = list(jax.local_devices(backend="cpu" if request.accelerator == "cpu" else None))
    platform = devices[0].platform.lower()
    kind = platform if platform in ("cpu", "tpu") else "gpu"
    names = tuple(device.device_kind for device in devices)
    # After jax.distributed.initialize(), the local devices are this rank's own already.
    if request.rank and kind == "gpu" and jax.process_count() == 1:
        devices = [devices[own_index(request.rank, len(devices))]]
    capability = getattr(devices[0], "compute_capability", None) if kind == "gpu" else None

    amp_dtype = jnp.bfloat16 if kind == "tpu" else getattr(jnp, amp_dtype_name(capability))
    platforms = jax.config.jax_platforms
    fallback = f"JAX started with its platforms set to {platforms!r}" if platforms and kind == "cpu" else None
    return Started(kind, platform, names, devices, lambda: devices[0], amp_dtype, fallback, "\n".join(log))


@contextmanager
def _overheard() -> Iterator[list[str]]:
    """Collects the warnings that JAX logs during the block.

    A plugin that fails to load is only logged. A filter hears that, and leaves it to be printed as usual.
    """
    log: list[str] = []

    def hear(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            log.append(logging.Formatter().format(record))
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(hear)
    try:
        yield log
    finally:
        logger.removeFilter(hear)
