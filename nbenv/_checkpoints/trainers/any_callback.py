"""What `checkpoints.callback()` returns, which may be given to Hugging Face's Trainer, to Keras or to Lightning."""

import sys
from collections.abc import Callable
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.trainers.keras_fit import join_keras
from nbenv._checkpoints.trainers.lightning_fit import join_lightning
from nbenv._checkpoints.trainers.trainer_callback import TrainerCallback

_BASES = (("transformers", "TrainerCallback"), ("lightning.pytorch", "Callback"), ("pytorch_lightning", "Callback"))


def make_callback(starter: Starter, options: Options) -> Any:
    """Its class has the base that each loaded library asks for. It imports none of them."""
    bases = [getattr(sys.modules[module], name) for module, name in _BASES if module in sys.modules]
    return type("NbenvCallback", (_AnyCallback, *bases), {"__module__": __name__})(starter, options)


class _AnyCallback(TrainerCallback):
    """Has Trainer's hooks. Keras's and Lightning's have some of the same names, so there it leaves as it is set up."""

    async_safe = True  # or Keras would wait for it after each batch

    def set_model(self, model: object) -> None:
        """Is Keras's first call."""
        callbacks = sys._getframe(1).f_locals.get("self")
        if not isinstance(getattr(callbacks, "callbacks", None), list):
            raise NbenvError("Give this callback to Keras as `fit(..., callbacks=[checkpoints.callback()])`.")
        join_keras(self, callbacks, self._starter, self._options)

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        """Is Lightning's first call."""
        join_lightning(self, trainer, self._starter, self._options)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Gives Trainer the hooks that do nothing, if transformers was not loaded as this was made."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *arguments, **others: None

    def __deepcopy__(self, memo: object) -> "_AnyCallback":
        """KerasTuner copies the callbacks for each trial."""
        return self
