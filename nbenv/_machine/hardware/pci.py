"""Devices on the PCI bus, whether or not they have a driver."""

import posixpath
from typing import NamedTuple

from nbenv._base.system import System

_DEVICES = "/sys/bus/pci/devices"
DISPLAY = 0x03


class PciDevice(NamedTuple):
    address: str
    path: str
    device: int | None
    base_class: int | None
    driver: str | None


def find(system: System, vendor: int) -> list[PciDevice]:
    found = []
    for address in system.listdir(_DEVICES):
        path = f"{_DEVICES}/{address}"
        if system.read_int(f"{path}/vendor", 16) == vendor:
            device_class = system.read_int(f"{path}/class", 16)
            base_class = None if device_class is None else device_class >> 16
            device = system.read_int(f"{path}/device", 16)
            found.append(PciDevice(address, path, device, base_class, driver_of(system, path)))
    return found


def driver_of(system: System, device_path: str) -> str | None:
    return posixpath.basename(system.readlink(f"{device_path}/driver") or "") or None
