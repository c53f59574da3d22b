"""The global random generators of Python, NumPy, torch, torch_xla, MLX, Keras and TensorFlow, for each rank."""

import json
import random
import sys
from pathlib import Path
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._checkpoints.ranks import own_rank, rank_count
from nbenv._machine.devices import started_frameworks

_FILE = "nbenv-random.json"
_DEVICE_TYPES = ("cuda", "mps", "xpu")
_MOST_DRAWS_IN_A_STEP = 100_000


def write(folder: Path, states: dict[str, Any]) -> None:
    (folder / _FILE).write_text(json.dumps(states))


def read(folder: Path) -> dict[str, Any]:
    """Reads this rank's generators, since another's would draw the same numbers. Raises ValueError if damaged."""
    try:
        return dict(json.loads((folder / _FILE).read_bytes()).get(str(own_rank()), {}))
    except FileNotFoundError:
        return {}


def read_held(folder: Path) -> dict[str, Any]:
    """Returns this rank's state of each generator that the state holds, where rank 0's will not do.

    A rank that the saved run did not have gets None for those that differed among the ranks.
    """
    if not (own_rank() and (folder / _FILE).exists()):
        return {}
    ranks = {number: states.get("held", {}) for number, states in json.loads((folder / _FILE).read_bytes()).items()}
    if str(own_rank()) in ranks:
        return dict(ranks[str(own_rank())])
    return {path: None for held in ranks.values() for path in held if held[path] != ranks["0"].get(path)}


def capture(held: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the generators of the libraries that are loaded, as JSON data. It starts no device.

    `held` are the state's own generators, which each rank may have seeded in its own way.
    """
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = without_arrays(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        states["torch"] = _capture_torch(torch)
    if started_frameworks.xla_is_started():
        states["torch_xla"], states["torch_xla step"] = _capture_xla()
    if mx := sys.modules.get("mlx.core"):
        with failing_alone("Reading MLX's generator"):  # another library may have imported it where it cannot run
            states["mlx"] = mx.random.state[0].tolist()
    if seeds := _keras_seeds():
        states["keras"] = sys.modules["keras"].ops.convert_to_numpy(seeds.state).tolist()
    if operation_seeds := _tensorflows_seeds():
        states["tensorflow"] = operation_seeds.getstate()
    if held is not None and rank_count() > 1:
        states["held"] = held
    return states


def put_back(states: dict[str, Any]) -> None:
    """Restores the generators of the libraries that are loaded, and of the devices that this machine has."""
    if "keras" in states and "keras" in sys.modules:  # first, since making its generator draws from Python's
        sys.modules["keras.src.random.seed_generator"].global_seed_generator().state.assign(states["keras"])
    if "python" in states:
        set_python_state(random, states["python"])
    if "tensorflow" in states and (operation_seeds := _tensorflows_seeds()):
        set_python_state(operation_seeds, states["tensorflow"])
    if "numpy" in states and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states and "torch" in sys.modules:
        _put_back_torch(sys.modules["torch"], states["torch"])
    if "torch_xla" in states and started_frameworks.xla_is_started():
        _put_back_xla(states["torch_xla"], states.get("torch_xla step", states["torch_xla"]))
    if "mlx" in states and "mlx.core" in sys.modules:
        high, low = states["mlx"]  # its state cannot be assigned, but a seed is just those two words
        sys.modules["mlx.core"].random.seed(high << 32 | low)


def _capture_torch(torch: Any) -> dict[str, str]:
    """Returns the CPU's generator, the present device's by its type, and each GPU's by its number if there are more."""
    states = {"cpu": torch.get_rng_state()}
    for kind in _DEVICE_TYPES:
        module = getattr(torch, kind, None)
        # Nothing tells whether Apple's GPU is in use, and `torch.manual_seed()` makes its generator anyway.
        if module and (is_available(torch, kind) if kind == "mps" else module.is_initialized()):
            states[kind] = module.get_rng_state()
            # A generator is kept in RAM, so reading it starts nothing on a GPU that has not been used.
            if kind != "mps" and (count := module.device_count()) > 1:
                states |= {f"{kind}:{index}": module.get_rng_state(index) for index in range(count)}
    return {device: to_text(state) for device, state in states.items()}


def _put_back_torch(torch: Any, states: dict[str, str]) -> None:
    torch.set_rng_state(from_text(states["cpu"]))
    for kind in _DEVICE_TYPES:
        if kind in states and is_available(torch, kind):
            module = getattr(torch, kind)
            indexes = range(module.device_count()) if f"{kind}:0" in states else ()
            numbered = {index: states[f"{kind}:{index}"] for index in indexes if f"{kind}:{index}" in states}
            with failing_alone("Restoring a GPU's generator"):  # another vendor's differs
                for index, text in numbered.items():
                    module.set_rng_state(from_text(text), index)
                if states[kind] not in numbered.values():  # the GPU that was in use has another number here
                    module.set_rng_state(from_text(states[kind]))


def set_python_state(generator: Any, state: Any) -> None:
    """Gives the module `random`, or a `random.Random`, a state that has been through JSON."""
    version, words, gauss = state
    generator.setstate((version, tuple(words), gauss))


def without_arrays(state: object) -> Any:
    """Turns the state of one of NumPy's generators into JSON data, which it accepts too."""
    return json.loads(json.dumps(state, default=lambda array: array.tolist()))


def to_text(state: Any) -> str:
    """Writes the state of one of torch's generators."""
    return bytes(state.tolist()).hex()


def from_text(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")


def is_available(torch: Any, device_type: str) -> bool:
    module = torch.backends.mps if device_type == "mps" else getattr(torch, device_type, None)
    return bool(device_type in _DEVICE_TYPES and module and module.is_available())


def _capture_xla() -> tuple[int, int]:
    """Returns the seed of the next draw, and that of the step, from which `sync()` makes the next step's."""
    xla = sys.modules["torch_xla"]
    running = xla.core.xla_model.get_rng_state()
    of_the_step = xla._XLAC._get_base_seed_as_tensor(str(xla.device())).item() % 2**64
    _put_back_xla(running, of_the_step)  # since reading the second has set the first back to it
    return running, of_the_step


def _put_back_xla(running: int, of_the_step: int) -> None:
    """Only both seeds can be set at once, so this draws until it is as far into the step. No such draw is computed."""
    xla = sys.modules["torch_xla"]
    xla.core.xla_model.set_rng_state(of_the_step)
    for _ in range(_MOST_DRAWS_IN_A_STEP):
        if xla.core.xla_model.get_rng_state() == running:
            return
        sys.modules["torch"].rand((), device=xla.device())
    xla.core.xla_model.set_rng_state(running)


def _tensorflows_seeds() -> Any:
    """Returns the `random.Random` that seeds each of TensorFlow's eager operations, if a global seed has been set."""
    context = sys.modules.get("tensorflow.python.eager.context")
    return getattr(context.context_safe(), "_rng", None) if context else None


def _keras_seeds() -> Any:
    """Returns the generator of Keras's random functions that are given no seed, if one has been called."""
    settings = sys.modules.get("keras.src.backend.common.global_state")
    return settings.get_global_attribute("global_seed_generator") if settings else None
