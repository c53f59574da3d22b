"""Tells one cell from another without keeping its code, which may hold a key."""

import zlib

from nbenv._base.redaction import mask_secrets

_LONGEST = 20_000  # characters. A longer cell has data pasted into it


def checksum(code: str) -> str:
    """Sums up a cell's text. A password is masked first, so that the sum cannot confirm a guess at it."""
    text = mask_secrets(code.strip()[:_LONGEST]) + str(len(code) // _LONGEST)
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
