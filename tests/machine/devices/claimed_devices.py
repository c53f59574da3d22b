"""Patches real frameworks so that they claim devices which this machine lacks."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock


@contextmanager
def torch_claims(cuda=0, mps_built=False, mps=False, capabilities=None, hip=None, **others):
    """Yields the list of devices that were made current."""
    import torch

    chosen = []

    def backend(count):
        return {
            "is_available": lambda: count > 0,
            "device_count": lambda: count,
            "get_device_name": lambda index: "NVIDIA A100",
            "get_device_properties": lambda index: SimpleNamespace(gcnArchName=hip, has_bfloat16_conversions=True),
            "set_device": chosen.append,
        }

    with ExitStack() as stack:
        capability = (capabilities or [(8, 0)] * cuda).__getitem__
        stack.enter_context(mock.patch.multiple(torch.cuda, **backend(cuda), get_device_capability=capability))
        stack.enter_context(
            mock.patch.multiple(torch.backends.mps, is_built=lambda: mps_built or mps, is_available=lambda: mps)
        )
        stack.enter_context(mock.patch.object(torch.version, "hip", hip and "6.4"))
        for name, count in others.items():
            stack.enter_context(mock.patch.object(torch, name, SimpleNamespace(**backend(count)), create=True))
        yield chosen


@contextmanager
def jax_claims(platform, kind, count=1, capability=None):
    import jax

    claimed = [
        SimpleNamespace(platform=platform, device_kind=kind, id=n, compute_capability=capability) for n in range(count)
    ]
    cpu = [SimpleNamespace(platform="cpu", device_kind="cpu", id=0)]
    with mock.patch.multiple(
        jax,
        devices=lambda: claimed,
        local_devices=lambda backend=None: cpu if backend == "cpu" else claimed,
        process_count=lambda: 1,
    ):
        yield claimed
