"""The one owner of what lives as long as the process. Environments, panels and the dashboard are views of it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

from nbenv._base.log import failing_alone
from nbenv._base.system import System
from nbenv._base.threads import Background, within
from nbenv._base.words import Say, listing, size
from nbenv._checkpoints.folder.model_survey import with_checkpoints
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.xla_launch import rank_of_this_thread
from nbenv._doctor.checks.run_checks import died, last_run_news
from nbenv._machine.devices import device_variables, started_frameworks
from nbenv._machine.facts import (
    Facts,
    Frontend,
    LastRun,
    MachineStorage,
    Names,
    Platform,
    ProjectStorage,
    Request,
    Trial,
)
from nbenv._machine.hosts.frontends import COLAB, current_shell, detect_frontend, find_names, is_called_from
from nbenv._machine.hosts.ipython_hooks import Hooks, offer_the_magic
from nbenv._machine.hosts.platforms import detect_platform
from nbenv._machine.probing import current_tpus, gather_facts
from nbenv._project.caches import move_caches
from nbenv._project.exports import as_parent
from nbenv._project.shell_lines import warn_of_split_paths
from nbenv._project.store import Store
from nbenv._project.survey import default_caches, has_other_trouble, measure_again
from nbenv._project.working_directory import WorkingDirectory
from nbenv._record.run_record import RunRecord

if TYPE_CHECKING:
    from nbenv._checkpoints.kaggle_output import Output
    from nbenv._machine.devices.backends import Started
    from nbenv._record.sampling.live_series import LiveSeries
    from nbenv._record.sampling.sampler import Sampler

_DISK = "the disk"


class Project:
    """One call of `setup()`: what it asked for, and its folders as they were last seen."""

    def __init__(self, request: Request, storage: ProjectStorage) -> None:
        self.request, self.storage = request, storage
        self.notices: tuple[str, ...] = ()  # hints that are told even to someone who asked for silence
        self.last_run: LastRun | None = None
        self.record_fault: str | None = None
        self.attached: Sequence[Output] = ()  # its earlier outputs on Kaggle, until one has been brought in
        self.is_new = True  # its cell is still running, and may not have named the result yet
        self.variable: str | None = None  # the one that its cell has put the result in

    @property
    def key(self) -> object:
        """What a later `setup()` of the same project has in common with this one, whatever else it asks for."""
        return self.storage.name, self.request.model

    @property
    def attached_journals(self) -> list[Path]:
        return self.attached[0].journals if len(self.attached) == 1 else []

    @property
    def attached_hints(self) -> tuple[str, ...]:
        if not self.attached:
            return ()
        places = listing(str(output.place) for output in self.attached)
        if len(self.attached) > 1:
            return (f"Earlier outputs of this project are in {places}. Keep one attached, for `env.restore_output()`.",)
        return (f"An earlier output of this project is in {places}. Run `env.restore_output()` to go on from it.",)

    def __str__(self) -> str:
        return f"the folders of {self.storage.folders[0].path}"


class Session:
    def __init__(self, forked_from: Session | None = None) -> None:
        """Makes a Session. A fork's keeps what its parent knew, but none of its threads, locks, hooks or widgets."""
        self.hooks = Hooks()
        self.store: Store = Store(self.redraw, forked_from.store if forked_from else None)
        self.framework_notes: started_frameworks.Notes = (
            forked_from.framework_notes if forked_from else started_frameworks.Notes()
        )
        # The vaults of secrets that have timed out, each with the secret and the run of the cell that asked.
        self.silent_vaults: dict[str, str] = dict(forked_from.silent_vaults) if forked_from else {}
        self.record = RunRecord(self.hooks, self.store, self.sampler, self._refresh_latest_project)
        self.registry = Registry(self.store, self.record, self.hooks)
        self.registries_of_threads: dict[int, Registry] = {}  # of the further ranks that torch_xla runs here
        self.panels: list[Any] = []  # those whose buttons still work
        self.dashboard: Any = None
        self.owes_greeting = False  # `%load_ext` shows a panel after its cell, unless that cell shows something
        self._machine: Facts | None = forked_from._machine if forked_from else None
        self._trials: dict[str, tuple[Trial, Facts]] = {}  # each with the facts that it was run under
        self._projects: WeakSet[Project] = WeakSet()
        self.latest_project: Project | None = None
        self._latest_by_key: WeakValueDictionary[object, Project] = WeakValueDictionary()
        self._notebooks_project: Project | None = None
        self.working_directory: WorkingDirectory = forked_from.working_directory if forked_from else WorkingDirectory()
        self._sampler: Sampler | None = None
        self._is_thorough = False  # only a first cell is short of time, and a later refresh must not lose a finding
        self._sampler_lock = threading.Lock()
        self._live: list[LiveSeries] = []
        self._look: Background[bool] | None = None  # at a live panel's folders

    @property
    def platform(self) -> Platform:
        return self._machine.platform if self._machine else detect_platform(System())

    def refresh(
        self,
        *,
        with_folders: bool = True,
        frontend: Frontend | None = None,
        packages: Sequence[str] = (),
        accelerate_config: str | None = None,
    ) -> Facts:
        """Reads the machine and every project's folders again, and has every panel redrawn from the result.

        A button names its `frontend`, which only a running cell can find out.
        """
        system = device_variables.users_system()
        platform = detect_platform(system)
        surveys: dict[Project | str, Callable[[], Any]] = {}
        if with_folders:
            surveys[_DISK] = partial(self.store.survey_machine, platform, system)
            for project in self._projects:
                surveys[project] = partial(self._survey_again, project.storage, platform, system)
        self._is_thorough |= with_folders
        facts, surveyed = gather_facts(
            system,
            platform,
            frontend or detect_frontend(system, current_shell(), platform),
            self.framework_notes,
            surveys,
            packages=packages,
            thorough=self._is_thorough,
            accelerate_config=accelerate_config,
        )
        for project in self._projects:
            project.storage = surveyed.get(project, project.storage)
        facts = facts._replace(
            storage=surveyed.get(_DISK, self._machine.storage if self._machine else MachineStorage())
        )
        if not packages and not accelerate_config:  # those are for one report alone
            self._machine = facts
        self.redraw()
        return self._with_trials(facts)

    def measure_disks(self, project: Project | None) -> None:
        """Reads only the free space again, which is cheap enough for every live reading, and redraws if it moved."""
        machine = self._machine or self.refresh()
        before = project.storage if project else machine.storage
        now = within(0.5, partial(measure_again, before, System()))
        if _free_space(now) == _free_space(before) or self._machine is not machine:  # a refresh came in between
            return
        if project and isinstance(now, ProjectStorage):
            project.storage = now
        else:
            self._machine = machine._replace(storage=now)
        self.redraw()

    def have_folders_changed(self, project: Project) -> bool:
        """Whether a folder has gone, become read-only or recovered since the last refresh. It is cheap too."""
        if self.store.current(project.storage).drive_fault or (self._look and not self._look.wait(0)):
            return False  # on a disk that hangs, threads would pile up
        self._look = Background(partial(has_other_trouble, project.storage))
        return self._look.wait(0.5) and self._look.result()

    def facts(self, project: Project | None, machine: Facts | None = None) -> Facts:
        """The latest facts, or those given, for one project or for the machine alone."""
        machine = machine or self._machine or self.refresh(with_folders=project is None)
        names = find_names(project)
        if project is None:
            return self._with_trials(machine._replace(names=names))
        storage = self.store.current(project.storage)
        facts = machine._replace(
            request=project.request,
            storage=storage._replace(hints=(*storage.hints, *project.attached_hints)),
            last_run=project.last_run,
            record_fault=project.record_fault,
            names=names._replace(env=names.env or ("env" if project.is_new else None), former=project.variable),
        )
        return self._with_trials(facts)

    def in_place_of(self, project: Project) -> Project:
        """The latest `setup()` of the same project, once no variable holds the result of this one."""
        is_in_use = project.is_new or find_names(project).env
        return project if is_in_use else self._latest_by_key.get(project.key, project)

    def facts_for(self, request: Request) -> Facts:
        """The latest facts, for a request that has no folders yet."""
        machine = self._machine or self.refresh(with_folders=False)
        return self._with_trials(machine._replace(request=request, storage=MachineStorage(), names=find_names()))

    def set_up(self, request: Request, announce: Say) -> Project:
        is_script = is_called_from("IPython.core.magics.execution", "run")  # `%run`, which is like `!python`
        notebooks = as_parent(self._notebooks_project.storage) if is_script and self._notebooks_project else None
        with self.working_directory.as_before_entering():
            storage = with_checkpoints(self.store.set_up(request, self.platform, announce, notebooks))
        notices = move_caches(request.cache, storage.paths) if request.cache else ()
        with suppress(OSError):
            storage = storage._replace(caches=within(1.5, lambda: default_caches(self.platform, System())))
        project = self.latest_project = Project(request, storage._replace(hints=(*storage.hints, *notices)))
        project.notices = (*storage.hints, *notices) if notebooks else notices
        if self.platform.input_folder and not storage.inherited:
            self._look_for_outputs(project)
        if not is_script:
            self._notebooks_project = self._latest_by_key[project.key] = project
        if request.chdir:
            self.working_directory.enter(storage.paths.project, is_on_drive=storage.drive is not None)
            self.refresh(with_folders=False)  # its files may hide a module
        self._projects.add(project)
        device_variables.apply(self.facts(project), self.framework_notes)
        if self._sampler and (folder := self._local_folder()):
            self._sampler.instruments.follow_disk(folder)
        self.owes_greeting = False
        if notebooks is None:  # a script is part of its notebook's run
            self._keep_record(project)
        with failing_alone("Offering the magic"):
            offer_the_magic()
        self.hooks.add("pre_run_cell", self._before_cell)
        self.hooks.add("post_run_cell", self._after_cell)
        self.redraw()
        return project

    def try_frameworks(self, facts: Facts, progress: Callable[[Sequence[str]], None]) -> Facts:
        """Runs the doctor's trials in child processes, and returns the facts with their outcomes."""
        from nbenv._doctor.trials import run_trials

        for trial in run_trials(facts, current_tpus, progress):
            has_failed_before = any(each.has_failed and each.framework == trial.framework for each in facts.trials)
            if not (trial.skipped and has_failed_before):
                self._trials[trial.framework] = trial, facts
        self.redraw()
        return self._with_trials(facts)

    def redraw(self) -> None:
        for panel in list(self.panels):
            with failing_alone("Drawing a panel"):  # which is no reason to fail what changed the state
                panel.redraw()

    def sampler(self) -> Sampler:
        from nbenv._record.sampling.instruments import discover
        from nbenv._record.sampling.sampler import Sampler

        with self._sampler_lock:  # the record's thread asks too
            if self._sampler is None:
                self._sampler = Sampler(
                    discover(device_variables.users_system(), self._local_folder()), self.framework_notes
                )
            return self._sampler

    def start_live(self, series: LiveSeries, interval: float) -> None:
        """Starts taking readings for a view that is on screen."""
        self._live.append(series)
        self.hooks.add("post_run_cell", self._after_cell)
        series.run(interval)
        series.sample()

    def stop_live(self, series: LiveSeries) -> None:
        self._live.remove(series)
        series.pause()

    def start_framework(self, request: Request) -> Started:
        from nbenv._doctor.device_requests import start_framework

        def read_again(request: Request) -> Facts:
            self.refresh(with_folders=False)
            return self.facts_for(request)

        return start_framework(self.facts_for(request), self.framework_notes, read_again)

    def flush(self, project: Project) -> None:
        with self.record.flushing() if project.storage.drive else nullcontext():
            self.registry.wait_for_saves()
            self.registry.save_what_failed()
            for run in self.registry.runs:
                run.let_go_of_files()
            self.store.flush(project.storage, self.platform)

    def restore_output(self, project: Project) -> None:
        """Brings in a project's earlier output on Kaggle, and then reads its folders and its runs again."""
        from nbenv._checkpoints.kaggle_output import bring_in_attached

        summary, is_new = bring_in_attached(project.storage.paths, self.platform)
        project.attached = ()
        if not is_new:
            say(summary)
            return
        last_run = self.record.read_again(project.storage, self.platform) if project.request.record else None
        project.last_run = last_run or project.last_run
        self.refresh()
        say(summary)
        if last_run:  # which the panel could not know of, and in a saved version cannot be redrawn with
            facts = self.facts(project)
            news = last_run_news(facts)
            for line in [f"Last run: {news}"] if news else [finding.message for finding in died(facts)]:
                say(line)

    def leave_to_parent(self) -> None:
        """Stops, in a forked process, the work that only the parent should do: its loops, journal and log copies."""
        self.registry.leave_to_parent()
        self.store.logs.leave_to_parent()
        self.record.leave_to_parent()

    def _survey_again(self, storage: ProjectStorage, platform: Platform, system: System) -> ProjectStorage:
        surveyed = self.store.survey_again(storage, platform, system)
        return with_checkpoints(surveyed) if surveyed else storage

    def _keep_record(self, project: Project) -> None:
        if project.request.record:
            project.last_run = self.record.open(self.facts(project), project.storage, project.attached_journals)
            project.record_fault = self.record.fault
        else:
            self.record.turn_off()

    def _look_for_outputs(self, project: Project) -> None:
        from nbenv._checkpoints.kaggle_output import find_outputs, was_brought_in

        def find() -> list[Output]:
            outputs = find_outputs(project.storage.paths, self.platform)
            return [] if any(was_brought_in(output, project.storage.paths) for output in outputs) else outputs

        with failing_alone("Looking for an earlier output"):
            project.attached = within(2.0, find)
        project.notices += project.attached_hints

    def _refresh_latest_project(self) -> Facts:
        self.refresh()
        return self.facts(self.latest_project)

    def _local_folder(self) -> Path | None:
        """A folder on the disk that the latest project fills."""
        disks = self.latest_project.storage.disks if self.latest_project else ()
        return Path(disks[0].path) if disks else None

    def _with_trials(self, facts: Facts) -> Facts:
        trials = [trial for trial, then in self._trials.values() if _still_holds(trial, then, facts)]
        return facts._replace(trials=tuple(trials))

    def _before_cell(self, info: Any) -> None:
        self.store.logs.before_cell()
        if self.latest_project and " " in str(self.latest_project.storage.paths.project):
            warn_of_split_paths(self.latest_project.storage, info.raw_cell)

    def _after_cell(self, result: object) -> None:
        self.store.logs.after_cell()
        for project in [project for project in self._projects if project.is_new]:
            names = find_names(project)
            project.is_new, project.variable = False, names.env
            if names != Names() or len(self._projects) > 1:  # an earlier panel may now stand for this one
                self.redraw()
        # Colab may not deliver a thread's updates while the kernel is idle.
        if self._live and detect_frontend(System(), current_shell(), self.platform) is COLAB:
            for series in self._live:
                if series.is_running:
                    series.sample()


def _free_space(storage: MachineStorage | ProjectStorage) -> list[str]:
    """The disks' free space as it is shown. A change too small to show is not worth a redraw."""
    return [size(disk.free) for disk in (*storage.disks, *(cache.disk for cache in storage.caches)) if disk]


def _still_holds(trial: Trial, then: Facts, now: Facts) -> bool:
    """Whether the outcome of one of the doctor's trials is still true.

    A failure stands until what it imported changes. Any other outcome also depends on the devices it was offered.
    """
    if now.software.complete and _imported_by(trial, then) != _imported_by(trial, now):
        return False
    return trial.has_failed or _on_offer(then) == _on_offer(now)


def _imported_by(trial: Trial, facts: Facts) -> object:
    """The trial's package, and the user's files that are there to be imported in place of it or of what it needs."""
    on_disk = (each for each in facts.software.shadows if each.spare_path)
    files = [each.path for each in on_disk if each.module == trial.framework or each.path in trial.words]
    return facts.software.builds.get(trial.framework), files


def _on_offer(facts: Facts) -> object:
    chips = [(chip.vendor, chip.index, chip.visible, chip.holder_pid) for chip in facts.hardware.accelerators]
    return chips, facts.environ, facts.request.accelerator == "cpu"


_session = Session()


def current_session() -> Session:
    return _session


def current_registry() -> Registry:
    if number := rank_of_this_thread():
        if number not in _session.registries_of_threads:
            _session.registries_of_threads[number] = Registry(_session.store, _session.record, _session.hooks)
        return _session.registries_of_threads[number]
    return _session.registry


def _after_fork() -> None:
    """Gives a forked process a Session of its own. Nothing else in nbenv watches for a fork."""
    global _session
    _session.leave_to_parent()
    _session = Session(forked_from=_session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
