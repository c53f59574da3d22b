"""Keeps what `env.secret()` has given out of a checkpoint. The files name the secret, and a resume looks it up."""

import os
from typing import Any

from nbenv._base.redaction import exported_secrets
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.state.walk import KIND, Handler, Saver
from nbenv._project.secrets import Secret


class Secrets(Handler):
    """A text with a secret in it. It is stored as the pieces around each, with the secret's name between them."""

    name = "secret"

    def takes(self, value: Any) -> bool:
        return type(value) is Secret

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return "".join(value)  # `without_secrets` finds it there, as it does in any other text

    def load(self, content: Any, stored: Stored) -> Any:
        for name in content[1::2]:
            if name not in exported_secrets():
                raise Misfit(f'it refers to the secret {name}, so call `env.secret("{name}")` before the loop')
        text = "".join(os.environ[piece].strip() if number % 2 else piece for number, piece in enumerate(content))
        return Secret(text) if content[::2] == ["", ""] else text


def without_secrets(data: Any) -> Any:
    """Returns a state's plain data with each secret replaced by its name. Its lists and dicts are changed in place."""
    secrets, seen = exported_secrets(), set()

    def clean(value: Any) -> Any:
        if type(value) is str:
            pieces = _pieces(value, secrets)
            return value if len(pieces) == 1 else Secrets().tagged(pieces)
        if type(value) is tuple:
            return tuple(map(clean, value))
        if not isinstance(value, (list, dict)) or id(value) in seen:
            return value
        seen.add(id(value))
        if isinstance(value, list):
            value[:] = map(clean, value)
        elif value.get(KIND) == "bytes" and any(each.encode().hex() in value["value"] for each in secrets.values()):
            raise TypeError("The state holds a secret as bytes. Keep it as the text that env.secret() gave.")
        elif any(type(key) is str and clean(key) is not key for key in value):
            pairs = [(clean(key), clean(item)) for key, item in value.items()]
            value.clear()
            value.update({KIND: "dict", "value": [pairs, None]})
        else:
            value.update({key: clean(item) for key, item in value.items() if key != KIND})
        return value

    return clean(data) if secrets else data


def _pieces(text: str, secrets: dict[str, str]) -> list[str]:
    for name, secret in secrets.items():
        before, found, after = text.partition(secret)
        if found:
            return [*_pieces(before, secrets), name, *_pieces(after, secrets)]
    return [text]
