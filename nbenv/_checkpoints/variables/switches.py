"""The settings of torch itself that a loop may change, which are saved as if they were variables."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from nbenv._checkpoints.variables.frames import Scope

SWITCHES = "switches"  # the label of their scope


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
