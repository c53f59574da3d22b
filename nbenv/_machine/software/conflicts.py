"""Ways in which `import x` gets something other than what `pip install x` put there."""

import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from nbenv._base.modules import file_of, list_folder, namespace_of
from nbenv._base.system import System
from nbenv._base.versions import release
from nbenv._machine.facts import Activated, Duplicate, Shadow, Stale
from nbenv._machine.frameworks import CHOICES
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.software.distributions import Distribution, Installed, changed_at, normalise

# Their __version__ is known to be their distribution's version.
_TRUE_TO_VERSION = ("numpy", "torch", "torchvision", "torch_xla", "jax", "jaxlib", "scipy", "pandas", "transformers")
_NEVER_IMPORTED = frozenset({"antigravity", "this", "turtle", "turtledemo", "idlelib", "__main__", "__init__"})
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "yaml": "PyYAML", "PIL": "pillow", "cv2": "opencv-python"}
_CLOCK_SLACK = 2.0
IMPORTED_AT = time.time()  # a module that comes later in sys.modules was loaded after this
# A long interpreter path is started through sh, on the second line. A pyenv shim names no interpreter.
_SHEBANG = r"""#!\s*(?:/bin/sh\n'''exec' ["']?)?(/[^\n"']*?/python[\d.]*)["']?(?:\s|$)"""


def stale_modules(installed: Installed) -> tuple[Stale, ...]:
    """Modules that are loaded in another version than the one now on disk."""
    doubled = {normalise(duplicate.package) for duplicate in duplicates(installed)}  # their version is in doubt
    suspects = {n: installed.get(n) for n in _TRUE_TO_VERSION if n in sys.modules and normalise(n) not in doubled}
    # Many other modules misstate their version, so they count only if they were installed under this process.
    for distribution in _installed_since_start(installed):
        suspects.update(dict.fromkeys(distribution.modules() & sys.modules.keys(), distribution))
    stale = (stale_version(name, found, installed) for name, found in suspects.items() if found)
    return tuple({each.package: each for each in stale if each}.values())


def stale_version(module: str, found: Distribution, installed: Installed) -> Stale | None:
    """Compares the version that a loaded module states with that of its distribution."""
    loaded, file = namespace_of(sys.modules.get(module)).get("__version__"), file_of(module)
    if not (found.version and isinstance(loaded, str) and str.__ne__(loaded, found.version)):
        return None
    # A copy from elsewhere on sys.path, such as a checkout, would be loaded again after a restart.
    if _differ(loaded, found.version) and file and _would_be_replaced(file, found, installed):
        return None if _states(file, loaded) else Stale(found.name, str.__str__(loaded), found.version)
    return None


def duplicates(installed: Installed) -> tuple[Duplicate, ...]:
    found = []
    for copies in installed.by_name.values():
        if len(copies) > 1:
            # Debian ships an egg-info beside some dist-infos, for one and the same install.
            rivals = [c for c in copies if c.directory == copies[0].directory and c.folder.endswith(".dist-info")]
            if len(rivals) > 1:
                newest_last = sorted(rivals, key=lambda rival: (bool(rival.version), changed_at(rival)))
                folders = tuple(rival.folder for rival in newest_last)
                found.append(Duplicate(newest_last[-1].name, rivals[0].directory, folders))
    return tuple(found)


def shadows(installed: Installed) -> tuple[Shadow, ...]:
    """Finds the user's files that are named after a module, and those that were loaded in a module's place."""
    present = _shadows_on_disk(installed)
    return (*present, *_shadows_left_loaded(installed, {shadow.module for shadow in present}))


def _shadows_on_disk(installed: Installed) -> tuple[Shadow, ...]:
    """Looks beside the notebook or script, and in a project that has been entered."""
    try:
        working_directory = os.getcwd()
    except OSError:
        return ()
    main = namespace_of(sys.modules.get("__main__"))
    script = main.get("__file__") if main.get("__spec__") is None else None
    # A script imports from its own folder only. The `nbenv` command speaks for a notebook in the working directory.
    is_users_script = isinstance(script, str) and not os.path.basename(script).startswith(("nbenv", "<"))
    folders = {os.path.dirname(os.path.abspath(str(script))) if is_users_script else working_directory}
    folders |= {working_directory} if not {"", ".", working_directory}.isdisjoint(sys.path) else set()
    left_by_cd = os.environ.get("NBENV_PROJECT_DIR"), getattr(current_shell(), "starting_dir", None)
    folders |= {os.path.realpath(folder) for folder in left_by_cd if folder and folder in sys.path}
    found = []
    for folder in sorted(folders):
        if folder == os.path.dirname(os.__file__):
            continue
        entries = installed.entries.get(folder) or list_folder(folder)
        for entry in sorted(entries):
            module = entry.removesuffix(".py")
            hides = (
                module not in _NEVER_IMPORTED and module.isidentifier() and _what_it_hides(module, folder, installed)
            )
            path = os.path.join(folder, entry)
            if hides and (entry != module or os.path.isfile(os.path.join(path, "__init__.py"))):
                spare_names = (f"{'my_' * count}{entry}" for count in itertools.count(1))
                spare = next(name for name in spare_names if name not in entries)
                is_loaded = _same_file(_source_of(module) or folder, path)
                found.append(Shadow(module, path, hides, os.path.join(folder, spare), is_loaded))
    return tuple(found)


def _shadows_left_loaded(installed: Installed, known: set[str]) -> Iterator[Shadow]:
    """Yields the loaded modules that a restart would replace, since their file or its folder has been left behind."""
    standard_library = os.path.dirname(os.__file__)
    for module in [name for name in list(sys.modules) if "." not in name and name not in known]:
        path = _source_of(module)
        if not path or "-packages" in path or path.startswith(standard_library):
            continue
        folder, entry = os.path.split(path)
        if entry.removesuffix(".py") != module or module in _NEVER_IMPORTED:
            continue
        hides = _what_it_hides(module, folder, installed)
        if hides and os.path.isdir(folder) and entry not in installed.entries.get(folder, ()):
            yield Shadow(module, path, hides, None, is_loaded=True)


def _source_of(module: str) -> str | None:
    """The Python file of a loaded module, or the folder of a loaded package."""
    file = file_of(module) or ""
    return file.removesuffix(f"{os.sep}__init__.py") if file.endswith(".py") else None


def foreign_pip(system: System) -> str | None:
    """The interpreter that `pip` installs for, if that is clearly not this one."""
    pip = system.which("pip")
    if pip is None or os.path.dirname(pip) == os.path.join(sys.prefix, "bin") != os.path.join(sys.base_prefix, "bin"):
        return None
    if system.platform == "win32":  # pip.exe lies in <prefix>\Scripts, unless it was installed with --user
        prefix = os.path.dirname(os.path.dirname(pip))
        return None if _same_file(prefix, sys.prefix) or "Roaming" in prefix else prefix
    shebang = re.match(_SHEBANG, System().read(pip, 1024) or "")
    if shebang is None:
        return None
    interpreter = shebang[1]
    prefix = os.path.dirname(os.path.dirname(interpreter))
    # A venv's python is a link to the base interpreter, so there the folder counts and not the file.
    if sys.prefix != sys.base_prefix or os.path.exists(os.path.join(prefix, "pyvenv.cfg")):
        return None if _same_file(prefix, sys.prefix) else interpreter
    return None if _same_file(interpreter, sys.executable) else interpreter


def activated(system: System) -> Activated | None:
    """Finds the environment that the shell had activated, if it is not this interpreter's.

    Jupyter keeps the variables of the shell that started it, whichever kernel it runs.
    """
    prefix = os.path.normpath(system.env("VIRTUAL_ENV") or system.env("CONDA_PREFIX") or sys.prefix)
    if prefix == sys.prefix or _same_file(prefix, sys.prefix):
        return None
    if system.platform == "win32":
        python = os.path.join(prefix, "Scripts" if system.env("VIRTUAL_ENV") else "", "python.exe")
        homes = ["Lib"]
    else:
        python = os.path.join(prefix, "bin", "python")
        homes = [f"lib/{name}" for name in list_folder(f"{prefix}/lib") if name.startswith("python3")]
    entries = (entry for home in homes for entry in list_folder(os.path.join(prefix, home, "site-packages")))
    names = frozenset(entry.partition("-")[0] for entry in entries)
    return Activated(prefix, python, names & {*CHOICES, "ipykernel"})


def _same_file(one: str, other: str) -> bool:
    return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))


def _what_it_hides(module: str, folder: str, installed: Installed) -> Literal["builtin", "stdlib", "package"] | None:
    if module in sys.stdlib_module_names:
        return "builtin" if module in sys.builtin_module_names else "stdlib"
    # By distribution name: careless wheels leave stray `tests` and `utils` packages, which nobody misses.
    distribution = installed.get(_DISTRIBUTIONS.get(module, module))
    if distribution is None or distribution.directory == folder:
        return None
    is_there = not {module, f"{module}.py"}.isdisjoint(installed.entries[distribution.directory])
    # A project that was installed from this very folder is not a stranger to it.
    source = System().read(os.path.join(distribution.path, "direct_url.json")) or ""
    return "package" if is_there and f'"{Path(folder).as_uri()}"' not in source else None


def _installed_since_start(installed: Installed) -> list[Distribution]:
    """Lists the packages that were installed under this process, of those that it has loaded."""
    started = process_start() - _CLOCK_SLACK
    changed = {
        folder for folder, entries in installed.entries.items() if entries and os.stat(folder).st_mtime > started
    }
    recent = (
        n
        for n, found in installed.by_name.items()
        if any(d.directory in changed and changed_at(d) > started and d.modules() & sys.modules.keys() for d in found)
    )
    return [distribution for name in recent if (distribution := installed.get(name))] if changed else []


def process_start() -> float:
    if sys.platform == "linux":  # psutil goes by the boot time in whole seconds, so it can be a second off
        ticks = int((System().read("/proc/self/stat") or "").rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    import psutil

    return psutil.Process().create_time()


def _differ(loaded: str, on_disk: str) -> bool:
    """Whether two versions really differ.

    OpenCV calls itself 4.10.0 in distribution 4.10.0.84, and PyPI's torch has a tag only once loaded.
    """
    # Metadata spells NVIDIA's `+nv24.08` as `+nv24.8`.
    tags = {
        re.sub(r"[-_.]0*", ".", version.partition("+")[2].lower()) for version in (loaded, on_disk) if "+" in version
    }
    return any(a != b for a, b in zip(release(loaded), release(on_disk), strict=False)) or len(tags) > 1


def _would_be_replaced(file: str, distribution: Distribution, installed: Installed) -> bool:
    """Whether the loaded file lies in the distribution's folder, or in one that comes after it."""
    folders = list(installed.entries)
    homes = [folder for folder in folders if file.startswith(folder + os.sep)]
    return bool(homes) and folders.index(max(homes, key=len)) >= folders.index(distribution.directory)


def _states(file: str, version: str) -> bool:
    """Whether the file on disk still gives the loaded version, as that of a module that misstates it does."""
    return bool(re.search(rf"""__version__\W+{re.escape(version)}['"]""", System().read(file) or ""))
