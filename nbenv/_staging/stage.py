"""`env.stage()`: one copy of a source on fast local disk, made once.

The steps are `fetch` (a URL), `verify` (a hash), and `unpack` or `copying`, whose result `destinations` puts in place.
"""

import codecs
import errno
import glob
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from nbenv._base.errors import NbenvError, explain
from nbenv._base.log import failing_alone
from nbenv._base.redaction import MASK, without_exported_secrets
from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._base.words import listing
from nbenv._machine.facts import Platform
from nbenv._machine.mounts import mount_of, read_mounts
from nbenv._machine.report_records import Paths
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import Drive, why_not_shown
from nbenv._project.request import absolute_path
from nbenv._staging import destinations, spot_check, tree_copy, verify
from nbenv._staging.archives import formats
from nbenv._staging.archives.unpacker import Archive
from nbenv._staging.destinations import Plan
from nbenv._staging.limits import Damaged, Unusable
from nbenv._staging.retrying_reads import with_retries
from nbenv._staging.stage_progress import Progress
from nbenv._staging.urls import Url

_SLOW_FILE_SYSTEMS = ("9p", "drvfs", "virtiofs", "vboxsf")  # a virtual machine's view of its host's disk
_LOOK_SECONDS = 1.0
_IN_DATASETS = ("*", "datasets/*", "datasets/*/*", "competitions/*")  # below a platform's input folder


class _Request(NamedTuple):
    area: Path  # ours, in the scratch folder
    sha256: str | None
    to: Path | None
    to_is_folder: bool  # it was written with a slash at its end
    encoding: str | None


def stage(
    given: object,
    paths: Paths,
    platform: Platform,
    drive: Drive,
    progress_stream: TextIO | None,
    *,
    sha256: object = None,
    to: object = None,
    encoding: object = None,
) -> Path:
    target = None if to is None else absolute_path(to, "to")
    if isinstance(to, (str, os.PathLike)):
        drive.refuse_if_stranded(to)
    request = _Request(
        paths.scratch / "staged", verify.read_sha256(sha256), target, str(to).endswith(("/", os.sep)), _codec(encoding)
    )
    source = _read_source(given, paths.data)
    touched = [paths.data if isinstance(source, Url) else source, target]
    mount_point = next((found[0] for found in [drive.resolve(path) for path in touched if path] if found), None)
    is_key = isinstance(source, Path) and without_exported_secrets(str(given)) != str(given)
    subject = MASK if is_key else source
    with _explained(subject, mount_point, paths.scratch), drive.in_use(mount_point) if mount_point else nullcontext():
        if mount_point:  # before any import, which would look in a working directory that may be on Drive too
            watchdog.require_an_answer(mount_point)
        with Progress(source.name, progress_stream) as progress:
            if isinstance(source, Url):
                work = _plan_download(source, paths.data, platform, request, progress)
            else:
                work = partial(_find_and_stage, source, paths.data, platform, mount_point, request, progress)
            staged = watchdog.run(work, mount_point, progress.tick)
    with failing_alone("Looking through the staged folder"):  # which `to=` may have put on a slow mount
        progress.notes += within(_LOOK_SECONDS, lambda: list(spot_check.notes_on(staged)))
    for note in progress.notes:
        warnings.warn(f"nbenv: {progress.name}: {note}.", stacklevel=3)
    return staged


def _read_source(given: object, data: Path) -> Url | Path:
    if isinstance(given, str) and "://" in given:
        return Url(given)
    if isinstance(given, os.PathLike) and re.match(r"https?:[/\\]", str(given)):
        raise ValueError("source is a URL in a Path, which has dropped one of its slashes. Give it as a string.")
    return absolute_path(given, "source", data)


def _codec(encoding: object) -> str | None:
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a string, not {type(encoding).__name__}.")
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not known. Try one such as 'gbk', 'cp932' or 'cp866'.") from None
    return codecs.lookup(encoding).name


@contextmanager
def _explained(source: Url | Path | str, mount_point: Path | None, scratch: Path) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise NbenvError(f"Cannot stage {source}: {error}.") from error.__cause__
    except OSError as error:
        is_drives = mount_point and not str(error.filename).startswith(str(scratch)) and error.errno != errno.ENOSPC
        place = f" at {error.filename}" if error.filename and str(error.filename) != str(source) else ""
        cause = watchdog.failure_of(error) if is_drives else f"{explain(error)}{place}."
        raise NbenvError(f"Cannot stage {source}: {cause}") from (error if isinstance(source, Path) else None)


def _plan_download(
    url: Url, data: Path, platform: Platform, request: _Request, progress: Progress
) -> Callable[[], Path]:
    from nbenv._staging.download import Download

    if url.is_drive_share_link:
        raise Unusable(
            "it is a Google Drive share link, which leads to a web page. Add the file, or a shortcut to it, "
            "to your own Drive and give its path, or download it with gdown"
        )

    def work() -> Path:
        folders = [data / "downloads" / key for key in (url.key, url.key_as_typed)]
        folder = next((each for each in folders if each.exists()), folders[0])
        file = Download(url, folder, request.sha256, request.area, platform.internet_menu, progress).fetch()
        progress.name = file.name
        try:
            return _stage(file, request, progress)
        except Damaged as error:
            raise Unusable(f"{error}. To have it downloaded again, delete {folder}") from error.__cause__

    return work


def _find_and_stage(
    source: Path,
    data: Path,
    platform: Platform,
    mount_point: Path | None,
    request: _Request,
    progress: Progress,
) -> Path:
    try:
        with_retries(source.stat)
    except (FileNotFoundError, NotADirectoryError):
        if mount_point and source.is_relative_to(mount_point) and (why := why_not_shown(mount_point, source)):
            raise Unusable(why.rstrip(".")) from None
        found = _attached(source.relative_to(data), platform) if source.is_relative_to(data) else []
        if len(found) > 1:
            raise Unusable(f"several inputs have that name: {listing(map(str, found))}. Give one in full") from None
        if not found:
            places = listing(filter(None, ("`env.paths.data`", platform.input_folder)))
            raise Unusable(f"there is no such file or folder. A relative name is looked for in {places}") from None
        source = found[0]
    return _stage(source, request, progress)


def _attached(name: Path, platform: Platform) -> list[Path]:
    """The attached dataset of that name, or else what has that name at the top of one."""
    if platform.input_folder is None:
        return []
    top = Path(platform.input_folder)
    if (top / name).exists():
        return [top / name]
    return sorted({path for pattern in _IN_DATASETS for path in top.glob(f"{pattern}/{glob.escape(name.as_posix())}")})


def _stage(source: Path, request: _Request, progress: Progress) -> Path:
    source = formats.first_part(source)
    mode = with_retries(source.stat).st_mode
    is_folder = stat.S_ISDIR(mode)
    if not is_folder and not stat.S_ISREG(mode):
        raise Unusable("it is neither a file nor a folder")
    if request.sha256 and is_folder:
        raise Unusable("it is a folder, and `sha256=` is for a file")
    if request.sha256:
        found = verify.KnownHashes(request.area / "hashes").sha256(source, progress)
        if found != request.sha256:
            raise verify.WrongHash(found, request.sha256)
    elif not is_folder and with_retries(lambda: verify.is_lfs_pointer(source)):
        raise verify.LfsPointer("Run `git lfs pull` in its repository")

    packed = None if is_folder else formats.format_of(source.name)
    real = Path(os.path.realpath(source))
    if packed is None and request.to is None and _is_fast(real):
        return source
    target = request.to and Path(os.path.realpath(request.to))
    if target and not packed and not is_folder and (request.to_is_folder or target.is_dir()):
        target /= source.name
    if (target or request.area).is_relative_to(real):
        raise Unusable(f"it is or holds the {'place' if target else 'scratch folder'} that it would be copied to")

    plan = _plan_unpacking(source, *packed, request, progress) if packed else _plan_copy(source, progress)
    if target:
        return destinations.fill_chosen(target, request.area, real, plan, progress.notes)
    return destinations.fill_scratch(request.area, source, plan)


def _plan_unpacking(source: Path, named: formats.Format, stem: str, request: _Request, progress: Progress) -> Plan:
    parts = formats.parts_of(source, named, stem)
    files = [("", status.st_size, status.st_mtime_ns) for status in (with_retries(part.stat) for part in parts)]
    return Plan(
        stem.strip(".") or "archive",
        verify.fingerprint([*files, request.encoding] if request.encoding else files),
        lambda target: formats.unpack(Archive(parts, target, request.encoding, progress), named),
    )


def _plan_copy(source: Path, progress: Progress) -> Plan:
    entries = tree_copy.list_tree(source)
    return Plan(
        source.name,
        verify.fingerprint(entry[:3] for entry in entries),
        lambda target: tree_copy.copy_tree(source, entries, target, progress),
    )


def _is_fast(path: Path) -> bool:
    mount = mount_of(path, read_mounts(System()))
    if mount is None:
        return not str(path).startswith("\\\\")  # a Windows share
    return not (mount.is_fuse or mount.is_network or mount.fstype in _SLOW_FILE_SYSTEMS)
