"""What is installed, from one listing of each folder on sys.path.

importlib.metadata reads each package. It does not find them, since it would list a folder with no deadline, and one
may be on a Drive that hangs.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import PackageMetadata, PathDistribution
from pathlib import Path

from nbenv._base.modules import list_folder
from nbenv._base.system import System

_SUFFIXES = (".dist-info", ".egg-info")
# Modules whose distributions' names cannot be told from theirs.
_UNLIKE_NAMES = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodomex?",
    "cv2": "opencv(-contrib)?-python(-headless)?",
    "fitz": "pymupdf",
    "imblearn": "imbalanced-learn",
    "PIL": "pillow",
    "whisper": "openai-whisper",
    "google.protobuf": "protobuf",
}


def normalise(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def may_provide(package: str, module: str) -> bool:
    """Whether a distribution, which need not be installed, is named as the one behind a module would be."""
    name, own = normalise(package), normalise(module)
    short = re.sub(r"^scikit-", "sk", re.sub(r"^python-|-python$|-py$", "", name))
    is_alike = own.replace("-", "") in (each.replace("-", "") for each in (name, short, short.removeprefix("py")))
    return is_alike or (module in _UNLIKE_NAMES and bool(re.fullmatch(_UNLIKE_NAMES[module], name)))


class _Metadata(PathDistribution):
    """Reads only the fields that nbenv uses. A description or a licence takes far longer to parse than they do."""

    def read_text(self, filename: str | os.PathLike[str]) -> str:
        try:
            text = Path(str(self._path), filename).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""
        if not text.startswith("Metadata-Version"):
            return text
        return "".join(re.findall(r"(?m)^(?:Name|Version|Requires-Dist):.*\n?", text.partition("\n\n")[0]))

    @cached_property
    def metadata(self) -> PackageMetadata:
        return super().metadata


class Distribution:
    def __init__(self, directory: str, folder: str) -> None:
        self.directory, self.folder = directory, folder
        self.path = os.path.join(directory, folder)

    @cached_property
    def _reader(self) -> _Metadata:
        return _Metadata(Path(self.path))

    @cached_property
    def version(self) -> str | None:
        """The installed version, or None for a leftover folder with no metadata in it."""
        return self._field("Version")

    @property
    def name(self) -> str:
        return self._field("Name") or self.folder.partition("-")[0]

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"

    def signs_of_age(self) -> tuple[int, int]:
        """The minor versions of the newest Python 3 that it names, and of its metadata's format. 0 is unknown.

        Each rises about once a year. A package has no date, and `pip` gives its files that of the install.
        """
        text = System().read(os.path.join(self.path, "METADATA"), 1 << 18) or ""  # a licence may come first
        patterns = r"Classifier: Programming Language :: Python :: 3", r"Metadata-Version: 2"
        pythons, formats = (re.findall(rf"(?m)^{pattern}\.(\d\d?)\s*$", text) for pattern in patterns)
        return max(map(int, pythons), default=0), max(map(int, formats), default=0)

    def requirements(self) -> list[str]:
        return self._reader.requires or []

    def is_at(self, version: object) -> bool:
        """Whether it has this version, which a folder's name or a module may give without the build's tag."""
        return isinstance(version, str) and version.partition("+")[0] == (self.version or "").partition("+")[0]

    def files(self) -> Iterator[str]:
        """The files in its RECORD. importlib.metadata's own list takes over 0.1 s for torch alone."""
        return (line.partition(",")[0] for line in self.lines("RECORD"))

    def has_file(self, file: str) -> bool:
        """Whether it installed a file, given from the top of its folder. Without a RECORD, the first part decides."""
        try:
            record, row = Path(self.path, "RECORD").read_bytes(), os.fsencode(f"{file},")
        except OSError:
            return file.split("/")[0].removesuffix(".py") in self.modules()
        return record.startswith(row) or b"\n" + row in record

    def modules(self) -> set[str]:
        """The top-level names that it lets one import."""
        names = {line.strip() for line in self.lines("top_level.txt")}
        names = names or {
            file.partition("/")[0].partition(".")[0] for file in self.files() if file.endswith((".py", ".so", ".pyd"))
        }
        return {name for name in names if name.isidentifier()}

    def compiled_modules(self) -> set[str]:
        """The top-level names that have machine code in them."""
        return {file.partition("/")[0].partition(".")[0] for file in self.files() if file.endswith((".so", ".pyd"))}

    def provides(self, module: str) -> bool:
        """Whether it has this module, going by the whole path, since many distributions share `google`."""
        path = module.replace(".", "/")
        return (
            any(line.startswith((f"{path}/", f"{path}.")) for line in self.lines("RECORD")) or module in self.modules()
        )

    def lines(self, name: str) -> list[str]:
        return self._reader.read_text(name).splitlines()

    def _field(self, name: str) -> str | None:
        return next(iter(self._reader.metadata.get_all(name) or ()), "").strip() or None


class Installed:
    """Distributions by normalised name, in sys.path's order. Metadata is read only when asked for."""

    def __init__(self, listings: Iterable[tuple[str, list[str]]], system: System) -> None:
        self._system = system
        self.by_name: dict[str, list[Distribution]] = {}
        self._owners: dict[str, Distribution | None] = {}
        self.entries: dict[str, list[str]] = dict(listings)
        for directory, entries in self.entries.items():
            for entry in entries:
                # pip renames what it is about to remove to `~ame`, and leaves that if it is interrupted.
                if entry.endswith(_SUFFIXES) and not entry.startswith(("~", "-")):
                    name = normalise(entry.rpartition(".")[0].partition("-")[0])
                    self.by_name.setdefault(name, []).append(Distribution(directory, entry))

    def get(self, name: str) -> Distribution | None:
        candidates = self.by_name.get(normalise(name), [])
        usable = [candidate for candidate in candidates if candidate.version]
        if candidates and not usable:
            self._system.fail(
                candidates[0].path, "it is a leftover with no version in it", minor=True, fix="Delete it."
            )
        rivals = [candidate for candidate in usable if candidate.directory == usable[0].directory]
        # Of two in one folder, the later install is the one whose files are there.
        return max(rivals, key=changed_at) if len(rivals) > 1 else next(iter(rivals), None)

    def version(self, name: str) -> str | None:
        distribution = self.get(name)
        return distribution.version if distribution else None

    def providing(self, module: str) -> Distribution | None:
        """The distribution behind an import name, such as scikit-learn behind `sklearn`."""
        owners = (name for name, found in self.by_name.items() if found[0].provides(module))
        return self.get(next(owners, ""))

    def owner_of(self, file: str | None) -> Distribution | None:
        """The distribution that installed a file. None for the user's own code, Python's, and an editable install."""
        if file and file not in self._owners:
            self._owners[file] = self._find_owner(Path(file))
        return self._owners[file] if file else None

    def _find_owner(self, file: Path) -> Distribution | None:
        home = next((str(folder) for folder in file.parents if str(folder) in self.entries), None)
        if home is None:
            return None
        inside = file.relative_to(home).as_posix()
        top = inside.partition("/")[0].removesuffix(".py")
        there = [(name, each) for name, copies in self.by_name.items() for each in copies if each.directory == home]
        there.sort(key=lambda pair: not pair[0].startswith(normalise(top)))  # few are named otherwise
        if owner := next((name for name, each in there if each.has_file(inside)), None):
            return self.get(owner)
        # A file that is loaded may have gone with an upgrade.
        return next((self.get(name) for name, _ in there if may_provide(name, top)), None)


def read_installed() -> Installed:
    return Installed(((folder, list_folder(folder)) for folder in search_path(sys.path)), System())


def changed_at(distribution: Distribution) -> float:
    try:
        return os.stat(distribution.path).st_mtime
    except OSError:
        return 0.0


def search_path(path: Iterable[object]) -> list[str]:
    """The folders that packages are installed in."""
    folders = [entry for entry in path if isinstance(entry, str) and os.path.isabs(entry)]
    return list(dict.fromkeys(os.path.normpath(folder) for folder in folders))
