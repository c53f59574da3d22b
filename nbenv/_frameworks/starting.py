"""Chooses a framework and starts it, when the user first asks for a device."""

from __future__ import annotations

import importlib
import sys

from nbenv._core.facts import Facts
from nbenv._core.frameworks import CHOICES, FRAMEWORKS
from nbenv._core.modules import is_regular
from nbenv._core.versions import release
from nbenv._frameworks import candidates, kind_of, running
from nbenv._frameworks.backend import DeviceRequest, Started
from nbenv._frameworks.launch import current_rank


def is_installed(framework: str) -> bool:
    return is_regular(FRAMEWORKS[framework].module)


def choose(facts: Facts) -> tuple[str, ...]:
    """The `candidates`, by what is installed and imported now, which may have changed since setup()."""
    return candidates(
        facts.request.framework,
        installed=[name for name in FRAMEWORKS if is_installed(name)],
        imported=[name for name in CHOICES if sys.modules.get(name)],
        started=running.holders(),
        tpu=kind_of(facts.request.accelerator) in ("auto", "tpu") and request_for(facts).has_tpu,
    )


def request_for(facts: Facts) -> DeviceRequest:
    chips = [chip for chip in facts.hardware.accelerators if chip.visible is not False]
    capabilities = [chip.compute_capability for chip in chips if chip.compute_capability]
    has_tpu = any(chip.type == "tpu" for chip in chips)
    return DeviceRequest(
        facts.request.accelerator, has_tpu, current_rank(), min(capabilities, key=release, default=None)
    )


def start(framework: str, request: DeviceRequest) -> Started:
    """Starts a framework on the wanted device. Whatever the framework raises is passed on."""
    started: Started = importlib.import_module(f"nbenv._frameworks.{framework}").start(request)
    return started
