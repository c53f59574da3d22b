"""Steers the frameworks through environment variables, without importing one or claiming a chip.

The record of what nbenv changed is itself a variable, so a child process also knows which values are not the user's.
"""

import json
import os
import sys
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

from nbenv._base.system import System
from nbenv._machine.devices import started_frameworks
from nbenv._machine.facts import Facts, VariableChange
from nbenv._machine.frameworks import kind_of

_RECORD = "_NBENV_CHANGED"


def apply(facts: Facts, notes: started_frameworks.Notes) -> None:
    """Restores what an earlier setup() changed, and sets what this one needs."""
    earlier = next((change for change in changes() if change.variable == "JAX_PLATFORMS"), None)
    _replace_changes(wanted_variables(facts))
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _OnImportOfXla)]
    if facts.request.framework is None and not _is_for_xla(facts) and (later := _for_xla_launch(facts)):
        sys.meta_path.insert(0, _OnImportOfXla(later))
    _tell_imported_jax(facts.request.accelerator, earlier and earlier.new, notes)


def wanted_variables(facts: Facts) -> dict[str, str | None]:
    if facts.request.accelerator == "cpu":
        return {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}
    tpus = [chip for chip in facts.hardware.accelerators if chip.type == "tpu"]
    if not tpus or kind_of(facts.request.accelerator) == "gpu":
        return {}
    environ = users_environ()
    builds = {name: build.backends for name, build in facts.software.builds.items()}
    wanted: dict[str, str | None] = {}
    if facts.request.framework in (None, "jax") and "tpu" in builds.get("jax", ()) and not environ.get("JAX_PLATFORMS"):
        wanted["JAX_PLATFORMS"] = "tpu,cpu"  # a TPU that fails to start is then an error, not a silent CPU
    if facts.request.framework in (None, "torch") and "tpu" in builds.get("torch_xla", ()):
        wanted["PJRT_DEVICE"] = environ.get("PJRT_DEVICE") or "TPU"
    return wanted | _for_xla_launch(facts) if _is_for_xla(facts) else wanted


def _is_for_xla(facts: Facts) -> bool:
    """Whether it is known that the TPU is not for JAX."""
    if facts.request.framework:
        return facts.request.framework == "torch"
    return "torch_xla" in facts.software.imported or "jax" not in facts.software.builds


def _for_xla_launch(facts: Facts) -> dict[str, str | None]:
    """Lists the changes to variables that torch_xla.launch needs.

    Kaggle presets two variables for JAX's one process, and torch_xla.launch does not replace a preset value.
    """
    tpus = [chip for chip in facts.hardware.accelerators if chip.type == "tpu"]
    if (
        not tpus
        or kind_of(facts.request.accelerator) not in ("auto", "tpu")
        or "torch_xla" not in facts.software.builds
    ):
        return {}
    environ = users_environ()
    is_preset = environ.get("TPU_PROCESS_ADDRESSES") == "local" or facts.platform.presets_tpu_for_one_process
    if not is_preset or "PJRT_LOCAL_PROCESS_RANK" in environ or (tpus[0].hosts or 1) > 1:
        return {}
    wanted: dict[str, str | None] = {"TPU_PROCESS_ADDRESSES": None, "CLOUD_TPU_TASK_ID": None}
    if "CLOUD_TPU_TASK_ID" in environ and "TPU_WORKER_ID" not in environ:
        wanted["TPU_WORKER_ID"] = "0"  # torch_xla needs one of the two
    return wanted


class _OnImportOfXla:
    """Changes variables once it turns out that the TPU is for torch_xla. As an import finder, it finds nothing."""

    def __init__(self, wanted: dict[str, str | None]) -> None:
        self._wanted = wanted

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Many libraries ask whether torch_xla is there. Only importing it asks for its submodules.
        if self._wanted and name.startswith("torch_xla."):
            wanted, self._wanted = self._wanted, {}
            _replace_changes({change.variable: change.new for change in changes()} | wanted)


def _tell_imported_jax(accelerator: str, earlier_value: str | None, notes: started_frameworks.Notes) -> None:
    """Sets the platforms of a JAX that has been imported already. JAX reads JAX_PLATFORMS once, on import."""
    config = getattr(sys.modules.get("jax"), "config", None)
    if config is None or started_frameworks.jax_is_started():
        return
    with suppress(AttributeError):
        if accelerator == "cpu":
            if config.jax_platforms != "cpu":
                notes.jax_platforms_before[:] = [config.jax_platforms]
                config.update("jax_platforms", "cpu")
        elif notes.jax_platforms_before:
            config.update("jax_platforms", notes.jax_platforms_before.pop())
        elif earlier_value and config.jax_platforms == earlier_value:  # it was imported under nbenv's value
            config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))


def changes() -> tuple[VariableChange, ...]:
    """Lists nbenv's changes to variables that still stand. A value that the user has set since is theirs."""
    try:
        recorded = [VariableChange(*entry) for entry in json.loads(os.environ.get(_RECORD, "[]"))]
        return tuple(change for change in recorded if os.environ.get(change.variable) == change.new)
    except (TypeError, ValueError):
        return ()


def users_environ() -> dict[str, str]:
    environ = dict(os.environ)
    for change in changes():
        _put(environ, change.variable, change.old)
    return environ


def users_system() -> System:
    """The machine as the user set it up: a variable that nbenv changed is no finding."""
    return System(environ=users_environ())


def _replace_changes(wanted: Mapping[str, str | None]) -> None:
    """Restores what nbenv changed before, then sets these. None removes a variable."""
    for change in changes():
        _put(os.environ, change.variable, change.old)
    made = tuple(
        VariableChange(name, os.environ.get(name), new) for name, new in wanted.items() if os.environ.get(name) != new
    )
    for change in made:
        _put(os.environ, change.variable, change.new)
    _put(os.environ, _RECORD, json.dumps(made) if made else None)


def _put(environ: MutableMapping[str, str], name: str, value: str | None) -> None:
    if value is None:
        environ.pop(name, None)
    else:
        environ[name] = value
