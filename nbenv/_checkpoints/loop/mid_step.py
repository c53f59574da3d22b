"""What a torch run holds between two passes that no `state_dict()` has: its gradients, and which layers are in eval."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.loop.object_settings import contents, is_model, unwrapped
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Misfit

FOLDER = "nbenv-gradients"


class MidStep:
    """Saves and restores the gradients, and the layers' modes, of a state's models."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._gradients: dict[str, Any] = {}
        self.state = State({"gradients": self._gradients})  # one for all saves, so that its buffers are used again

    def snapshot(self) -> Snapshot | None:
        """Takes the gradients that have been accumulated and not yet cleared, if there are any."""
        self._gradients.update(self._live_gradients())
        try:
            return self.state.snapshot() if self._gradients else None
        finally:
            self._gradients.clear()

    def describe(self) -> dict[str, list[str]]:
        """Names the parameters that have a gradient, and the layers that are not in training mode."""
        return {
            "gradients": list(self._live_gradients()),
            "eval": [name for name, layer in self._layers() if not layer.training],
        }

    def put_back(self, checkpoint: Path, described: Mapping[str, list[str]]) -> None:
        """Restores what `describe` named. Raises Misfit or Damaged."""
        with_gradient, in_eval = set(described["gradients"]), set(described["eval"])
        for name, layer in self._layers():
            layer.training = name not in in_eval
        parameters = dict(self._parameters())
        for parameter in parameters.values():
            parameter.grad = None
        if not with_gradient:
            return
        if missing := with_gradient - parameters.keys():
            raise Misfit(f"it has a gradient for {min(missing)}, which is not there")
        # A sharded gradient is read into its place. Any other is taken as it was saved, which may be sparse.
        torch = sys.modules["torch"]
        sharded = [name for name in with_gradient if hasattr(parameters[name], "to_local")]
        self._gradients.update({name: torch.zeros_like(parameters[name]) for name in sharded})
        try:
            self.state.put_back(self.state.read(checkpoint / FOLDER) or {})
            for name, gradient in self._gradients.items():
                parameters[name].grad = gradient if name in sharded else gradient.to(parameters[name].device)
        finally:
            self._gradients.clear()

    def fingerprint(self) -> list[float]:
        """Sums up the gradients that every rank should have alike. They differ while DDP's `no_sync()` holds them."""
        whole = [each for each in self._live_gradients().values() if not hasattr(each, "to_local")]
        return [float(each.sum().real) for each in (*whole[:4], *whole[-4:])]

    def _live_gradients(self) -> dict[str, Any]:
        return {name: each.grad.detach() for name, each in self._parameters() if each.grad is not None}

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        """Yields each parameter once, named by the first object that has it."""
        seen = set()
        for name, value in contents(self._objects):
            if is_a(value, "torch.nn", "Module"):
                parameters = list(value.parameters())
            elif is_a(value, "torch.optim", "Optimizer"):
                parameters = [each for group in value.param_groups for each in group["params"]]
            else:
                parameters = [value] if is_a(value, "torch", "Tensor") and value.is_leaf else []
            for number, parameter in enumerate(parameters):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield f"{name}/{number}", parameter

    def _layers(self) -> Iterator[tuple[str, Any]]:
        for name, value in contents(self._objects):
            if is_model(value):
                for path, layer in unwrapped(value).named_modules():
                    yield f"{name}.{path}", _MlxLayer(layer) if isinstance(layer, dict) else layer


class _MlxLayer:
    """Sets the mode of one of MLX's layers alone. Its own `train()` also sets those inside it."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    @property
    def training(self) -> bool:
        return bool(self._layer.training)

    @training.setter
    def training(self, is_training: bool) -> None:
        self._layer._training = is_training


def accelerate_is_accumulating() -> bool:
    """Whether accelerate is between two steps of the optimizer. It counts those passes where no checkpoint sees."""
    shared = getattr(getattr(sys.modules.get("accelerate.state"), "GradientState", None), "_shared_state", {})
    return not shared.get("sync_gradients", True)
