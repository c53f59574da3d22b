"""The first cell of an ML notebook.

    import nbenv
    env = nbenv.setup("mnist")

Each name is imported when it is first used, so `import nbenv` itself costs nothing.
"""

from nbenv._version import __version__ as __version__

TYPE_CHECKING = False  # importing typing for this would cost more than the rest of the import
if TYPE_CHECKING:
    from nbenv._base.errors import NbenvError
    from nbenv._checkpoints.folder.experiments import Experiment
    from nbenv._checkpoints.folder.manifest import Checkpoint
    from nbenv._environment import Environment, saving, setup
    from nbenv._machine.devices.picking import pick_devices
    from nbenv._machine.report_records import (
        AccelerateConfig,
        Accelerator,
        Cpu,
        DeviceType,
        Disk,
        EnergyMeter,
        Framework,
        Host,
        Memory,
        Partition,
        Paths,
        Problem,
    )
    from nbenv._machine.software.availability import available
    from nbenv._record.cells_and_runs import Cell, Change
    from nbenv._ui.dashboard import dashboard
    from nbenv._ui.report import Report, report
    from nbenv._ui.runs import Run

__all__ = [
    "AccelerateConfig",
    "Accelerator",
    "Cell",
    "Change",
    "Checkpoint",
    "Cpu",
    "DeviceType",
    "Disk",
    "EnergyMeter",
    "Environment",
    "Experiment",
    "Framework",
    "Host",
    "Memory",
    "NbenvError",
    "Partition",
    "Paths",
    "Problem",
    "Report",
    "Run",
    "available",
    "dashboard",
    "pick_devices",
    "report",
    "saving",
    "setup",
]

# The rest are records.
_HOMES = {
    "Checkpoint": "_checkpoints.folder.manifest",
    "Experiment": "_checkpoints.folder.experiments",
    "Cell": "_record.cells_and_runs",
    "Change": "_record.cells_and_runs",
    "NbenvError": "_base.errors",
    "Run": "_ui.runs",
    "Environment": "_environment",
    "Report": "_ui.report",
    "available": "_machine.software.availability",
    "dashboard": "_ui.dashboard",
    "pick_devices": "_machine.devices.picking",
    "report": "_ui.report",
    "saving": "_environment",
    "setup": "_environment",
}
# What people type, and what they mean by it.
_MEANT = {
    "doctor": "nbenv.report(probe=True)",
    **{name: f"nbenv.setup().{name}" for name in ("paths", "device", "platform")},
    **{
        name: f"nbenv.setup().{name}()"
        for name in ("stage", "secret", "checkpoints", "experiments", "cells", "runs", "flush")
    },
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "compat":
            return import_module("nbenv.compat")
        if name not in __all__:
            meant = f". Use `{_MEANT[name]}`." if name in _MEANT else ""
            raise AttributeError(f"module 'nbenv' has no attribute {name!r}{meant}")
        value = globals()[name] = getattr(import_module(f"nbenv.{_HOMES.get(name, '_machine.report_records')}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat"]


def load_ipython_extension(shell: object) -> None:
    from nbenv._commands.magic import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    from nbenv._commands.magic import unload

    unload(shell)
