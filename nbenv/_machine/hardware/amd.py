"""AMD GPUs, from the kernel's compute topology. amdsmi is not used: importing it without ROCm raises."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbenv._base.system import System, whole_number
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Mask, Tools
from nbenv._machine.hardware.sensor import Chip, Sensor, SensorContext, from_file, scaled
from nbenv._machine.report_records import Accelerator, EnergyMeter

_TOOLS = Tools(("rocm-smi",), ("rocm-smi", "--showpids"), "HIP_VISIBLE_DEVICES", "rocm")
_NODES = "/sys/class/kfd/kfd/topology/nodes"
_OLDEST_TARGET = 90000  # gfx900
# Integrated graphics that the kernel lists, but that no framework's wheels are built for.
_DISPLAY_ONLY = frozenset(f"gfx{n}" for n in ("902", "909", "90c", "1013", "1037"))
_SHARE_RAM = _DISPLAY_ONLY | {f"gfx{n}" for n in (1033, 1035, 1036, 1103, 1150, 1151, 1152, 1153)}
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_SPLIT_MODES = ("DPX", "TPX", "QPX", "CPX")
# By PCI id, as in libdrm's amdgpu.ids. A cloud machine usually has the virtual function (VF).
_NAMES: dict[int | None, str] = {
    0x738C: "AMD Instinct MI100",
    0x7408: "AMD Instinct MI250X",
    0x740C: "AMD Instinct MI250 or MI250X",
    0x740F: "AMD Instinct MI210",
    0x74A0: "AMD Instinct MI300A",
    0x74A1: "AMD Instinct MI300X",
    0x74A2: "AMD Instinct MI308X",
    0x74A5: "AMD Instinct MI325X",
    0x74B5: "AMD Instinct MI300X VF",
    0x75A0: "AMD Instinct MI350X",
    0x75A3: "AMD Instinct MI355X",
    0x75B0: "AMD Instinct MI350X VF",
    0x75B3: "AMD Instinct MI355X VF",
}


class Card(NamedTuple):
    """A GPU as ROCm counts them: a whole card, or a partition of one."""

    path: str  # of its render node's device
    node: str  # its folder in the compute topology
    architecture: str | None
    computes: bool
    is_partition: bool
    pci_id: int | None
    uuid: str | None


def _cards(system: System) -> list[Card]:
    """Lists the AMD GPUs.

    In ROCm's order. A container sees all of its host's cards in sysfs, but has nodes only for its own.
    """
    found = []
    if system.exists("/dev/kfd"):
        for number in system.listdir(_NODES):
            node = f"{_NODES}/{number}"
            properties = {key: whole_number(value) for key, value in system.read_fields(f"{node}/properties").items()}
            render_node = f"renderD{properties.get('drm_render_minor')}"
            if properties and properties.get("simd_count") is None:
                system.fail(f"{node}/properties", "it has no simd_count")
            if properties.get("simd_count") and system.exists(f"/dev/dri/{render_node}"):
                found.append(_card(system, f"/sys/class/drm/{render_node}/device", node, properties))
    return found


def _card(system: System, path: str, node: str, properties: Mapping[str, int | None]) -> Card:
    target, unique = properties.get("gfx_target_version"), properties.get("unique_id")
    architecture = _architecture(target // 10000, target // 100 % 100, target % 100) if target else None
    has_wheels = architecture not in _DISPLAY_ONLY and (target or _OLDEST_TARGET) >= _OLDEST_TARGET
    # A split card's first partition has the card's own device. The others have one with nothing in it.
    pci_id = system.read_int(f"{path}/device", 16)
    is_partition = pci_id is None or system.read(f"{path}/current_compute_partition") in _SPLIT_MODES
    serial = f"{unique:016x}" if unique else system.read(f"{path}/unique_id")
    return Card(
        path=path,
        node=node,
        architecture=architecture,
        computes=has_wheels or bool(system.env(_OVERRIDE)),  # the usual way to make the others work
        is_partition=is_partition,
        pci_id=pci_id or properties.get("device_id"),
        uuid=f"GPU-{serial}" if serial else None,
    )


def _architecture(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _hwmon(system: System, card: Card, *names: str) -> str | None:
    """The first of these hwmon files that the card has."""
    folders = (f"{card.path}/hwmon/{hwmon}" for hwmon in system.listdir(f"{card.path}/hwmon"))
    return next((f"{f}/{name}" for f in folders for name in names if system.exists(f"{f}/{name}")), None)


def _power_file(system: System, card: Card) -> str | None:
    return _hwmon(system, card, "power1_average", "power1_input")


def probe(system: System, deadline: Deadline) -> Chips:
    cards = _cards(system)
    visible, mask = _visible(system, [card.uuid for card in cards])
    gpus, meters = [], []
    for index, card in enumerate(cards):
        if not card.computes:
            continue
        gpus.append(_describe(system, card, index, visible=index in visible))
        if path := _power_file(system, card):
            readable = system.read(path) is not None
            meters.append(
                EnergyMeter(kind="amdgpu", name=f"GPU {index}", readable=readable, metrics=("power",), path=path)
            )
    if not gpus:
        return Chips()
    numbers = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", system.env(_OVERRIDE).strip())
    override = _architecture(*map(int, numbers.groups())) if numbers else None
    return Chips(tuple(gpus), tuple(meters), mask, tools={"amd": _TOOLS}, architecture_override=override)


def _describe(system: System, card: Card, index: int, *, visible: bool) -> Accelerator:
    unified = card.architecture in _SHARE_RAM
    name = _NAMES.get(card.pci_id) or f"AMD {card.architecture or 'GPU'}"
    if card.is_partition:  # the device's figures, where there are any, are the whole card's
        name = f"{name} partition"
        total = whole_number(system.read_fields(f"{card.node}/mem_banks/0/properties").get("size_in_bytes"))
        used = None
    else:
        name = system.read(f"{card.path}/product_name") or name
        total = system.read_int(f"{card.path}/mem_info_vram_total")
        used = None if unified else system.read_int(f"{card.path}/mem_info_vram_used")
    return Accelerator(
        type="gpu",
        vendor="amd",
        index=index,
        name=name,
        architecture=card.architecture,
        uuid=card.uuid,
        memory_total=total,
        memory_used=used,
        unified_memory=unified,
        visible=visible,
        driver=system.read("/sys/module/amdgpu/version"),
    )


def _visible(system: System, uuids: Sequence[str | None]) -> tuple[list[int], Mask | None]:
    """Works out which GPUs the masks leave. ROCR_ filters first. HIP_, or else CUDA_, picks among what is left."""
    visible, mask = list(range(len(uuids))), None
    second = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in system.environ else "CUDA_VISIBLE_DEVICES"
    for variable, select in (("ROCR_VISIBLE_DEVICES", _select_as_rocr), (second, _select_as_hip)):
        if visible and variable in system.environ:
            mask = Mask("amd", variable, system.env(variable))
            visible = [visible[place] for place in select(mask.value, [uuids[i] or "" for i in visible])]
    return visible, mask


def _select_as_rocr(mask: str, uuids: Sequence[str]) -> list[int]:
    """Applies a mask as the ROCr runtime does.

    Numbers and unique starts of UUIDs mix, in any case. A repeat, or an entry that names nothing, ends the list.
    """
    chosen: list[int] = []
    for entry in map(str.strip, mask.upper().split(",")):
        if len(entry) > len("GPU-") and entry.startswith("GPU-"):
            matches = [index for index, uuid in enumerate(uuids) if uuid.upper().startswith(entry)]
        else:
            matches = [index for index in range(len(uuids)) if index == whole_number(entry.removeprefix("+"))]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _select_as_hip(mask: str, uuids: Sequence[str]) -> list[int]:
    """Applies a mask as HIP does: numbers and UUIDs mix, are spelt exactly, and a repeat is passed over."""
    chosen: list[int] = []
    for entry in mask.split(","):
        is_uuid = entry.startswith("GPU-")
        matches = [i for i, uuid in enumerate(uuids) if entry == str(i) or (is_uuid and uuid.startswith(entry))]
        if not matches:
            break
        chosen.append(matches[0])
    return list(dict.fromkeys(chosen))


def sensors(context: SensorContext) -> Iterator[Sensor]:
    cards = _cards(context.system)
    for gpu, chip in context.chips:
        yield from _card_sensors(context.system, cards[gpu.index], gpu, chip)


def _card_sensors(system: System, card: Card, gpu: Accelerator, chip: Chip) -> Iterator[Sensor]:
    key = chip.key
    if not card.is_partition:
        yield from_file(system, f"{key}_percent", f"{card.path}/gpu_busy_percent")
        yield from_file(system, f"{key}_memory_used", f"{card.path}/mem_info_vram_used")
    if temperature := _hwmon(system, card, "temp1_input", "temp2_input"):
        yield from_file(system, f"{key}_temperature", temperature, 1e-3)
    if power := _power_file(system, card):
        keys = [f"{key}_power"]
        if not gpu.unified_memory:  # an APU reports the whole package's power, which RAPL counts already
            keys.append(f"watts:{chip.label}")
        yield Sensor((f"{key}_power",), lambda: dict.fromkeys(keys, scaled(system.read_int(power), 1e-6)))
