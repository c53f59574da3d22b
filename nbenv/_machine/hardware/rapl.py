"""The CPU's energy counters (Intel's and AMD's RAPL), and zeusd, which reads them for users who may not."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nbenv._base.system import System
from nbenv._machine.hardware.sensor import Sensor
from nbenv._machine.report_records import EnergyMeter

# Docker masks the first, so Zeus has its users mount the tree on the second.
_TREES = ("/sys/class/powercap/intel-rapl", "/zeus_sys/class/powercap/intel-rapl")


class Package(NamedTuple):
    name: str
    path: str
    dram: str | None


def packages(system: System) -> list[Package]:
    for tree in _TREES:
        found: list[Package] = []
        for path, name in _zones(system, tree):
            # `psys` is the whole board, and would count the CPU twice.
            if name.startswith("package") and not any(_is_mirror(system, name, path, other) for other in found):
                dram = next((zone for zone, kind in _zones(system, path) if kind == "dram"), None)
                found.append(Package(name, path, dram))
        if found:
            return found
    return []


def probe(system: System) -> list[EnergyMeter]:
    meters = []
    for package in packages(system):
        counter = f"{package.path}/energy_uj"
        if system.exists(counter):
            forbidden = system.read(counter) is None
            meters.append(
                EnergyMeter(
                    kind="rapl",
                    name=package.name,
                    readable=system.read_int(counter) is not None,
                    metrics=("cpu", "dram") if package.dram else ("cpu",),
                    path=package.path,
                    note="only root may read it" if forbidden else None,
                )
            )
    if address := system.env("ZEUSD_SOCK_PATH") or system.env("ZEUSD_HOST_PORT"):
        missing = system.env("ZEUSD_SOCK_PATH") and not system.exists(address)
        note = "configured, but the socket does not exist" if missing else "configured; not contacted"
        path = address.rpartition("@")[2] if not system.env("ZEUSD_SOCK_PATH") else address
        meters.append(EnergyMeter(kind="zeusd", name="zeusd", readable=None, path=path, note=note))
    return meters


def _is_mirror(system: System, name: str, path: str, other: Package) -> bool:
    """Whether two zones show the same counter.

    Each die of some AMD processors shows the whole socket's counter. Other processors' dies have their own.
    """
    socket, is_die, _ = name.partition("-die-")
    if not is_die or other.name.partition("-die-")[0] != socket:
        return False
    # The counter moves meanwhile, so the other's is read on both sides.
    before, own, after = (system.read_int(f"{zone}/energy_uj") or 0 for zone in (other.path, path, other.path))
    return 0 < before <= own <= after


def _zones(system: System, parent: str) -> list[tuple[str, str]]:
    paths = [f"{parent}/{zone}" for zone in system.listdir(parent) if re.fullmatch(r"intel-rapl(:\w+)+", zone)]
    return [(path, system.read(f"{path}/name") or "") for path in paths]


def sensors(system: System) -> Iterator[Sensor]:
    for number, package in enumerate(packages(system)):
        for part, zone in ((f"CPU {number}", package.path), (f"DRAM {number}", package.dram)):
            if zone and system.read_int(f"{zone}/energy_uj") is not None:
                yield Sensor((), _WrappingCounter(system, part, zone))


class _WrappingCounter:
    def __init__(self, system: System, part: str, zone: str) -> None:
        self._system, self._part, self._zone = system, part, zone
        self._range = system.read_int(f"{zone}/max_energy_range_uj")
        self._last: int | None = None
        self._microjoules = 0

    def __call__(self) -> dict[str, float]:
        now = self._system.read_int(f"{self._zone}/energy_uj")
        if now is None:
            return {}
        if self._last is not None:
            self._microjoules += (
                now - self._last if now >= self._last else now + (self._range or self._last) - self._last
            )
        self._last = now
        return {f"joules:{self._part}": self._microjoules / 1e6}
