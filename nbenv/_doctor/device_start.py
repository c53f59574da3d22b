"""The user's devices: `env.device` and its kin, and `pick_devices`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nbenv._base.words import framework_label
from nbenv._doctor.device_requests import why_broken, why_mask_is_ignored, why_no_choice, why_not_accelerated
from nbenv._machine.devices import starting
from nbenv._machine.devices.backend import Started
from nbenv._machine.devices.launchers import is_first
from nbenv._machine.facts import Facts, Request, Trial
from nbenv._machine.probing import current_tpus
from nbenv._machine.report_records import NbenvError
from nbenv._session import Session
from nbenv._ui import text_page

if TYPE_CHECKING:
    from nbenv._machine.devices.picking import TorchDevice


def start(session: Session, request: Request) -> Started:
    facts = session.facts_for(request)
    candidates = starting.choose(facts)
    if reason := why_no_choice(facts, candidates):
        raise NbenvError(reason)
    framework, wanted = candidates[0], request.accelerator
    label = framework_label(framework)
    if request.framework is None:
        _tell_choice(session, framework)

    def fresh_facts() -> Facts:
        """Reads the machine again. Packages and variables may have changed since setup()."""
        session.look(with_folders=False)
        return session.facts_for(request._replace(framework=framework))

    try:
        started = starting.start(framework, starting.request_for(facts))
    except Exception as error:
        from nbenv._doctor.evidence import failure, with_clues

        raise NbenvError(why_broken(fresh_facts(), with_clues(failure(framework, error)))) from error
    session.framework_notes.started[framework] = Trial(framework, started.backend, started.names)
    if not started.meets(wanted):
        raise NbenvError(f"accelerator={wanted!r} cannot be met by {label}. {_why(fresh_facts(), framework, started)}")
    beside_one = facts.hardware.accelerators or facts.hardware.driver_fault
    if wanted == "auto" and started.kind == "cpu" and beside_one and is_first():
        warnings.warn(f"nbenv: {label} is using the CPU. {_why(fresh_facts(), framework, started)}", stacklevel=4)
    elif started.kind == "gpu" and _a_mask_is_set(facts) and (late := why_mask_is_ignored(fresh_facts())):
        warnings.warn(f"nbenv: {late}", stacklevel=4)
    return started


def _tell_choice(session: Session, framework: str) -> None:
    """Says once whether `env.device` is torch's or JAX's, when both are imported.

    Either could be meant, and the other's arrays cannot go on this device.
    """
    notes = session.framework_notes
    if sys.modules.get("torch") and sys.modules.get("jax") and not notes.has_told_choice and is_first():
        notes.has_told_choice = True
        other = "jax" if framework == "torch" else "torch"
        text_page.write(
            f"nbenv: torch and JAX are both imported, and env.device chose {framework_label(framework)}. "
            f"For {framework_label(other)}, pass framework={other!r} to setup().",
            sys.stderr,
        )


def _why(facts: Facts, framework: str, started: Started) -> str:
    from nbenv._doctor.evidence import telling_lines, with_clues

    trial = Trial(framework, started.backend, fallback=started.fallback, output=telling_lines(started.log))
    return why_not_accelerated(facts, with_clues(trial) if trial.words else trial)


def _a_mask_is_set(facts: Facts) -> bool:
    return any(tools.mask_variable in os.environ for tools in facts.hardware.tools.values() if tools.mask_variable)


def pick_devices(architecture_devices: Iterable[str], desired_device: str | None = None) -> list[TorchDevice]:
    """The torch devices to train on, given those that a model supports, best first.

    `desired_device` is one of `cpu`, `gpu`, `multi-gpu`, `cuda`, `cuda:1`, `multi-cuda`, `mps`, `xpu`, `xla`,
    `tpu`, `mlu`, `musa`, `npu`, `sdaa` or `hpu`, in any letter case. A mismatch is a ValueError. Leaving a
    preferred device, or more GPUs, unused is a UserWarning.

    >>> nbenv.pick_devices(["cpu"])
    [device(type='cpu')]
    """
    from nbenv._machine.devices.picking import pick

    return pick(architecture_devices, desired_device, lambda: bool(current_tpus()))
