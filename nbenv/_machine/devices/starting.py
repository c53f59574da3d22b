"""Chooses a framework and starts it, when the user first asks for a device."""

from __future__ import annotations

import importlib
import sys

from nbenv._base.modules import is_regular
from nbenv._base.versions import release
from nbenv._machine.devices import started_frameworks
from nbenv._machine.devices.backend import DeviceRequest, Started
from nbenv._machine.devices.choosing import candidates, kind_of
from nbenv._machine.devices.launchers import current_rank
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import CHOICES, FRAMEWORKS


def is_installed(framework: str) -> bool:
    return is_regular(FRAMEWORKS[framework].module)


def choose(facts: Facts) -> tuple[str, ...]:
    """The `candidates`, by what is installed and imported now, which may have changed since setup()."""
    return candidates(
        facts.request.framework,
        installed=[name for name in FRAMEWORKS if is_installed(name)],
        imported=[name for name in CHOICES if sys.modules.get(name)],
        started=started_frameworks.holders(),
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
    started: Started = importlib.import_module(f"nbenv._machine.devices.{framework}_backend").start(request)
    return started
