"""Tells one cell from another without keeping its code, which may hold a key."""

import re
import zlib

from nbenv._base.redaction import mask_secrets

_LONGEST = 20_000  # characters. A longer cell has data pasted into it
_NO_PART_OF_IT = r"(?m)^[ \t]*(#.*|[%!](uv )?pip3? .*)?(\n|\Z)"  # comments, installs and empty lines


def checksum(code: str) -> str:
    """Sums up a cell's text. A password is masked first, so that the sum cannot confirm a guess at it."""
    text = mask_secrets(re.sub(_NO_PART_OF_IT, "", code[:_LONGEST]).strip()) + str(len(code) // _LONGEST)
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
