"""Files that will be lost, and disks that will fill."""

from collections.abc import Iterator
from pathlib import Path

from nbenv._base.words import GIB, first_few, listing, size
from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding
from nbenv._machine.facts import Cache, Facts, ProjectStorage, Saved
from nbenv._machine.report_records import Disk
from nbenv._project.drive.google_drive import SET_UP_AGAIN
from nbenv._project.survey import is_nearly_full

_WORTH_MOVING = 0.05  # of the disk


def drive(facts: Facts) -> Iterator[Finding]:
    fault, paths = facts.storage.drive_fault, facts.project and facts.project.paths
    if fault:
        loss = f" Files in {paths.project} are lost when {facts.platform.lost_when}." if paths else ""
        code = "drive-stale" if fault.stale else "drive-not-mounted"
        yield Finding(code, "error" if fault.stale else "warning", fault.cause + loss, fault.fix)


def temporary(facts: Facts) -> Iterator[Finding]:
    storage, platform = facts.project, facts.platform
    if storage is None or storage.paths.persistent is not False:
        return
    if storage.blocked:
        yield Finding("storage-temporary", "warning", *_why_set_up_elsewhere(facts, storage))
        return
    if storage.drive_fault or (platform.is_colab and storage.drive_declined):
        return
    folder = next(f for f in storage.folders if f.role in ("project", "model") and f.persistent is False)
    if platform.how_to_keep:
        fix = platform.how_to_keep.replace("`nbenv.setup()`", advice.set_up_again(facts, root=None))
    elif platform.kept:
        fix = f"Run {advice.set_up_under(facts, Path(platform.kept[0]))}: {platform.label} keeps that folder."
    elif platform.lost_when:
        fix = f"Download your results before {platform.lost_when}."
    else:
        fix = "Give a folder on a real disk as `root=`."
    yield Finding("storage-temporary", "warning", f"Files in {folder.path} are lost {folder.why}.", fix)


def _why_set_up_elsewhere(facts: Facts, storage: ProjectStorage) -> tuple[str, str]:
    """Words the message and the fix for a project that got a temporary folder, since its own could not be used."""
    if storage.blocked_folders and storage.is_unblocked:
        message = (
            f"{storage.blocked_folders['project']} is writable again, but the project is still in a temporary folder, "
            "and will be lost."
        )
        return message, f"{SET_UP_AGAIN}. Then move what you want to keep out of {storage.paths.project}."
    root = storage.spare_root
    fix = f"Run {advice.set_up_under(facts, root or Path('/another/folder'))}"
    fix += "." if root else ", with a folder that works."
    if not storage.blocked_folders:  # so nothing has looked again
        fix += " If the cause has gone since setup() ran, only run that cell again."
    return f"{storage.blocked} The project is in a temporary folder instead, and will be lost.", fix


def unusable(facts: Facts) -> Iterator[Finding]:
    """Finds folders that have been deleted, or made read-only, since setup() made them."""
    if facts.project is None:
        return
    for trouble in ("missing", "read-only"):
        folders = [folder for folder in facts.project.folders if folder.trouble == trouble]
        # What lies inside a missing folder goes without saying.
        gone = {folder.path for folder in folders} if trouble == "missing" else set()
        tops = [str(folder.path) for folder in folders if gone.isdisjoint(folder.path.parents)]
        if not tops:
            continue
        subject = f"{listing(tops)} {'is' if len(tops) == 1 else 'are'}"
        if trouble == "missing":
            message, fix = f"{subject} no longer there.", f"{SET_UP_AGAIN}, which makes the folders."
        else:
            message, fix = f"{subject} read-only, so nothing can be saved there.", "Make it writable again"
            root = facts.project.spare_root
            fix += f", or move on with {advice.set_up_under(facts, root)}." if root else "."
        costs_checkpoints = any(folder.role == "model" for folder in folders)
        yield Finding("folder-unusable", "error" if costs_checkpoints else "warning", message, fix)


def incomplete(facts: Facts) -> Iterator[Finding]:
    if facts.project is None:
        return
    damaged, complete = facts.project.damaged, facts.project.checkpoint
    if folders := [saved for saved in damaged if saved.step is not None]:
        message = _not_complete(folders)
        if complete:
            fix = (
                f"Resume from {complete.path.name}, as `env.checkpoints().latest()` and `restore()` do. "
                "With Trainer, pass `latest()` as `resume_from_checkpoint`, and not True."
            )
        elif facts.project.examined_checkpoints:
            fix = "There is no complete one to resume from. To start afresh, delete what is incomplete."
        else:
            fix = "`env.checkpoints().latest()` finds the newest complete one, if there is any."
        yield Finding("checkpoint-incomplete", "warning", message, fix)
    if files := [saved for saved in damaged if saved.step is None]:
        fix = "Use an earlier copy. Save inside `with nbenv.saving(path) as tmp:`, which never leaves half a file."
        yield Finding("checkpoint-incomplete", "warning", _not_complete(files), fix)


def old_runs(facts: Facts) -> Iterator[Finding]:
    """Finds runs that an edit has left behind, once they take a tenth as much as is free."""
    project = facts.project
    free = next((folder.free for folder in project.folders if folder.role == "model"), None) if project else None
    if project and free is not None and project.size_of_old_runs > free / 10:
        yield Finding(
            "old-runs",
            "warning",
            f"Old runs take {size(project.size_of_old_runs)} in {project.paths.model}, and {size(free)} is free.",
            "`env.experiments()` lists each run with its folder and its size. Delete the `checkpoint-<step>` folders "
            "of those that you no longer need.",
        )


def _not_complete(damaged: list[Saved]) -> str:
    first, *others = damaged
    names = first_few(saved.path.name for saved in others)
    also = f" So {'is' if len(others) == 1 else 'are'} {listing(names)}." if others else ""
    return f"{first.path} is incomplete: {first.flaw}.{also}"


def disk_low(facts: Facts) -> Iterator[Finding]:
    """Finds nearly full disks: the project's, and any other that a library's downloads are filling."""
    storage = facts.storage
    heavy = [c for c in storage.caches if c.disk and c.size and c.size >= min(GIB, _WORTH_MOVING * c.disk.total)]
    heavy.sort(key=lambda cache: cache.size or 0, reverse=True)
    disks = {disk.total: disk for disk in reversed([*storage.disks, *(cache.disk for cache in heavy if cache.disk)])}
    for disk in reversed(disks.values()):
        if not is_nearly_full(disk.free, disk.total):
            continue
        message = f"The disk that holds {disk.path} has {size(disk.free)} free, of {size(disk.total)}."
        if facts.project and facts.project.drive and disk in storage.disks:
            message += " Files bound for Drive pass through it."
        fix = f"Delete what you can spare there. {advice.pip(facts, 'cache', 'purge')} is a safe start."
        if cache := next((cache for cache in heavy if cache.disk and cache.disk.total == disk.total), None):
            message += f" The {cache.owner} cache in {cache.path} takes {size(cache.size or 0)} of it."
            fix = f"Delete the downloads there that you no longer need. {_how_to_move(facts, cache, disk)}"
        yield Finding("disk-low", "warning", message, fix)


def _how_to_move(facts: Facts, cache: Cache, full: Disk) -> str:
    folders = facts.project.folders if facts.project else ()
    roomy = (folder for folder in folders if folder.free and folder.free > full.free + (cache.size or 0))
    if role := next((folder.role for folder in roomy if folder.role in ("project", "scratch")), None):
        return f"To put new ones on a disk with room, run {advice.set_up_again(facts, cache=role)}."
    return f"To put new ones on another disk, set {cache.variable} to a folder there before any import."


def _were_measured(facts: Facts) -> bool:
    is_missing = facts.project and any(folder.trouble == "missing" for folder in facts.project.folders)
    return bool(facts.storage.disks) and facts.storage.drive_fault is None and not is_missing


def _is_the_same_experiment(before: Facts, now: Facts) -> bool:
    """Only the folder that was last saved in is examined, so a save elsewhere hides what is damaged."""
    damaged = (
        {saved.path.parent for saved in before.project.damaged if saved.step is not None} if before.project else set()
    )
    newest = now.project and now.project.checkpoint
    return not damaged or not newest or newest.path.parent in damaged


def _saw_the_checkpoints(facts: Facts) -> bool:
    return _drive_is_there(facts) and (facts.project is None or facts.project.examined_checkpoints)


def _drive_is_there(facts: Facts) -> bool:
    return facts.storage.drive_fault is None


CHECKS = (
    Check(drive, ("drive-not-mounted", "drive-stale"), can_pass=_drive_is_there),
    Check(temporary, ("storage-temporary",), can_pass=_drive_is_there),
    Check(unusable, ("folder-unusable",), can_pass=_drive_is_there),
    Check(incomplete, ("checkpoint-incomplete",), can_pass=_saw_the_checkpoints, is_comparable=_is_the_same_experiment),
    Check(old_runs, ("old-runs",), can_pass=_saw_the_checkpoints),
    Check(disk_low, ("disk-low",), can_pass=_were_measured),
)
