"""Runs every probe, under one deadline."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from nbenv._base.errors import NbenvError, explain
from nbenv._base.system import System
from nbenv._base.threads import PROBE_SECONDS, Deadline, gather
from nbenv._machine.devices import started_frameworks
from nbenv._machine.devices.launchers import current_rank
from nbenv._machine.facts import Facts, Frontend, Platform
from nbenv._machine.hardware import tpu, vendors
from nbenv._machine.hosts.interpreter import describe_host, locale_state
from nbenv._machine.report_records import Accelerator
from nbenv._machine.software import accelerate_probe, inventory

# The environment variables that checks read. A report keeps no others.
_CHECKED_VARIABLES = ("JAX_PLATFORMS", "PJRT_DEVICE", "COLAB_TPU_ADDR", "XRT_TPU_CONFIG", "LD_LIBRARY_PATH")

K = TypeVar("K")
S = TypeVar("S")

_HOST, _SOFTWARE, _ACCELERATE = "the system", "the installed packages", "accelerate's configuration"
_STARTED = "the started frameworks"


def gather_facts(
    system: System,
    platform: Platform,
    frontend: Frontend,
    notes: started_frameworks.Notes,
    surveys: Mapping[K, Callable[[], S]],
    *,
    packages: Sequence[str] = (),
    accelerate_config: str | None = None,
    thorough: bool = False,
) -> tuple[Facts, dict[K, S]]:
    """Runs every probe. Returns the facts about the machine, and the results of the `surveys` that finished.

    A `thorough` refresh reads every installed package's requirements, which the first cell has no time for.
    """
    deadline = Deadline(PROBE_SECONDS)
    calls: dict[Any, Callable[[], Any]] = {
        # JAX answers under a lock, which it holds for as long as it takes to start.
        _STARTED: lambda: (started_frameworks.holders(), started_frameworks.views(notes)),
        _HOST: partial(describe_host, platform, frontend, system),
        **vendors.probes(system, deadline),
        _SOFTWARE: partial(inventory.probe, system, deadline, packages, thorough),
        _ACCELERATE: partial(accelerate_probe.probe, system, accelerate_config),
        **surveys,
    }
    results, errors = gather(calls, deadline)
    if accelerate_config and (error := errors.get(_ACCELERATE)):
        cause = str(error) if isinstance(error, accelerate_probe.BadConfig) else explain(error)
        raise NbenvError(f"Could not read accelerate's configuration {accelerate_config}: {cause}.")
    for what, error in errors.items():
        system.fail(str(what), error)
    started, views = results.get(_STARTED, (frozenset({"unknown"}), ()))
    software = results.get(_SOFTWARE) or inventory.unknown(packages)
    facts = Facts(
        platform=platform,
        frontend=frontend,
        host=results.get(_HOST) or describe_host(platform, frontend, None),
        hardware=vendors.assemble(results),
        software=software._replace(accelerate=results.get(_ACCELERATE, software.accelerate)),
        environ={name: system.env(name) for name in _CHECKED_VARIABLES},
        pid=os.getpid(),
        read_at=time.time(),
        failures=tuple(system.failures),
        started=started,
        launched=current_rank() is not None,
        running=views,
        locale=locale_state(system),
    )
    return facts, {what: results[what] for what in surveys if what in results}


def glance(platform: Platform, frontend: Frontend) -> Facts:
    """Reads only what is needed to word a pip line. The hardware is left unknown."""
    host, hardware = describe_host(platform, frontend, None), vendors.assemble({})
    return Facts(platform, frontend, host, hardware, inventory.outline(), {}, os.getpid(), time.time())


def current_tpus() -> Sequence[Accelerator]:
    deadline = Deadline(PROBE_SECONDS)
    results, _ = gather({"TPUs": partial(tpu.probe, System(), deadline)}, deadline)
    return results["TPUs"].accelerators if results else ()
