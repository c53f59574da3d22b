"""Hints for a file that is not what its name says, and for Jupyter's hidden folder among the data."""

import ast
import errno
import io
import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import BinaryIO

from nbenv._base.file_kinds import FIRST_BYTES, JUPYTERS_FOLDER, POINTER, WEB_PAGE, kind_of
from nbenv._base.modules import namespace_of
from nbenv._base.redaction import mask_secrets
from nbenv._base.words import size, with_article
from nbenv._doctor.hints.tracebacks import Frame, called_frames, frames_of, message_of, own_frames
from nbenv._machine.hosts.frontends import typed_cells

_COMPRESSED = ("gz", "bz2", "xz", "zst")
_ARCHIVES = ("zip", "tar", "7z", "rar", *_COMPRESSED)
# The kinds of archive that a file with each suffix may rightly be. No file with one of these is empty, or a web page.
_MAY_BE = {
    **{f".{kind}": (kind,) for kind in _ARCHIVES},
    **dict.fromkeys((".npz", ".keras", ".xlsx"), ("zip",)),
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), ("zip", "tar")),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".model"), ("zip", *_COMPRESSED)),
    ".tar": ("tar", "zip", *_COMPRESSED),  # tarfile takes those, and torch's checkpoints are often named `.pth.tar`
    ".tgz": ("gz",),
    **dict.fromkeys((".safetensors", ".gguf", ".onnx", ".msgpack", ".h5", ".hdf5", ".npy", ".parquet", ".arrow"), ()),
    **dict.fromkeys((".csv", ".tsv", ".json", ".jsonl", ".jpg", ".jpeg", ".png", ".wav", ".mp3", ".flac", ".mp4"), ()),
    **dict.fromkeys((".txt", ".mat"), ()),
}
_MAY_BE_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".pkl", ".pickle", ".bin", ".ckpt", ".model")
_READS = r"(?i)load|read|open|pars|extract|unpack|decode|^_*from_|file$|contents$"
_WRITES = r"(?i)save|dump|write|export|download|^to_"
_A_SLIP_IN_THE_CODE = (NameError, TypeError, AttributeError, ImportError, MemoryError)
# Many readers take several kinds of file. These are the words of one that has not.
_WRONG_KIND = (
    r"(?i)UnicodeDecodeError|Bad(Zip|Gzip)File|ReadError|ParserError|load key|unsupported operand|signature|magic"
    r"|deserializing header|not an? [\w .`]*file|pickled (\(object\) )?data|cannot identify|zip archive|zip file"
    r"|stack underflow|pop from empty list"
)
# These kinds have no length in them, so the reader's own words must say that they end too soon.
_ENDS_TOO_SOON = {
    **dict.fromkeys((*_COMPRESSED, "tar"), r"file ended before|unexpected end of data"),
    "HDF5": r"truncated file",
    "image": r"(?i)image file is truncated|truncated file read",
    "pickle": r"data was truncated|Ran out of input|EOF",
}
_LONGEST_PATH, _LARGEST_HEADER = 1024, 4 << 20
_AGAIN = "Download, copy or save it again."


def file_hint(causes: Sequence[BaseException]) -> str | None:
    """Words a hint for an error and those that led to it. It reads files, so it needs a deadline."""
    for error in causes:
        message, frames = message_of(error), frames_of(error)
        if JUPYTERS_FOLDER in message:
            return _hidden_folder(error, message, frames)
        if (
            _may_be_about_content(error)
            and (file := _file_being_read(message, frames))
            and (flaw := _flaw(file, error))
        ):
            return f"{mask_secrets(str(file))} {flaw}"  # wget names a file after its URL
    return None


def _may_be_about_content(error: BaseException) -> bool:
    if isinstance(error, OSError):  # a seek before the start of a cut file is EINVAL
        return error.errno in (None, errno.EINVAL)
    return not isinstance(error, _A_SLIP_IN_THE_CODE)


def _file_being_read(message: str, frames: Sequence[Frame]) -> Path | None:
    """Finds the one file that the innermost call with any was given to read, or else that the message names."""
    own, called = own_frames(frames), called_frames(frames)
    if any(re.search(_WRITES, frame.function) for frame in called):  # a failed save leaves a cut file too
        return None
    given: list[Iterable[object]] = [each.arguments() for each in reversed(called) if _reads(each)]
    is_reading = bool(given)
    if own:  # compiled code, such as `pickle.load()`, leaves no frame
        given.append(_given_by_the_notebook(own[-1]))
    if is_reading or "in DataLoader worker" in message:
        given.append(_paths_in(message))
    files = next(filter(None, map(_files_among, given)), set())
    return files.pop() if len(files) == 1 else None


def _reads(frame: Frame) -> bool:
    """Whether a function is named as one that reads, or makes an object that is, such as a `ZipFile`."""
    name = type(frame.frame.f_locals.get("self")).__name__ if frame.function == "__init__" else frame.function
    return bool(re.search(_READS, name))


def _given_by_the_notebook(frame: Frame) -> list[object]:
    """Lists what a statement that loads something names, with a folder joined to the name that follows it."""
    steps = frame.failed_call()
    names = [step.argval for step in steps if step.opname != "LOAD_CONST" and isinstance(step.argval, str)]
    is_loading = any(re.search(_READS, name) for name in names) and not any(re.search(_WRITES, name) for name in names)
    if not (is_loading and frame.instruction.startswith(("CALL", "PRECALL"))):
        return []
    values: list[object] = []
    for value in (value for value in map(frame.value_of, steps) if value is not None):
        if values and _is_a_path(values[-1]) and type(value) is str and os.path.isdir(str(values[-1])):
            values[-1] = Path(str(values[-1]), value.lstrip("/"))
        else:
            values.append(value)
    return values


def _paths_in(message: str) -> list[str]:
    """Lists what may be paths in a message's last line, which in a worker's error follows its traceback."""
    last = message.strip().rpartition("\n")[2][:_LONGEST_PATH]
    return [path for pattern in ("'([^']+)'", '"([^"]+)"', r"\S*[/\\]\S*\w") for path in re.findall(pattern, last)]


def _is_a_path(value: object) -> bool:
    # Not isinstance(), which runs the code of a proxy.
    return issubclass(type(value), (str, PurePath)) and 0 < len(str(value)) < _LONGEST_PATH


def _files_among(values: Iterable[object]) -> set[Path]:
    files = set()
    for value in values:
        if type(value) in (io.BufferedReader, io.TextIOWrapper) and getattr(value, "mode", "r").startswith("r"):
            value = getattr(value, "name", None)
        elif re.fullmatch(r"(gzip|tarfile|zipfile|PIL)\..*File", f"{type(value).__module__}.{type(value).__name__}"):
            value = namespace_of(value).get("name") or namespace_of(value).get("filename")
        if _is_a_path(value) and os.path.isfile(str(value)):
            files.add(Path(os.path.abspath(str(value))))
    return files


def _flaw(path: Path, error: BaseException) -> str | None:
    """Words what is wrong with a file, as the rest of a sentence that starts with its name, and the way out."""
    suffix, length = path.suffix.lower(), path.stat().st_size
    words = f"{type(error).__name__}: {message_of(error)}"
    with path.open("rb") as file:
        kind = kind_of(start := file.read(FIRST_BYTES))
        is_cut = kind is not None and _is_cut(file, kind, length, words)
    if kind == POINTER:
        return "is only a Git LFS pointer, which stands in for the real file. Run `git lfs pull` in its repository."
    if suffix not in _MAY_BE:
        return None
    if not length:
        return f"is empty. {_AGAIN}"
    if kind == WEB_PAGE:
        return "is a web page. The download probably met a preview, a sign-in or a quota: use the file's direct link."
    if suffix not in _MAY_BE_TEXT and length < FIRST_BYTES and re.fullmatch(rb"[\s -~]+", start):
        return "holds only a short text, such as a server's error. Read that, and then get the file again."
    if kind in _ARCHIVES and kind not in _MAY_BE[suffix] and re.search(_WRONG_KIND, words):
        if suffix == ".csv" and re.match(rb"(?s)PK.{28}(\[Content_Types|docProps/|_rels/|xl/)", start):
            return "is really an Excel workbook. Read it with `pandas.read_excel()`."
        if suffix in (".h5", ".safetensors"):  # as Keras and torch write their own formats
            return f"is really {with_article(kind)} file, so it was saved in another format than its name says."
        return f"is really {with_article(kind)} file, and not what its name says. Unpack it as one."
    return f"is cut off after {size(length)}, as when a download or a save is interrupted. {_AGAIN}" if is_cut else None


def _is_cut(file: BinaryIO, kind: str, length: int, error: str) -> bool:
    """Whether a file ends before its format says that it should."""
    file.seek(max(0, length - 4))
    end = file.read()
    file.seek(0)
    if kind == "zip":
        return not zipfile.is_zipfile(file)
    if kind == "Parquet":
        return end != b"PAR1"
    if kind in ("safetensors", "NumPy"):
        return length < _stated_length(file, kind)
    is_whole = kind == "pickle" and end.endswith(b".")  # and has been read past its end
    return kind in _ENDS_TOO_SOON and not is_whole and bool(re.search(_ENDS_TOO_SOON[kind], error))


def _stated_length(file: BinaryIO, kind: str) -> int:
    """Reads from its header how long a file of arrays is at least."""
    is_safetensors = kind == "safetensors"
    width = 8 if is_safetensors else 2 if file.read(8)[6:7] == b"\x01" else 4
    wanted = int.from_bytes(file.read(width), "little")
    data_start, header = file.tell() + wanted, file.read(min(wanted, _LARGEST_HEADER))
    if len(header) < wanted:
        return data_start
    if is_safetensors:
        tensors = [each for name, each in json.loads(header).items() if name != "__metadata__"]
        return data_start + max((int(each["data_offsets"][1]) for each in tensors), default=0)
    fields = ast.literal_eval(header.decode("latin-1"))
    number = re.fullmatch(r".[biufc](\d+)", str(fields["descr"]))
    return data_start + (int(number[1]) * int(math.prod(fields["shape"])) if number else 0)


def _hidden_folder(error: BaseException, message: str, frames: Sequence[Frame]) -> str | None:
    """Words the hint for an error that names Jupyter's folder, unless the notebook's own code has asked for that."""
    own = own_frames(frames)
    constants = (each for frame in own for each in frame.frame.f_code.co_consts if type(each) is str)
    # A missing file may be a backup whose name an earlier cell has mistyped.
    cells = typed_cells() if getattr(error, "errno", None) == errno.ENOENT else ()
    typed = (line for cell in cells for line in cell.splitlines() if not re.search(r"\brm", line))
    is_its_own_error = frames[-1:] == own[-1:] and any(frame.instruction == "RAISE_VARARGS" for frame in own[-1:])
    if is_its_own_error or any(JUPYTERS_FOLDER in text for text in (*constants, *typed)):
        return None
    cause = f"{JUPYTERS_FOLDER} is no part of your data. Jupyter's and Colab's file browsers make it, and hide it."
    folder = next((each for each in _where_it_may_be(error, message, frames) if os.path.isdir(each)), None)
    if folder is None:
        return f"{cause} Leave out the names that start with a dot when you list the folder."
    remove = f"`import shutil; shutil.rmtree({str(folder)!r})`"
    backups = " That also deletes the backups that Jupyter keeps in it." if any(folder.iterdir()) else ""
    return f"{cause} Remove it with {remove}, and make your dataset again.{backups}"


def _where_it_may_be(error: BaseException, message: str, frames: Sequence[Frame]) -> Iterator[Path]:
    for path in (str(getattr(error, "filename", "")), *_paths_in(message)):
        parent, found, _ = path.partition(JUPYTERS_FOLDER)
        if found and parent:
            yield Path(parent + found)
    for frame in reversed(frames):  # torchvision names only the class
        for value in frame.arguments():
            if _is_a_path(value):
                yield Path(str(value), JUPYTERS_FOLDER)
