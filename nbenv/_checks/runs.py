"""How the last run ended, and what has changed since."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from nbenv._checks import advice, compatibility
from nbenv._checks.finding import Check, Finding
from nbenv._core.facts import Facts
from nbenv._core.frameworks import FRAMEWORKS
from nbenv._core.last_run import Ending
from nbenv._core.words import clock, framework_label, size

# These must go back with their framework, or they would be out of step with it.
_COMPANIONS = ("torchvision", "torchaudio", "jaxlib", "libtpu")
_NEAR_THE_LIMIT = 0.8


def environment(facts: Facts) -> dict[str, str | None]:
    """What a run is compared by. Whatever could not be read is left out, so that it is no change."""
    found: dict[str, str | None] = {"Python": facts.host.python}
    if facts.hardware.complete and not facts.hardware.driver_fault:
        chips = facts.hardware.accelerators
        counts = Counter(chip.name for chip in chips)
        if None not in counts:
            names = (f"{count} × {name}" if count > 1 else str(name) for name, count in counts.items())
            found["accelerator"] = " + ".join(names) or None
        found["driver"] = next((chip.driver for chip in chips if chip.driver), None)
    if facts.software.complete:
        found.update({name: facts.software.packages.get(name) for name in (*FRAMEWORKS, *_COMPANIONS)})
    return found


def explain_ending(ending: Ending, subject: str) -> str:
    """Tells how a run ended, in whole sentences about `subject`, which is "The last kernel" or the like."""
    where = f" in cell {ending.cell}" if ending.cell is not None else ""
    if ending.source:
        where += f" (`{ending.source.replace('`', chr(39))}`)"
    when = clock(ending.heard, with_date=True)
    if ending.how == "out-of-memory":
        if ending.ram and ending.ram_limit and ending.ram >= _NEAR_THE_LIMIT * ending.ram_limit:
            return f"{subject} ran out of RAM{where}, at {_share(ending.ram, ending.ram_limit)}."
        return f"{subject} ran out of RAM{where}.{_last_readings(ending)}"
    if ending.how == "crashed":
        stack = f" It was in {', called from '.join(ending.stack[:4])}." if ending.stack else ""
        return f"{subject} crashed{where}, outside Python's own code ({ending.signal}).{stack}"
    if ending.how == "killed":
        return f"{subject} stopped{where}, for a reason that left no trace.{_last_readings(ending)}"
    if ending.how == "vanished":
        return f"{subject} was on another runtime, and was last heard from at {when}{where}.{_last_readings(ending)}"
    return {
        "running": f"{subject} is still running.",
        "ended": f"{subject} ended normally.",
        "stopped": f"{subject} was stopped while no cell was running.",
    }.get(ending.how, f"{subject} is on another machine, and was last heard from at {when}.")


def died(facts: Facts) -> Iterator[Finding]:
    death = facts.last_run and facts.last_run.death
    if not death:
        return
    fix = {
        "out-of-memory": "Load less at a time, or `del` what you no longer need.",
        "crashed": "Suspect the compiled package called last. `nbenv.report(probe=True)` tries the frameworks.",
    }.get(death.how, "Resume from your last checkpoint.")
    if death.script is None:
        fix += " `env.runs()` has that run's cells."
    subject = "The last kernel" if death.script is None else f"The last run of {death.script}"
    yield Finding("kernel-died", "warning", explain_ending(death, subject), fix, explains=False)


def changed(facts: Facts) -> Iterator[Finding]:
    before = facts.last_run.environment if facts.last_run else {}
    now = environment(facts)
    differing = [name for name in now if name in before and before[name] != now[name]]
    # A framework that has only been added breaks nothing that worked.
    told = [name for name in differing if name in ("Python", "accelerator") or (name in FRAMEWORKS and before[name])]
    if not told:
        return
    changes = (f"{framework_label(name)} {before[name] or 'none'} → {now[name] or 'none'}" for name in told)
    fix = "Nothing, if your code still works. `env.changes()` lists what else has changed."
    if any(name in FRAMEWORKS for name in told):
        pinned = {name: old for name in differing if name in (*FRAMEWORKS, *_COMPANIONS) and (old := before[name])}
        fix += f" To go back, {advice.run_install(facts, *_pins(pinned))}."
    yield Finding("environment-changed", "info", f"Since the last run: {', '.join(changes)}.", fix, explains=False)


def _pins(versions: Mapping[str, str]) -> list[str]:
    """Writes versions as requirements for pip. PyPI has no tagged build such as `2.9.0+cu126`."""
    pins, tag = (
        [f"{name}=={version}" for name, version in versions.items()],
        versions.get("torch", "").partition("+")[2],
    )
    if tag.startswith(("cpu", "cu", "rocm", "xpu")):
        return [*pins, "--extra-index-url", compatibility.TORCH_INDEX + tag]
    return [pin.partition("+")[0] for pin in pins]


def _last_readings(ending: Ending) -> str:
    readings = []
    if ending.ram:
        readings.append(f"{_share(ending.ram, ending.ram_limit)} of RAM")
    if ending.gpu_memory:
        readings.append(f"{_share(ending.gpu_memory, ending.gpu_memory_limit)} of GPU memory")
    return f" At the last reading, {' and '.join(readings)} were in use." if readings else ""


def _share(used: int, limit: int | None) -> str:
    """Writes a use and its limit, as in `11.4 of 11.5 GiB`."""
    if not limit:
        return size(used)
    unit = size(limit).partition(" ")[2]
    return f"{size(used).removesuffix(' ' + unit)} of {size(limit)}"


CHECKS = (
    Check(died, ("kernel-died",), can_pass=lambda facts: False),  # the past is never solved
    Check(changed, ("environment-changed",)),
)
