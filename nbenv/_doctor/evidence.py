"""Gathers what is known of a failure: the framework's own lines, and the clues on the disk."""

import base64
import csv
import hashlib
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from nbenv._base.errors import explain
from nbenv._base.modules import list_folder
from nbenv._base.system import whole_number
from nbenv._base.threads import Deadline, gather
from nbenv._machine.devices import device_variables
from nbenv._machine.facts import Clues, Damage, Lack, Override, Trial
from nbenv._machine.software.builds import distribution_name
from nbenv._machine.software.distributions import Distribution, Installed, normalise, read_installed
from nbenv._machine.software.requirements import requirements_of

_CLUE_SECONDS = 20.0
_MOST_LINES, _LONGEST_LINE = 40, 400
_LOG_PREFIX = r"^\d{4}-\d\d-\d\d [\d:.]+: [IWEF] \S+:\d+\] "  # XLA's and TensorFlow's, which makes a repeat look new
# Stack frames, and what goes with every failure. JAX says that its plugin "is not installed" when it failed to load.
_NOISE = (
    r"@|#\d|frame #|\*\*\* |Traceback \(|The above exception|During handling|For debugging|Compile with `|"
    r"CUDA kernel errors might|Search for `cuda|For simplicity, JAX|Exception raised from|.*All log messages before|"
    r".*may be present on this machine, but|.*(Deprecation|Future)Warning|\W*$"
)
_LIBRARIES = (
    "cudnn",
    "cublas",
    "cusparse",
    "cusolver",
    "cufft",
    "curand",
    "cufile",
    "cupti",
    "nccl",
    "nvrtc",
    "nvshmem",
)
# The word in the name of each of NVIDIA's files and packages, and how a message may speak of it.
_SPELLINGS = {
    **{name: (name,) for name in _LIBRARIES},
    **dict.fromkeys(("cudart", "cuda-runtime"), ("cudart", "load cuda.")),
    "nvjitlink": ("nvjitlink", "load cusparse"),  # cuSPARSE does not load without the right one
}
_LIBRARY = r"\.(so(\.[0-9]+)*|pyd|dll|dylib)$"
_NOT_NEEDED = frozenset({"test", "tests", "include", ".."})  # images are often made smaller by deleting these
_DRIVER = ("libcuda.", "libnvidia-")  # no wheel has these, so a folder that supplies them is needed


def telling_lines(text: str) -> tuple[str, ...]:
    """The lines of a traceback, a warning or a log that may hold a cause, in order and without repeats."""
    lines: list[str] = []
    quotes_source = False
    for line in text.splitlines():
        is_indented = line.startswith(" ")
        if line.lstrip().startswith('File "') or (quotes_source and is_indented):
            quotes_source = True
            continue
        warning = re.match(r".+:\d+: (\w*Warning: .*)", line)
        quotes_source = warning is not None
        line = (
            re.sub(_LOG_PREFIX, "", warning[1] if warning else line).partition(" (Triggered")[0].strip()[:_LONGEST_LINE]
        )
        if not re.match(_NOISE, line):
            lines.append(line)
    return tuple(dict.fromkeys(lines))[-_MOST_LINES:]


def failure(name: str, error: BaseException) -> Trial:
    """Makes a failed Trial, with the whole text of the exception and of those that led to it."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, SyntaxError):  # only a frame names its file
        text += f"{error.filename} cannot be read as Python"
    return Trial(name, error=explain(error), output=telling_lines(text))


def with_clues(trial: Trial) -> Trial:
    """Adds what the installed files tell of a failure's cause.

    A disk that hangs, or a file that cannot be read, only leaves the cause unknown.
    """
    search = partial(find_clues, trial.framework, trial.words, device_variables.users_environ())
    found, _ = gather({"clues": search}, Deadline(_CLUE_SECONDS))
    return trial._replace(clues=found.get("clues"))


def names_library(message: str, name: str) -> bool:
    """Whether a message speaks of one of NVIDIA's libraries, such as `libcudnn.so.9` or `nvidia-cudnn-cu12`."""
    spellings = (word for key, words in _SPELLINGS.items() if key in name.lower() for word in words)
    return any(word in message.lower() for word in spellings)


def find_clues(package: str, words: str, environ: Mapping[str, str]) -> Clues:
    """Looks among the installed files for the cause of a package's failure.

    `words` are what the package said as it failed.
    """
    installed = read_installed()
    own = [distribution_name(package)]
    if package == "jax":
        own += [name for name in installed.by_name if name.startswith(("jaxlib", "jax-cuda", "jax-rocm"))]
    used, lacks = _requirements(own, installed)
    damage = (damage for name, each in used.items() for damage in _damage(each, words, is_own=name in own))
    return Clues(next(damage, None), tuple(lack for lack in lacks if _is_named(lack, words)), _override(words, environ))


def _requirements(own: list[str], installed: Installed) -> tuple[dict[str, Distribution], list[Lack]]:
    """Everything that these packages need, at any depth: what is installed, and what is not."""
    used: dict[str, Distribution] = {}
    lacks = []
    visits = [(name, "") for name in own]  # a package, and one of its extras or none
    for name, extra in visits:
        if (distribution := installed.get(name)) is None:
            continue
        used[name] = distribution
        for requirement in requirements_of(distribution, extra):
            needs = normalise(requirement.name)
            if needs not in installed.by_name:
                lacks.append(Lack(name, needs, str(requirement.specifier)))
            visits += [(needs, each) for each in ("", *requirement.extras) if (needs, each) not in visits]
    return used, list({lack.needs: lack for lack in lacks}.values())


def _is_named(lack: Lack, words: str) -> bool:
    modules = re.findall(r"No module named '(\w+)", words)
    return lack.needs in map(normalise, modules) or names_library(words, lack.needs)


def _damage(distribution: Distribution, words: str, *, is_own: bool) -> Iterator[Damage]:
    """Yields the files that are not as they were installed.

    Python files of a mere requirement count only if the failure names them.
    """
    if "conda" in "".join(distribution.lines("INSTALLER")):  # it rewrites files, and not their record
        return
    for row in csv.reader(distribution.lines("RECORD")):
        file, digest, size = (*row, "", "", "")[:3]
        is_library = re.search(_LIBRARY, file) is not None
        if not (is_library or file.endswith(".py")) or not _NOT_NEEDED.isdisjoint(file.split("/")):
            continue
        module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        is_named = PurePosixPath(file).name in words if is_library else file in words or f"'{module}'" in words
        if not (is_own or is_library or is_named):
            continue
        path = Path(distribution.directory, file)
        if not path.exists():
            yield Damage(distribution.name, distribution.version or "", file, is_missing=True)
        elif (is_own or is_named) and _is_changed(path, whole_number(size), digest if is_named else ""):
            yield Damage(distribution.name, distribution.version or "", file, is_missing=False)


def _is_changed(path: Path, size: int | None, digest: str) -> bool:
    """Whether a file is cut short or, given a digest, different in any way."""
    if size and path.stat().st_size < size:
        return True
    if not digest.startswith("sha256="):
        return False
    actual = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            actual.update(block)
    return base64.urlsafe_b64encode(actual.digest()).decode().rstrip("=") != digest.removeprefix("sha256=")


def _override(words: str, environ: Mapping[str, str]) -> Override | None:
    """Finds a library that a variable has put in the place of the right one.

    The loader's complaint names the library that lacks a symbol last, after the one that wanted it.
    """
    offered = [
        Override("LD_PRELOAD", path, os.path.basename(path))
        for path in environ.get("LD_PRELOAD", "").replace(":", " ").split()
    ]
    for folder in filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")):
        libraries = sorted(name for name in list_folder(folder) if re.search(_LIBRARY, name))
        offered += [Override("LD_LIBRARY_PATH", folder, name) for name in libraries]
    named = [
        each
        for each in offered
        if not each.library.startswith(_DRIVER)
        and "-packages" not in each.entry
        and (each.library in words or names_library(words, each.library))
    ]
    return max(named, key=lambda each: (words.rfind(each.library), each.library + ":" in words), default=None)
