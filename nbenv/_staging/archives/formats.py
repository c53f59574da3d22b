"""Which files are archives, and what reads each. A new format is a row of FORMATS."""

import errno
import re
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from nbenv._base.errors import explain
from nbenv._base.file_kinds import WEB_PAGE, kind_of
from nbenv._base.threads import Cancelled
from nbenv._staging.archives.programs import REPACK, unpack_7z, unpack_rar
from nbenv._staging.archives.tars import unpack_tar, unpack_zstd_tar
from nbenv._staging.archives.unpacker import Archive
from nbenv._staging.archives.zips import unpack_split_zip, unpack_zip
from nbenv._staging.limits import Damaged, Unusable
from nbenv._staging.retrying_reads import RetryingFile


class Format(NamedTuple):
    suffix: str  # a pattern. The name says whether to unpack: a .pt and an .npz are zips too, and are wanted whole
    kind: str | None  # as `kind_of()` names it. The content says how, since a browser may have unzipped a .tar.gz
    unpack: Callable[[Archive], None] | None  # None: it is refused
    later_parts: str | None = None  # what replaces the suffix in the names of its other parts, if it is split
    first_later_part: int = 2


FORMATS = (
    Format(r"\.tar", "tar", unpack_tar),
    Format(r"\.tar\.gz|\.tgz", "gz", partial(unpack_tar, module="gzip")),
    Format(r"\.tar\.bz2|\.tbz2?", "bz2", partial(unpack_tar, module="bz2")),
    Format(r"\.tar\.xz|\.txz", "xz", partial(unpack_tar, module="lzma")),
    Format(r"\.tar\.zstd?|\.tzst", "zst", unpack_zstd_tar),
    Format(r"\.zipx?", "zip", unpack_zip, ".z{:02}", 1),
    Format(r"\.zip\.001", None, unpack_split_zip, ".zip.{:03}"),
    Format(r"\.7z", "7z", unpack_7z),
    Format(r"\.7z\.001", None, unpack_7z, ".7z.{:03}"),
    Format(r"\.part1\.rar", None, unpack_rar, ".part{}.rar"),
    Format(r"\.part01\.rar", None, unpack_rar, ".part{:02}.rar"),
    Format(r"\.part001\.rar", None, unpack_rar, ".part{:03}.rar"),
    Format(r"\.rar", "rar", unpack_rar, ".r{:02}", 0),
    Format(r"\.tar\.(lz4|lz|z)", None, None),
)


def format_of(name: str) -> tuple[Format, str] | None:
    """The format, and the name without its suffix. None for an ordinary file."""
    for each in FORMATS:
        if suffix := re.search(f"(?:{each.suffix})$", name, re.IGNORECASE):
            return each, name[: suffix.start()]
    return None


def first_part(path: Path) -> Path:
    """Finds the first part of a split archive, since any part stands for the whole."""
    name = re.sub(r"\.z\d\d$", ".zip", path.name)
    name = re.sub(r"(\.zip|\.7z)\.\d{3}$", r"\1.001", name)
    name = re.sub(r"(?<=\.part)\d{1,3}(?=\.rar$)", lambda number: "1".zfill(len(number[0])), name)
    if name != path.name and path.with_name(name).is_file():
        return path.with_name(name)
    if path.suffix == ".z01":
        raise Unusable(f"it is a part of a split zip, and {name} is missing. Put all of the parts in one folder")
    return path


def parts_of(path: Path, named: Format, stem: str) -> list[Path]:
    if named.later_parts is None:
        return [path]
    later = (path.with_name(stem + named.later_parts.format(number)) for number in count(named.first_later_part))
    return [path, *takewhile(Path.exists, later)]


def unpack(archive: Archive, named: Format) -> None:
    if named.unpack is None:
        raise Unusable(f"its kind of archive is not supported. Unpack it, and {REPACK}")
    with RetryingFile(archive.path) as file:
        start = file.read(512) or b""
    if not start:
        raise Unusable("it is empty. Upload or download it again")
    read = named.unpack
    if len(archive.parts) == 1 and named.kind:  # a part may begin with anything
        kind = kind_of(start)
        if kind == WEB_PAGE:
            raise Unusable("it is a web page, not an archive. The download probably met a sign-in or quota page")
        read = next((each.unpack for each in FORMATS if kind and each.kind == kind), None) or read
    try:
        read(archive)
    except Damaged as error:
        if named.kind:
            raise
        raise Unusable(f"a part after {archive.parts[-1].name} is missing, or {error}") from error
    except (Unusable, Cancelled):
        raise
    except MemoryError:
        raise Unusable("there is too little memory to unpack it") from None
    except (ImportError, NotImplementedError) as error:
        raise Unusable(f"this Python cannot unpack it ({explain(error)}). Unpack it, and {REPACK}") from error
    except Exception as error:
        # gzip and bz2 report bad data as an OSError with no errno, and a bad offset is EINVAL.
        # With a file's name, EINVAL is a disk, such as an exFAT one, that refuses that name.
        if isinstance(error, OSError) and (error.filename or error.errno not in (None, errno.EINVAL)):
            raise
        raise Damaged(explain(error)) from error
