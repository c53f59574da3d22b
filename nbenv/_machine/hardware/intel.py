"""Intel GPUs that torch.xpu can use. The graphics in most Intel laptops cannot be, and is left out."""

from nbenv._base.system import System
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Mask, Tools
from nbenv._machine.hardware import pci
from nbenv._machine.report_records import Accelerator

_MASK = "ZE_AFFINITY_MASK"
_TOOLS = Tools(("xpu-smi", "discovery"), ("xpu-smi", "ps"), _MASK, "xpu")
_VENDOR = 0x8086
_DRM = "/sys/class/drm"
# PCI device ids, as in Linux's intel/pciids.h; the family's name; and whether it shares the system's RAM.
_FAMILIES = (
    ((0x0B69, 0x0B6E, *range(0x0BD4, 0x0BE6)), "Intel Data Center GPU Max", False),
    (range(0x56C0, 0x56D0), "Intel Data Center GPU Flex", False),
    (range(0x5690, 0x56C0), "Intel Arc A-series", False),
    (range(0xE200, 0xE230), "Intel Arc B-series", False),
    ((0x7D51, 0x7D55, 0x6420, 0x64A0, *range(0xB080, 0xB090)), "Intel Arc Graphics", True),
)


def probe(system: System, deadline: Deadline) -> Chips:
    mask = system.env(_MASK)
    allowed = {entry.strip().partition(".")[0] for entry in mask.split(",")}
    gpus: list[Accelerator] = []
    for node in system.listdir(_DRM):
        path = f"{_DRM}/{node}/device"
        if not node.startswith("renderD") or pci.driver_of(system, path) not in ("i915", "xe"):
            continue
        if system.read_int(f"{path}/vendor", 16) != _VENDOR or not system.exists(f"/dev/dri/{node}"):
            continue
        device = system.read_int(f"{path}/device", 16)
        gpus += [
            Accelerator(
                type="gpu",
                vendor="intel",
                index=len(gpus),
                name=name,
                memory_total=_memory(system, path),
                unified_memory=unified,
                visible=not mask or str(len(gpus)) in allowed,
            )
            for ids, name, unified in _FAMILIES
            if device in ids
        ]
    if not gpus:
        return Chips()
    return Chips(tuple(gpus), mask=Mask("intel", _MASK, mask) if mask else None, tools={"intel": _TOOLS})


def _memory(system: System, path: str) -> int | None:
    """Reads a card's total memory, which only some builds of each driver tell."""
    files = [f"{path}/drm/{card}/lmem_total_bytes" for card in system.listdir(f"{path}/drm")]
    files += [f"{path}/{tile}/physical_vram_size_bytes" for tile in ("tile0", "tile1")]
    return sum(system.read_int(file, 0) or 0 for file in files) or None
