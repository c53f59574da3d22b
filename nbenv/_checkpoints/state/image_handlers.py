"""The handler for Pillow's pictures, such as the frames that a run collects."""

from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.walk import Handler, Saver


class Pictures(Handler):
    """A picture's pixels and its palette. It comes back as a plain Image, whichever file it was read from."""

    name = "picture"

    def takes(self, value: Any) -> bool:
        return is_a(value, "PIL.Image", "Image")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged([value.mode, list(value.size), value.tobytes().hex(), value.getpalette()])

    def load(self, content: Any, stored: Stored) -> Any:
        from PIL import Image

        mode, size, pixels, palette = content
        picture = Image.frombytes(mode, tuple(size), bytes.fromhex(pixels))
        if palette:
            picture.putpalette(palette)
        return picture
