"""Checkpoints on disk: their manifest, and whether one is complete.

    nbenv-manifest.json   the `format`, `step`, time `saved` and fields of `Manifest`. A metric may be "nan" or "inf"
    nbenv-state.pt        the state, and the files that state/state_file.py lists with it
    nbenv-random.json     the global random generators, by rank
    nbenv-run.json        the objects' first settings, the variables that have been finite, and a loop's identity
    nbenv-files/          the user's files that go with a loop's checkpoint, by number
    nbenv-rank-<n>/       another rank's variables and position, in the files of a state

Drive uploads files in any order, so the manifest lists their sizes, and the CRC-32 of each of ours. A checkpoint with
a higher format, or with a field of the wrong type, is passed over and never deleted.

An OSError other than a missing file passes through: a disk that cannot be read says nothing of the checkpoint.
"""

import json
import math
import os
import re
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import MappingProxyType, NoneType
from typing import Any, NamedTuple

from nbenv._checkpoints.trainers import trainer_files
from nbenv._checkpoints.trainers.trainer_files import Flaw, read_json
from nbenv._machine.facts import Saved
from nbenv._project.saving.refusals import plain_content

OWN = "nbenv-"  # how the names of our own files in a checkpoint begin
MANIFEST = "nbenv-manifest.json"
FORMAT = 1
_NAME = re.compile(r"checkpoint-([0-9]+)")
_STATE_FILE = re.compile(
    rf"{OWN}(state\.pt|state\.pkl|array-[0-9]+\.npy|shards|gradients|files|rank-[0-9]+|random\.json|run\.json)"
)
_UNKNOWN = f"it has neither {MANIFEST} nor Trainer's {trainer_files.TRAINER_STATE}"
_TYPES: dict[str, tuple[type, ...]] = {
    "step": (int,),
    "metric": (NoneType, int, float, str),
    "time": (int, float),
    "config": (NoneType, dict),
    **dict.fromkeys(("saved", "run"), (str,)),
    **dict.fromkeys(("best", "loop", "diverged"), (NoneType, str)),
    **dict.fromkeys(("files", "checksums", "earlier_runs"), (dict,)),
}
_CHUNK = 1 << 20
# File times are coarse, so a checkpoint that is quick to read is read again rather than trusted.
_WORTH_REMEMBERING = 4 << 20

_Stamp = list[tuple[int, int, int]]  # each file's size and times


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One complete checkpoint. It is also the path of its folder, wherever a path is taken.

    >>> checkpoint = env.checkpoints({"losses": [0.5]}).save(1, metric=0.5)
    >>> checkpoint.step, checkpoint.metric, checkpoint.path.name
    (1, 0.5, 'checkpoint-1')
    """

    path: Path
    step: int
    metric: float | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


class Manifest(NamedTuple):
    """What a checkpoint says of itself. One that nbenv 0.2 wrote has no checksums, run or config."""

    metric: float | None
    best: str | None  # "min" or "max"
    files: Mapping[str, int] = MappingProxyType({})  # the sizes
    checksums: Mapping[str, str] = MappingProxyType({})  # of nbenv's own files
    time: float = 0.0
    run: str = ""
    earlier_runs: Mapping[str, int] = MappingProxyType({})  # those that `run` went on from, each with the step
    config: Mapping[str, Any] | None = None
    loop: str | None = None  # the key of the loop that saved it
    diverged: str | None = None  # a variable whose weights are not finite

    @property
    def size(self) -> int:
        return sum(self.files.values())


def name_of(step: int) -> str:
    return f"checkpoint-{step}"


def newest_first(folder: Path, names: Iterable[str] | None = None) -> list[tuple[int, Path]]:
    """Lists the step and the path of all that is named like a checkpoint."""
    try:
        matches = map(_NAME.fullmatch, os.listdir(folder) if names is None else names)
    except FileNotFoundError:
        return []
    return sorted(((int(match[1]), folder / match[0]) for match in matches if match), reverse=True)


def own_paths(folder: Path) -> list[Path]:
    """Lists the files and folders that nbenv, and not the user, has written in a checkpoint."""
    return [path for top in folder.glob(f"{OWN}*") for path in (top, *top.rglob("*"))]


def remove_state(folder: Path) -> None:
    """Removes the files of a state that were copied or linked from an older checkpoint into an unfinished one.

    Writing through a link would damage the older checkpoint, and a file that is not written anew would be restored.
    """
    for path in list(folder.glob(f"{OWN}*")):
        if not _STATE_FILE.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_manifest(folder: Path, step: int, manifest: Manifest) -> int:
    """Writes a manifest, with the present time and the sizes of the folder's files. Returns their sum."""
    sizes = {
        path.relative_to(folder).as_posix(): status.st_size
        for path, status in plain_content(folder)
        if stat.S_ISREG(status.st_mode) and path != folder / MANIFEST
    }
    metric, now = manifest.metric, time.time()
    fields = {
        "format": FORMAT,
        "step": step,
        "metric": metric if metric is None or math.isfinite(metric) else str(metric),  # JSON has no NaN
        "best": manifest.best,
        "saved": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
        "time": now,
        "run": manifest.run,
        "earlier_runs": dict(manifest.earlier_runs),
        "config": manifest.config,
        "loop": manifest.loop,
        "diverged": manifest.diverged,
        "files": sizes,
        "checksums": dict(manifest.checksums),
    }
    (folder / MANIFEST).unlink(missing_ok=True)  # the block may have copied or linked an older checkpoint's
    (folder / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n")
    return sum(sizes.values())


def read_manifest(folder: Path) -> Manifest | None:
    """Reads a checkpoint's manifest. Returns None unless it is ours, in a format that this release knows."""
    try:
        return _read_manifest(folder)
    except (Flaw, FileNotFoundError, NotADirectoryError):
        return None


def examine(step: int, folder: Path) -> Saved:
    """Finds a checkpoint's metric, or its flaw. It goes by sizes, and reads no large file."""
    try:
        names = os.listdir(folder)
        if MANIFEST in names:
            return Saved(folder, step, _examine_ours(folder))
        if trainer_files.TRAINER_STATE in names:
            return Saved(folder, step, trainer_files.examine_trainers(folder, step, names))
        return Saved(folder, step, flaw=_UNKNOWN if names else "it is empty")
    except Flaw as flaw:
        return Saved(folder, step, flaw=str(flaw))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        missing = Path(error.filename)
        flaw_ = "it is not a folder" if missing == folder else f"{os.path.relpath(missing, folder)} is missing"
        return Saved(folder, step, flaw=flaw_)


def saved_at(checkpoint: Path) -> float:
    """The time of a save, from the manifest if there is one, since a copy has a new time on disk."""
    manifest = read_manifest(checkpoint)
    return manifest.time if manifest and manifest.time else checkpoint.lstat().st_mtime


def _read_manifest(folder: Path) -> Manifest:
    fields = read_json(folder / MANIFEST)
    if type(fields.get("format")) is int and fields["format"] > FORMAT:
        raise Flaw(f"its format, {fields['format']}, needs a newer nbenv")
    try:
        _require_the_right_types(fields)
        return Manifest(
            metric=None if fields.get("metric") is None else float(fields["metric"]),
            best=fields["best"] if fields.get("best") in ("min", "max") else None,
            files=fields["files"],
            checksums=fields.get("checksums", {}),
            time=_time_in(fields),
            run=fields.get("run", ""),
            earlier_runs=fields.get("earlier_runs", {}),
            config=fields.get("config"),
            loop=fields.get("loop"),
            diverged=fields.get("diverged"),
        )
    except (KeyError, OSError, OverflowError, ValueError):
        raise Flaw(f"{MANIFEST} is damaged") from None


def _require_the_right_types(fields: Mapping[str, Any]) -> None:
    """Raises KeyError or ValueError. A field that this release does not know may hold anything."""
    if type(fields["format"]) is not int or any(type(fields[n]) not in _TYPES[n] for n in fields.keys() & _TYPES):
        raise ValueError
    for name, kind in (("files", int), ("checksums", str), ("earlier_runs", int)):
        if any(type(value) is not kind for value in fields.get(name, {}).values()):
            raise ValueError
    if any(b"\0" in os.fsencode(name) for name in fields["files"]):
        raise ValueError


def _time_in(fields: Mapping[str, Any]) -> float:
    if "time" in fields or "saved" not in fields:
        moment = float(fields.get("time", 0))
        datetime.fromtimestamp(moment)  # which raises for what is no time, such as NaN
        return moment
    return datetime.fromisoformat(fields["saved"].replace("Z", "+00:00")).timestamp()


def _examine_ours(folder: Path) -> float | None:
    manifest = _read_manifest(folder)
    for name, size in manifest.files.items():
        if (found := (folder / name).stat().st_size) != size:
            raise Flaw(f"{name} has {found:,} bytes instead of {size:,}")
    return manifest.metric


def own_checksums(folder: Path) -> dict[str, str]:
    """Computes the CRC-32 of each file that nbenv has written in a checkpoint, by its name in the manifest."""
    own = [path for path in own_paths(folder) if path != folder / MANIFEST]
    return {path.relative_to(folder).as_posix(): checksum_of(path) for path in sorted(own) if path.is_file()}


def find_damage(folder: Path) -> str | None:
    """Reads a checkpoint's own files, and says in a clause which is damaged, if one is."""
    manifest = read_manifest(folder)
    if manifest is None:
        return None
    for name in _own_files(manifest):
        try:
            if name in manifest.checksums:
                is_complete = checksum_of(folder / name) == manifest.checksums[name]
            else:
                is_complete = not name.endswith(".pt") or _zip_is_complete(folder / name)
        except FileNotFoundError:
            return f"{name} is missing"
        if not is_complete:
            return f"a checksum is wrong in {name}"
    return None


class DamageCache:
    """Remembers which checkpoints are complete and which are damaged, for as long as their files stay the same."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[_Stamp, str | None]] = {}

    def note(self, folder: Path, damage: str | None) -> None:
        self._known[folder] = _stamp(folder), damage

    def known_damage(self, folder: Path) -> str | None:
        """Returns the damage that has been found in a checkpoint, without reading it."""
        stamp, damage = self._known.get(folder, ([], None))
        return damage if damage and stamp == _stamp(folder) else None

    def damage(self, folder: Path) -> str | None:
        """Returns the damage in a checkpoint, and reads it if that is not known."""
        now = _stamp(folder)
        stamp, damage = self._known.get(folder, ([], None))
        if stamp != now or (not damage and sum(size for size, _, _ in now) < _WORTH_REMEMBERING):
            damage = find_damage(folder)
            self._known[folder] = now, damage
        return damage


def _own_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(OWN)]


def _stamp(folder: Path) -> _Stamp:
    manifest = read_manifest(folder)
    try:
        statuses = [os.stat(folder / name) for name in (MANIFEST, *_own_files(manifest))] if manifest else []
    except FileNotFoundError:
        return []
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def checksum_of(file: Path) -> str:
    checksum = 0
    with file.open("rb", buffering=0) as reader:
        while chunk := reader.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _zip_is_complete(file: Path) -> bool:
    """Checks a file of torch's that the manifest has no checksum for. torch writes its own, unless told not to."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error):
        return False
