"""MLX, on Metal, CUDA or the CPU."""

from __future__ import annotations

import sys
from typing import Any

from nbenv._machine.devices.backend import DeviceRequest, Started, amp_dtype_name, own_index


def start(request: DeviceRequest) -> Started:
    """Makes the device MLX's default, since MLX arrays are not moved to one."""
    import mlx.core as mx

    if request.accelerator != "cpu" and mx.is_available(mx.gpu):
        kind, backend = "gpu", "metal" if sys.platform == "darwin" else "cuda"
        count = mx.device_count(mx.gpu) if hasattr(mx, "device_count") else 1
        indices = [own_index(request.rank, count)] if request.rank else range(count)
        devices = [mx.Device(mx.gpu, index) for index in indices]
        describe: Any = getattr(mx, "device_info", lambda device: {})  # new in 0.30.4
        names = tuple(str(describe(device).get("device_name", "GPU")) for device in devices)
    else:
        kind, backend, devices, names = "cpu", "cpu", [mx.Device(mx.cpu)], ("CPU",)
    amp_dtype = getattr(mx, amp_dtype_name(request.compute_capability if backend == "cuda" else None))
    started = Started(kind, backend, names, devices, lambda: devices[0], amp_dtype)
    if started.meets(request.accelerator):
        mx.set_default_device(devices[0])
    return started
