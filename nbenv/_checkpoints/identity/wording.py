"""Says how two runs differ, in the user's own names."""

import re
from collections.abc import Sequence

from nbenv._base.words import listing
from nbenv._checkpoints.identity.traits import CODE, ITEMS, Difference

_ORDER = ("setting", "class", "seed", "code", "items", "data", "array", "weights")  # in which differences are named
_FOLLOW_ANOTHER = (".initial_lr", ".base_lrs[]", ".param_groups")
_MOST_NAMED = 3


def in_order(found: Sequence[Difference]) -> list[Difference]:
    """Keeps one difference of each variable, and more only where they are code, or settings that say something new."""
    kept: dict[object, Difference] = {}
    has_other_code = any(each.sort == "code" and each.saved and each.now for each in found)
    for each in sorted(found, key=lambda each: (_ORDER.index(each.sort), each.name.endswith(_FOLLOW_ANOTHER))):
        old, new = each.saved, each.now
        if (each.name.endswith(_FOLLOW_ANOTHER) and kept) or (
            has_other_code and each.sort == "code" and not (old and new)
        ):
            continue
        if each.sort == "setting" and old and new and new.shown is not None:
            kept.setdefault((each.name.rpartition(".")[2], old.shown, new.shown), each)
        elif each.name.endswith(".indices") and kept:  # a new run before this one has drawn another split
            continue
        elif each.sort == "code" or all(other.variable != each.variable for other in kept.values()):
            kept.setdefault(clause(each), each)
    return list(kept.values())


def sentence(found: Sequence[Difference]) -> str:
    """Words differences, as in `optimizer's lr is 0.001 and was 0.01`."""
    clauses = list(map(clause, in_order(found)))
    if len(clauses) > _MOST_NAMED + 1:
        clauses[_MOST_NAMED:] = [f"{len(clauses) - _MOST_NAMED} more things differ"]
    return ", and ".join(clauses) if len(clauses) == 2 else listing(clauses)


def likely_cause(found: Sequence[Difference]) -> str:
    """Words what may have changed data, if nothing else differs."""
    is_typed = (
        each.now is None
        or each.saved is None
        or each.sort in ("code", "class", "seed")
        or (each.sort == "weights" and each.saved.shown != each.now.shown)
        or (each.sort == "setting" and _looks_typed(each.now.shown))
        for each in found
    )
    if any(is_typed):
        return ""
    if any(each.saved and each.now and (each.saved.is_trained or each.now.is_trained) for each in found):
        return ""
    return (
        " If you have changed nothing, that is made anew each time: set a seed, or sort what comes from a set or a "
        "folder. If the result does not depend on it, name it in `ignore=`."
    )


def _looks_typed(shown: object) -> bool:
    return shown is not None and (not isinstance(shown, float) or shown == float(f"{shown:.5g}"))


def clause(difference: Difference) -> str:
    name, old, new, words = difference
    name = (new and new.live.label) or readable(name)
    if words:
        return words
    if difference.sort == "seed" and any(each and each.shown is None for each in (old, new)):
        return "the seed has changed, or what is drawn before the loop"
    if difference.sort == "seed":
        owner = "the" if name.endswith(" seed") else f"{name}'s"
        return f"{owner} seed is {new.shown if new else 'not set'} and was {old.shown if old else 'not set'}"
    if not old or not new:
        return f"{name} is {'new' if new else 'gone'}"
    if new.sort == "code":
        return f"{name} has changed" if name == CODE else f"the code of {name} has changed"
    if new.sort == "weights" and old.shown == new.shown:
        if old.is_trained != new.is_trained:
            return f"{difference.variable} {'has been trained already' if new.is_trained else 'is not trained yet'}"
        return f"{difference.variable} has other weights"
    if old.shown is None or new.shown is None or old.shown == new.shown:
        verb = "have" if name == ITEMS else "has"
        return f"{name} {verb} {'changed' if new.sort in ('setting', 'class') else 'other values'}"
    owner, dot, last = name.rpartition(".")
    if dot and last.isidentifier() and new.sort == "setting":
        name = f"{owner}'s {last}".replace("items's", "items'")
    return f"{name} is {spell(new.shown)} and was {spell(old.shown)}"


def for_a_name(found: Sequence[Difference]) -> str:
    """Words the first difference for the name of a folder, as in `lr=0.001`. It has no text of the user's data."""
    first = in_order(found)[0]
    if first.sort in ("code", "items"):
        return "edited" if first.sort == "code" else first.name.split()[-1]
    shown, name = first.now and first.now.shown, re.findall(r"[^\W\d]\w*", readable(first.name))
    if shown is None or first.sort not in ("setting", "seed", "class"):
        return "items" if first.name.startswith(ITEMS) else name[0]
    return f"{name[0] if first.sort == 'class' else name[-1]}={spell(shown)}"


def readable(name: str) -> str:
    return re.sub(r"\[#\w+\]", "[...]", name).replace("[]", "")


def spell(shown: object) -> str:
    return f"{shown:.7g}" if isinstance(shown, float) else str(shown)
