"""torch, torch_xla, JAX and MLX. This is the only package that imports them, and only inside functions."""

from __future__ import annotations

from collections.abc import Collection

from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import CHOICES, TENSORFLOW, TPU_TAKERS

# The kind of chip that each backend's name stands for, when a user gives one as `accelerator`.
_KINDS = {"cuda": "gpu", "mps": "gpu", "xla": "tpu"}


def kind_of(accelerator: str) -> str:
    """Reduces a value of `accelerator=` to auto, cpu, gpu or tpu."""
    return _KINDS.get(accelerator, accelerator)


def to_be_tried(facts: Facts) -> list[str]:
    """Lists what the doctor tries: each installed framework, and TensorFlow if it seems to be in use."""
    return [*(each.name for each in facts.software.frameworks), *([TENSORFLOW] if facts.software.tensorflow else [])]


def candidates(
    named: str | None, *, installed: Collection[str], imported: Collection[str], started: Collection[str], tpu: bool
) -> tuple[str, ...]:
    """The framework that `env.device` belongs to, on which the checks and the start-up must agree.

    None if there is none, and both torch and JAX if either might be meant to take a TPU.
    """
    if named:
        return (named,)
    pool = [name for name in CHOICES if name in imported] or [n for n in CHOICES if n in installed]
    if tpu:
        takers = {choice: name for name, choice in TPU_TAKERS.items() if name == choice or name in installed}
        able = [choice for choice in pool if choice in takers]
        holding = [choice for choice in able if takers[choice] in started]
        if able:
            return tuple(holding or able)
    return tuple(pool[:1])
