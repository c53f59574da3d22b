"""The settings of torch and of the process that a loop may change, which are saved as if they were variables."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from types import CodeType
from typing import Any

from nbenv._base.redaction import is_secret_name, mask_secrets
from nbenv._checkpoints.variables.frames import Scope

SWITCHES = "switches"  # how the labels of their scopes begin


class Switches(Scope):
    """Whether gradients are computed, and the number that the next hook gets, which must be none that is in use."""

    def __init__(self) -> None:
        super().__init__(SWITCHES, {})

    def read(self) -> dict[str, Any]:
        if not (torch := sys.modules.get("torch")):
            return {}
        return {"has_gradients": torch.is_grad_enabled(), "next_hook": torch.utils.hooks.RemovableHandle.next_id}

    def write(self, values: Mapping[str, Any], unbound: Collection[str] = ()) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_grad_enabled(values.get("has_gradients", torch.is_grad_enabled()))
            handles = torch.utils.hooks.RemovableHandle
            handles.next_id = max(handles.next_id, values.get("next_hook", 0))


class EnvironmentVariables(Scope):
    """Those that the user's code names, other than keys. The rest are the machine's, or a library's."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        texts = [each for code in codes if "environ" in code.co_names for each in code.co_consts if type(each) is str]
        names = [text for text in texts if text.isidentifier() and not is_secret_name(text)]
        super().__init__(f"{SWITCHES} of the process", os.environ, names)

    def read(self) -> dict[str, Any]:
        # Each look would give a new text, which would count as a change.
        return {name: sys.intern(text) for name, text in super().read().items() if mask_secrets(text) == text}
