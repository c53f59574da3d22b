"""A made-up machine: files, variables, installed packages and GPUs, and ways to run nbenv on it."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.rig import needs, nvml
from tests.rig.envs import ENVS, REPO
from tests.rig.kernel import Kernel
from tests.rig.tree import write_files

RIG = Path(__file__).parent
COLAB_DATA = RIG.parent / "data/colab"
# With a made-up TPU, torch_xla and JAX would otherwise ask a cloud metadata address about it.
NO_METADATA_QUERIES = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5e-1"}
COLAB_VARIABLES = {"COLAB_RELEASE_TAG": "release-colab_20260819", "COLAB_GPU": "", "COLAB_TPU_1VM": ""}
_INHERITED = ("SYSTEMROOT", "WINDIR", "PROCESSOR_ARCHITECTURE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_PRELUDE = """\
import json, os, sys, nbenv
from pathlib import Path
def tell(value): print("\\nRESULT", json.dumps(value, default=str), flush=True)
def error_of(call):
    try: call()
    except Exception as error: return f"{type(error).__name__}: {error}"
"""


class Machine:
    def __init__(self, folder, nvml_folder):
        self.folder, self._nvml_folder = folder, nvml_folder
        self.tree, self.site, self.home, self.cwd, self.control, self.tmp = (
            folder / name for name in ("tree", "site", "home", "work", "colab", "tmp")
        )
        for each in (self.tree, self.site, self.home, self.cwd, self.control, self.tmp):
            each.mkdir()
        self.python = sys.executable
        self.sandboxed = False
        self.kernel_options = []
        self.environ = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **NO_METADATA_QUERIES,
            **dict.fromkeys(("HOME", "USERPROFILE"), str(self.home)),
            "TMPDIR": str(self.tmp),
            "LANG": "C.UTF-8",
            "PYTHONIOENCODING": "utf-8",
            "PYTHONPATH": os.pathsep.join(map(str, (self.site, REPO))),
            "PYDEVD_DISABLE_FILE_VALIDATION": "1",
        }
        self._kernels = []

    # What it has

    def with_files(self, files=None):
        """Files at their real paths. That takes a sandbox."""
        needs.sandbox()
        self.sandboxed = True
        write_files(self.tree, files or {})
        return self

    def with_variables(self, **variables):
        self.environ.update(variables)
        return self

    def with_gpus(self, settings=""):
        """The stand-in driver reads its settings afresh on every call, so this also changes a running machine."""
        self.environ.update(LD_LIBRARY_PATH=str(self._nvml_folder()), FAKE_NVML_FILE=str(self.folder / "nvml"))
        (self.folder / "nvml.new").write_bytes(settings if isinstance(settings, bytes) else settings.encode())
        (self.folder / "nvml.new").replace(self.folder / "nvml")
        return self

    def bare(self):
        """With no framework but those that `install` makes up."""
        self.python = needs.bare_interpreter()
        return self

    def with_xla(self):
        """With real torch_xla, on the CPU."""
        self.python = needs.interpreter("xla")
        return self.with_variables(PJRT_DEVICE="CPU", LD_LIBRARY_PATH=self.python.replace("bin/python", "lib"))

    def install(self, name, version, *, requires=(), files=None):
        module = name.replace("-", "_")
        files = {f"{module}/__init__.py": f"__version__ = {version!r}\n"} if files is None else files
        metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
        info = f"{module}-{version}.dist-info"
        record = "".join(f"{file},,\n" for file in files)
        write_files(
            self.site, {f"{info}/METADATA": "\n".join(metadata) + "\n\nText.\n", f"{info}/RECORD": record, **files}
        )
        return self

    def install_torch(self, version, cuda=None, hip=None, code=""):
        text = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        return self.install(
            "torch", version.partition("+")[0], files={"torch/__init__.py": code, "torch/version.py": text}
        )

    def install_image(self, name):
        """The distributions of one of Colab's images, with the real Requires-Dist lines of the ML packages."""
        requirements = json.loads((COLAB_DATA / "requires-dist.json").read_text())
        for line in (COLAB_DATA / f"{name}.txt").read_text().splitlines()[1:]:
            package, _, version = line.partition("==")
            requires = requirements.get(f"{package}=={version.partition('+')[0]}", ())
            if package == "torch":
                self.install_torch(version, cuda="12.8" if "+cu128" in version else None)
            else:  # only the frameworks get a module: the others would hide the real ones
                self.install(package, version, requires=requires, files=None if package in ("jax", "torch-xla") else {})
        return self

    def with_packages(self, name):
        needs.interpreter(name)
        self.environ["PYTHONPATH"] += os.pathsep + str(ENVS / name)
        return self

    def as_colab(self):
        needs.fuse()
        self.environ["PYTHONPATH"] += os.pathsep + str(RIG / "colab")
        self.kernel_options = ["--IPKernelApp.kernel_class=google.colab._kernel.Kernel"]
        self.with_variables(
            **COLAB_VARIABLES, TBE_EPHEM_CREDS_ADDR="unused", FAKE_COLAB=str(self.control), SANDBOX_CWD="/content"
        )
        return self.with_files({"/var/colab/hostname": "vm", "/content": None})

    def as_kaggle(self):
        """Kaggle's image is built on Colab's."""
        self.as_colab().with_variables(KAGGLE_KERNEL_RUN_TYPE="Interactive", SANDBOX_CWD="/kaggle/working")
        self.kernel_options = []
        return self.with_files({"/kaggle/working": None})

    # Colab's user, and what reached the cloud

    def answer(self, outcome):
        (self.control / "outcome").write_text(outcome)

    @property
    def events(self):
        path = self.control / "events"
        return path.read_text().split() if path.exists() else []

    @property
    def my_drive(self):
        return self.control / "cloud" / "MyDrive"

    # Running things on it

    def command(self, *arguments):
        sandbox = ["bash", RIG / "sandbox.sh", self.tree] if self.sandboxed else []
        return [str(part) for part in (*sandbox, self.python, *arguments)]

    def full_environ(self):
        system_path = [os.defpath, "/usr/sbin", "/sbin"] if os.name != "nt" else [os.environ["PATH"]]
        environ = {"PATH": os.pathsep.join([os.path.dirname(self.python), *system_path]), **self.environ}
        return self._without_the_hosts_gpus(environ) if nvml.host_has_one() else environ

    def _without_the_hosts_gpus(self, environ):
        if "FAKE_NVML_FILE" in environ:
            return environ
        # The loader gives up at an empty file. Outside a sandbox, /dev would then tell of a broken driver.
        write_files(self.folder, {"no-driver/libnvidia-ml.so.1": ""})
        first = self.folder / "no-driver" if self.sandboxed else self._nvml_folder()
        folders = filter(None, (str(first), environ.get("LD_LIBRARY_PATH")))
        return {**environ, "LD_LIBRARY_PATH": os.pathsep.join(folders), "FAKE_NVML": "gpus=0"}

    def process(self, *arguments, timeout=240):
        return subprocess.run(
            self.command(*arguments),
            env=self.full_environ(),
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )

    def script(self, code):
        """Writes a script that has `tell(value)` and `error_of(call)`, and returns its path."""
        path = self.folder / "scripts" / f"script{len(list(self.folder.glob('scripts/*.py')))}.py"
        write_files(path.parent, {path.name: _PRELUDE + textwrap.dedent(code)})
        return path

    def run(self, code, timeout=240):
        """Runs a script, and returns what it gave to `tell`. Its output is in `last`."""
        self.last = self.process(self.script(code), timeout=timeout)
        assert self.last.returncode == 0, self.last.stdout + self.last.stderr
        return self.told(self.last)[-1]

    @staticmethod
    def told(done):
        return [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]

    def cli(self, *arguments):
        return self.process("-m", "nbenv", *arguments)

    def report(self, *options):
        done = self.cli("--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def problems(self, arguments=""):
        """From a setup() with these arguments: {code: problem}, keeping the worst of each code."""
        found = self.run(f"tell(nbenv.setup(show=False, record=False, {arguments}).report.to_dict()['problems'])")
        return {problem["code"]: problem for problem in reversed(found)}

    def kernel(self, *options):
        # A socket's path must be short.
        sockets = tempfile.TemporaryDirectory(dir=None if os.name == "nt" else "/tmp", prefix="k")
        command = self.command(
            "-m", "ipykernel_launcher", "--HistoryManager.enabled=False", *self.kernel_options, *options
        )
        kernel = Kernel(command, environ=self.full_environ(), cwd=self.cwd, sockets=sockets.name)
        self._kernels.append((kernel, sockets))
        return kernel

    def close(self):
        for kernel, sockets in self._kernels:
            kernel.close()
            sockets.cleanup()
        self._kernels.clear()
