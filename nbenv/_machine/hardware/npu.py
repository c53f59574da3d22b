"""Huawei Ascend and Intel Gaudi chips, as far as their device nodes show them."""

from nbenv._base.system import System, whole_number
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Tools
from nbenv._machine.report_records import Accelerator

_HABANA = 0x1DA3
_ASCEND_MASK, _GAUDI_MASK = "ASCEND_RT_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES"
_TOOLS = {
    "huawei": Tools(("npu-smi", "info"), ("npu-smi", "info"), _ASCEND_MASK, "npu"),
    "intel": Tools(("hl-smi",), ("hl-smi",), _GAUDI_MASK, "hpu"),
}


def probe(system: System, deadline: Deadline) -> Chips:
    chips = (*_ascend(system), *_gaudi(system))
    return Chips(chips, tools={chip.vendor: _TOOLS[chip.vendor] for chip in chips})


def _ascend(system: System) -> list[Accelerator]:
    numbers = (whole_number(n.removeprefix("davinci")) for n in system.listdir("/dev") if n.startswith("davinci"))
    visible = None if _ASCEND_MASK in system.environ else True
    return [
        Accelerator(type="npu", vendor="huawei", index=number, name="Ascend NPU", visible=visible)
        for number in numbers
        if number is not None
    ]


def _gaudi(system: System) -> list[Accelerator]:
    # The small NPU in Intel laptops is an `accel` device too, under another vendor id.
    paths = [f"/sys/class/accel/{node}/device" for node in system.listdir("/dev/accel")]
    cards = [path for path in paths if system.read_int(f"{path}/vendor", 16) == _HABANA]
    masked = system.env(_GAUDI_MASK) not in ("", "all")
    return [
        Accelerator(
            type="hpu",
            vendor="intel",
            index=index,
            name=f"Intel {(system.read(f'{path}/device_type') or 'Gaudi').title()}",
            visible=None if masked else True,
        )
        for index, path in enumerate(cards)
    ]
