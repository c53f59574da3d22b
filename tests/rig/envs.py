"""Builds the other interpreters that tests run in, under .envs/. `make envs` runs this file.

Each holds nbenv's dependencies but not nbenv: tests put the checkout on PYTHONPATH.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
ENVS = REPO / ".envs"
DEPENDENCIES = [
    *("filelock", "ipython", "ipywidgets", "nvidia-ml-py", "packaging", "psutil"),
    *("python-dotenv", "PyYAML", "requests", "tqdm", "urllib3"),
]


class Unavailable(Exception):
    """This machine lacks a program that the environment is built with."""


def python_of(name):
    return python_in(ENVS / name)


def python_in(prefix):
    return prefix / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def is_built(name):
    stamp = ENVS / name / ".built"
    return stamp.exists() and stamp.read_text() == repr(RECIPES[name])


def run(*command):
    subprocess.run([str(part) for part in command], check=True)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in (shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")):
        # A pyenv shim is on PATH even for a version that is not selected.
        if candidate and subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    return None


def create(name, python, conda):
    interpreter = None if conda else find_python(python)
    if interpreter:
        run(interpreter, "-m", "venv", ENVS / name)
    elif shutil.which("micromamba"):
        packages = [f"python={python}", "pip", *conda] if python else conda
        run("micromamba", "create", "-qy", "-p", ENVS / name, "-c", "conda-forge", *packages)
    else:
        raise Unavailable("micromamba" if conda else f"Python {python} or micromamba")


def build(name, *, python, pip, conda=(), linux_only=False):
    if linux_only and sys.platform != "linux":
        raise Unavailable("Linux")
    shutil.rmtree(ENVS / name, ignore_errors=True)
    if python:
        create(name, python, conda)
        installer = [python_of(name), "-m", "pip", "install"]
    elif conda:  # only programs
        create(name, None, conda)
    else:  # only a folder of packages, for PYTHONPATH
        installer = [sys.executable, "-m", "pip", "install", "--target", ENVS / name]
    if pip:
        subprocess.run([*installer, "--quiet", *pip], check=True, cwd=REPO)
    (ENVS / name / ".built").write_text(repr(RECIPES[name]))


TEST_TOOLS = ["hypothesis", "ipykernel", "nbclient", "nbconvert", "pytest", "pytest-timeout", "pytest-xdist"]
FLOORS = [
    *("filelock==3.12.0", "nvidia-ml-py==12.535.108", "packaging==23.0"),
    *("python-dotenv==1.0.0", "PyYAML==6.0", "requests==2.31.0", "tqdm==4.64.0", "urllib3==1.26.0"),
]
OUTDATED = ["chex==0.1.5", "dm-tree", "flask==2.0.3", "toolz", "diffusers==0.27.2", "huggingface-hub==0.20.3"]
RECIPES = {
    # Colab's own versions of everything.
    "colab": {"python": "3.13", "pip": ["-c", "tests/data/colab/cpu.txt", *DEPENDENCIES, *TEST_TOOLS]},
    # The oldest Python that nbenv supports, with the oldest of the dependencies that Colab has newer.
    "oldest": {"python": "3.10", "pip": [*DEPENDENCIES, *TEST_TOOLS, *FLOORS]},
    # The tools that nbenv replaces, for the parity tests and the benchmarks.
    "replaced": {"python": None, "pip": ["--no-deps", "metatrain==2026.4.1", "ml-indie-tools==0.12.42"]},
    # Real releases that do not fit the newest of what they import, for the hints under a traceback.
    "outdated": {"python": None, "pip": ["--no-deps", "--no-compile", *OUTDATED]},
    # The programs that Colab unpacks with. Debian has no unrar, and a much newer 7z.
    "archivers": {"python": None, "conda": ["p7zip=16.02", "unrar"], "pip": [], "linux_only": True},
    # Colab's Keras, on the back end that it has there unless the user chooses another.
    "tensorflow": {
        "python": "3.11",
        "pip": ["keras==3.13.2", "tensorflow-cpu==2.20.0", *DEPENDENCIES],
        "linux_only": True,
    },
    # Real torch_xla. It needs a torch of its own minor version, and never gets libtpu.
    "xla": {
        "python": "3.11",
        "conda": ["pytorch=2.9.1=cpu_generic*"],
        "pip": ["torch-xla==2.9.0", *DEPENDENCIES],
        "linux_only": True,
    },
}

if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        if not is_built(name):
            print(f"Building .envs/{name}", flush=True)
            try:
                build(name, **RECIPES[name])
            except Unavailable as missing:
                print(f"Skipped .envs/{name}: it needs {missing}.")
