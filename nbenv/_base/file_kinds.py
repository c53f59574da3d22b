"""What a file really is, by its first bytes."""

import re

FIRST_BYTES = 1024  # enough to tell any kind, and more than a pointer of Git LFS has
JUPYTERS_FOLDER = ".ipynb_checkpoints"  # which Jupyter's and Colab's file browsers leave wherever they have been
POINTER, WEB_PAGE = "Git LFS pointer", "web page"
# Each archive goes by its usual suffix.
_STARTS = {
    POINTER: (
        rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s+(ext-.*\s+)*oid sha256:[0-9a-f]{64}\s+size \d+\s*\Z"
    ),
    WEB_PAGE: rb"(?i)(\xef\xbb\xbf)?\s*(<!--[^>]*>\s*)?<(!doctype )?html",
    "tar": rb"(?s).{257}ustar",
    "zip": rb"PK\x03\x04",
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "zst": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf",
    "rar": rb"Rar!",
    "HDF5": rb"\x89HDF\r\n",
    "Parquet": rb"PAR1",
    "NumPy": rb"\x93NUMPY",
    "safetensors": rb'(?s).{4}\0{4}\{"',
    "image": rb"\xff\xd8\xff|\x89PNG",
    "pickle": rb"\x80[\x02-\x05]",
}


def kind_of(start: bytes) -> str | None:
    """Names the kind of a file that starts with these bytes."""
    return next((kind for kind, pattern in _STARTS.items() if re.match(pattern, start[:FIRST_BYTES])), None)
