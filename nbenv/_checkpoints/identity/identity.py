"""The identity of a run: as a loop finds it, and as a checkpoint has it."""

import platform
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbenv._checkpoints.identity import traits
from nbenv._checkpoints.identity.traits import Difference, Trait, digest_of


@dataclass
class Identity:
    traits: dict[str, Trait]
    machine: str  # a sum of what may change the last digits of a number
    seconds: float = 0.0  # of work, in all processes so far
    edited_at: list[int] = field(default_factory=list)  # the steps from which it went on with an edit
    files: dict[str, str] = field(default_factory=dict)  # checksums of the first that it has read, by name
    # Of the outermost loop, at a checkpoint:
    feed: str = ""
    done: int = 0
    items: int | None = None  # a checksum of those that are done
    is_inside: bool = False  # of the next iteration
    ending: str | None = None

    def differences_from(self, saved: "Identity") -> list[Difference]:
        """Leaves out those in items that the saved run has not come to."""
        found = traits.differences(saved.traits, self.traits, is_same_machine=saved.machine == self.machine)
        numbers = (re.match(rf"{traits.ITEMS}\[#(\d+)\]", each.name) for each in found)
        return [
            each
            for each, number in zip(found, numbers, strict=True)
            if not number or int(number[1]) < saved.done + saved.is_inside
        ]

    def go_on_from(self, saved: "Identity", edited: Collection[str]) -> None:
        """Takes over what is known of the run, and the first values of the arrays that its checkpoint has."""
        self.seconds, self.edited_at = saved.seconds, list(saved.edited_at)
        for name, old in saved.traits.items():
            new = self.traits.get(name)
            if new and old.is_saved and (name not in edited or old.sums == new.sums):
                self.traits[name] = replace(old, live=new.live)

    def let_go(self) -> None:
        """Drops what would keep the user's objects alive."""
        for trait in self.traits.values():
            trait.live = trait.live._replace(place=None, first_part=None, subset=None, known_by=())

    def tag(self, key: str) -> str:
        """Sums up the traits that are sure to be the same when the run begins again."""
        steady = sorted((name, each.sums[0]) for name, each in self.traits.items() if not each.may_be_drawn)
        return digest_of(f"{key}{steady}")

    def as_data(self) -> dict[str, Any]:
        return {**vars(self), "traits": {name: trait.as_data() for name, trait in self.traits.items()}}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Identity":
        """Raises KeyError, TypeError or AttributeError if it is damaged."""
        return cls(**{**data, "traits": {name: Trait.from_data(each) for name, each in data["traits"].items()}})


def this_machine() -> str:
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in ("numpy", "torch", "jax", "mlx.core")]
    torch = sys.modules.get("torch")
    gpu = torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else ""
    return digest_of(f"{platform.machine()} {gpu} {versions}")
