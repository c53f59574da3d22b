"""ml-indie-tools' MLEnv, over nbenv's own parts."""

import logging
import os
import sys
from pathlib import Path, PurePosixPath

from nbenv._base.errors import NbenvError
from nbenv._base.system import System
from nbenv._base.words import MIB
from nbenv._doctor.device_requests import too_late
from nbenv._machine.devices import device_variables
from nbenv._machine.devices.backends import Started
from nbenv._machine.facts import Request
from nbenv._machine.frameworks import CHOICES, FRAMEWORKS
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.mounts import read_mounts
from nbenv._project.drive import mounting
from nbenv._project.folders import Blocked, make_folders
from nbenv._project.placement import DRIVE_ROOT, UNNAMED
from nbenv._project.request import ACCELERATORS, FRAMEWORK_NAMES, folder_name, one_of
from nbenv._project.survey import judge
from nbenv._session import current_session


def _name(value: str | None, argument: str) -> PurePosixPath | None:
    """Checks a project's or a model's name. setup()'s own refusals point to `root=`, which MLEnv does not have."""
    try:
        return folder_name(value, argument)
    except ValueError:
        raise ValueError(f"{argument}={value!r} is not a name for a folder, such as 'mnist' or 'a/b'.") from None


class MLEnv:
    """Starts a framework on the best accelerator, and describes the result in flags.

    Like the original, it logs an error and leaves the flags False when the framework or accelerator is missing.
    `old_disable_eager` is accepted and, as in the original, unused.

    >>> nbenv.compat.MLEnv(platform="pt").is_pytorch
    True
    """

    def __init__(self, platform: str = "pt", accelerator: str = "fastest", old_disable_eager: bool = False) -> None:
        if isinstance(platform, str) and platform.lower() in ("tf", "tensorflow"):
            raise ValueError("nbenv does not set up TensorFlow. platform must be 'pt', 'jax' or 'mlx'.")
        framework = one_of("platform", platform, FRAMEWORK_NAMES)
        wanted = one_of("accelerator", accelerator, ACCELERATORS)
        session = current_session()
        session.refresh(with_folders=False)
        self._facts = facts = session.facts_for(Request(framework=framework, accelerator=wanted))

        self.log = logging.getLogger("MLEnv")
        self.known_platforms = ["pt", "jax", "mlx"]
        self.known_accelerators = ["cpu", "gpu", "tpu", "fastest"]
        self.os_type = sys.platform.capitalize()
        self.py_version = facts.host.python
        self.is_conda = facts.host.conda is not None
        self.is_notebook = hasattr(current_shell(), "kernel")
        self.is_colab = self.is_notebook and facts.platform.is_colab
        self.tpu_strategy, self.flush_timer, self.flush_timeout = None, 0, 180

        started = self._start()
        version = self._version(framework)
        self.pt_version, self.jax_version, self.mlx_version = (
            version if framework == name else None for name in CHOICES
        )
        self.is_pytorch, self.is_jax, self.is_mlx = map(bool, (self.pt_version, self.jax_version, self.mlx_version))
        self.is_cpu, self.is_gpu, self.is_tpu = (bool(started and started.kind == k) for k in ("cpu", "gpu", "tpu"))
        self.tpu_type = f"TPU, {len(started.devices)} nodes" if started and self.is_tpu else None
        self.gpu_type, self.gpu_memory = self._gpu(started)

    def describe(self) -> str:
        """The system and the framework, in one line.

        >>> nbenv.compat.MLEnv().describe()
        'OS: ..., Python: ... Pytorch: ...'
        """
        return f"{self.describe_osenv()} {self.describe_mlenv()}"

    def describe_osenv(self) -> str:
        """The system, Python, and the kind of notebook.

        >>> nbenv.compat.MLEnv().describe_osenv()
        'OS: ..., Python: ...'
        """
        words = f"OS: {self.os_type}, Python: {self.py_version}"
        if self.is_conda:
            words += " (Conda)"
        if self.is_notebook:
            words += ", Colab Jupyter Notebook" if self.is_colab else ", Jupyter Notebook"
        return words

    def describe_mlenv(self) -> str:
        """The framework, and what it runs on.

        >>> nbenv.compat.MLEnv().describe_mlenv()
        'Pytorch: ...'
        """
        versions = {"Pytorch": self.pt_version, "JAX": self.jax_version, "MLX": self.mlx_version}
        framework = next((f"{name}: {v}" for name, v in versions.items() if v), "(no-ml-platform) ")
        gpu = f"GPU: {self.gpu_type}" + (f" ({self.gpu_memory})" if self.gpu_memory else "")
        parts = {f"TPU: {self.tpu_type}": self.is_tpu, gpu: self.is_gpu, "CPU": self.is_cpu}
        return ", ".join([framework, *(part for part, applies in parts.items() if applies)])

    def mount_gdrive(
        self, mount_point: str = "/content/drive", root_path: str = "/content/drive/My Drive"
    ) -> tuple[bool, str]:
        """Whether Drive is mounted, and `root_path` on it; otherwise False and the working directory.

        >>> is_mounted, root = nbenv.compat.MLEnv().mount_gdrive()
        """
        drive = current_session().store.drive
        try:
            if not self.is_colab:
                raise mounting.DriveUnavailable("Google Drive can be mounted only in a Colab notebook.", "")
            point = mounting.connect(drive, Path(mount_point).absolute(), print).parent
        except mounting.DriveUnavailable as failure:
            self.log.error("%s", failure.fault.cause)  # the fix speaks of setup() and its arguments
            return False, os.getcwd()
        located = drive.locate(Path(root_path).absolute())
        if located is None:
            self.log.error("%s is not on Google Drive, which is mounted at %s.", root_path, point)
            return False, os.getcwd()
        return True, str(point / located[1])

    def init_paths(
        self, project_name: str | None = None, model_name: str | None = None
    ) -> tuple[str, str, str, str, str]:
        """Makes the folders, and returns root, project, model, data and log. The name counts only on Drive.

        >>> root, project, model, data, logs = nbenv.compat.MLEnv().init_paths("mnist")
        """
        system = System()
        name = _name(project_name, "project_name") if self.is_colab else None
        subfolder = _name(model_name or None, "model_name")
        on_drive, root = self.mount_gdrive() if self.is_colab else (False, os.getcwd())
        project = Path(root, DRIVE_ROOT, name or UNNAMED) if on_drive else Path(root)
        model, data, logs = project / "model" / (subfolder or ""), project / "data", Path.cwd() / "logs"
        try:
            make_folders([model, logs], readable=[data])
        except Blocked as blocked:
            raise NbenvError(str(blocked)) from None
        real = Path(os.path.realpath(project))
        self.has_persistence = judge(real, self._facts.platform, read_mounts(system), system)[0] is not False
        if not self.has_persistence:
            self.log.error("Files in %s will not outlive this runtime.", project)
        paths = root, str(project), str(model), str(data), str(logs)
        self.root_path, self.project_path, self.model_path, self.data_path, self.log_path = paths
        return paths

    def _start(self) -> Started | None:
        """Starts the framework that was asked for, if there is one.

        The framework has the last word on what is there, so hardware that nbenv cannot see is no refusal.
        """
        try:
            if reason := too_late(self._facts):
                raise NbenvError(reason)
            device_variables.apply(self._facts, current_session().framework_notes)
            return current_session().start_framework(self._facts.request)
        except NbenvError as error:
            self.log.error("%s", error)
            return None

    def _version(self, framework: str) -> str | None:
        module = sys.modules.get(FRAMEWORKS[framework].module)
        return str(module.__version__) if module else None

    def _gpu(self, started: Started | None) -> tuple[str | None, str | None]:
        if started is None or started.kind != "gpu":
            return None, None
        if started.backend == "mps":
            return "MPS Metal accelerator", "system memory"
        name = "MLX GPU" if self.is_mlx else started.names[0]
        chips = [chip for chip in self._facts.hardware.accelerators if chip.type == "gpu" and chip.visible is not False]
        chip = next((chip for chip in chips if chip.name == name), next(iter(chips), None))
        if started.backend == "metal" or (chip and chip.unified_memory):
            return name, "system memory"
        if chip is None or chip.memory_used is None or chip.memory_total is None:
            return name, None
        return name, f"{chip.memory_used // MIB}MiB / {chip.memory_total // MIB}MiB"
