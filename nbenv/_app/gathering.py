"""Runs every probe, under one deadline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from nbenv import _checks, _hardware, _software
from nbenv._core.facts import Facts, Frontend, Platform
from nbenv._core.records import Accelerator, NbenvError
from nbenv._core.system import System, explain
from nbenv._core.threads import PROBE_SECONDS, Deadline, gather
from nbenv._frameworks import running
from nbenv._frameworks.launch import current_rank
from nbenv._hardware import tpu
from nbenv._hosts.interpreter import describe_host, locale_state
from nbenv._software import accelerate

K = TypeVar("K")
S = TypeVar("S")

_HOST, _SOFTWARE, _ACCELERATE = "the system", "the installed packages", "accelerate's configuration"
_STARTED = "the started frameworks"


def gather_facts(
    system: System,
    platform: Platform,
    frontend: Frontend,
    notes: running.Notes,
    surveys: Mapping[K, Callable[[], S]],
    *,
    packages: Sequence[str] = (),
    accelerate_config: str | None = None,
    thorough: bool = False,
) -> tuple[Facts, dict[K, S]]:
    """Runs every probe. Returns the facts about the machine, and the results of the `surveys` that finished.

    A `thorough` look reads every installed package's requirements, which the first cell has no time for.
    """
    deadline = Deadline(PROBE_SECONDS)
    calls: dict[Any, Callable[[], Any]] = {
        # JAX answers under a lock, which it holds for as long as it takes to start.
        _STARTED: lambda: (running.holders(), running.views(notes)),
        _HOST: partial(describe_host, platform, frontend, system),
        **_hardware.probes(system, deadline),
        _SOFTWARE: partial(_software.probe, system, deadline, packages, thorough),
        _ACCELERATE: partial(accelerate.probe, system, accelerate_config),
        **surveys,
    }
    results, errors = gather(calls, deadline)
    if accelerate_config and (error := errors.get(_ACCELERATE)):
        cause = str(error) if isinstance(error, accelerate.BadConfig) else explain(error)
        raise NbenvError(f"Could not read accelerate's configuration {accelerate_config}: {cause}.")
    for what, error in errors.items():
        system.fail(str(what), error)
    started, views = results.get(_STARTED, (frozenset({"unknown"}), ()))
    software = results.get(_SOFTWARE) or _software.unknown(packages)
    facts = Facts(
        platform=platform,
        frontend=frontend,
        host=results.get(_HOST) or describe_host(platform, frontend, None),
        hardware=_hardware.assemble(results),
        software=software._replace(accelerate=results.get(_ACCELERATE, software.accelerate)),
        environ={name: system.env(name) for name in _checks.VARIABLES},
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
    host, hardware = describe_host(platform, frontend, None), _hardware.assemble({})
    return Facts(platform, frontend, host, hardware, _software.outline(), {}, os.getpid(), time.time())


def current_tpus() -> Sequence[Accelerator]:
    deadline = Deadline(PROBE_SECONDS)
    results, _ = gather({"TPUs": partial(tpu.probe, System(), deadline)}, deadline)
    return results["TPUs"].accelerators if results else ()
