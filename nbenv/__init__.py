"""The first cell of an ML notebook.

    import nbenv
    env = nbenv.setup("mnist")

Each name is imported when it is first used, so `import nbenv` itself costs nothing.
"""

from nbenv._version import __version__ as __version__

TYPE_CHECKING = False  # importing typing for this would cost more than the rest of the import
if TYPE_CHECKING:
    from nbenv._app.dashboard import dashboard
    from nbenv._app.devices import pick_devices
    from nbenv._app.environment import Environment
    from nbenv._app.report import Report, report
    from nbenv._app.runs import Run
    from nbenv._app.saving import saving
    from nbenv._app.setup import setup
    from nbenv._core.records import (
        AccelerateConfig,
        Accelerator,
        Cpu,
        DeviceType,
        Disk,
        EnergyMeter,
        Framework,
        Host,
        Memory,
        NbenvError,
        Partition,
        Paths,
        Problem,
    )
    from nbenv._runs.records import Cell, Change
    from nbenv._software.availability import available
    from nbenv._storage.saving.checkpoints import Checkpoint
    from nbenv._storage.saving.experiments import Experiment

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
    "Checkpoint": "_storage.saving.checkpoints",
    "Experiment": "_storage.saving.experiments",
    "Cell": "_runs.records",
    "Change": "_runs.records",
    "Run": "_app.runs",
    "Environment": "_app.environment",
    "Report": "_app.report",
    "available": "_software.availability",
    "dashboard": "_app.dashboard",
    "pick_devices": "_app.devices",
    "report": "_app.report",
    "saving": "_app.saving",
    "setup": "_app.setup",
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
        value = globals()[name] = getattr(import_module(f"nbenv.{_HOMES.get(name, '_core.records')}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat"]


def load_ipython_extension(shell: object) -> None:
    from nbenv._commands.magic import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    from nbenv._commands.magic import unload

    unload(shell)
