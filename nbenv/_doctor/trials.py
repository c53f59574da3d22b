"""The doctor: tries each framework in a child process, where a crash or a hang costs nothing."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from nbenv._base.errors import explain
from nbenv._doctor.evidence import telling_lines, with_clues
from nbenv._machine.devices import device_variables
from nbenv._machine.facts import Build, Facts, Trial
from nbenv._machine.frameworks import TENSORFLOW, TPU_TAKERS, to_be_tried
from nbenv._machine.report_records import Accelerator
from nbenv._machine.software.requirements import TORCH_DOMAINS

SECONDS = 120.0  # a first import from a cluster's network disk can take over a minute
# nbenv is imported before the user's folders are on the path, so that a stray file breaks only the framework.
_BOOTSTRAP = (
    "import sys; home, path = sys.argv[1:3]; sys.path[:] = [*filter(None, sys.path), home]; import json; "
    "from nbenv._doctor.trial_child import main; sys.path[:] = json.loads(path); main(*sys.argv[3:])"
)

Progress = Callable[[Sequence[str]], None]


def run_trials(facts: Facts, current_tpus: Callable[[], Sequence[Accelerator]], progress: Progress) -> list[Trial]:
    """Tries each installed framework in a child process.

    `progress` is told which frameworks are still to finish, each time that changes.
    """
    seen = {trial.framework for trial in facts.running if trial.framework in facts.started}
    has_tpu = facts.request.accelerator != "cpu" and any(chip.type == "tpu" for chip in facts.hardware.accelerators)
    # One that holds the TPU in this process has shown that it works, and a child could not have the chip.
    waiting = [name for name in to_be_tried(facts) if not (has_tpu and name in seen and name in TPU_TAKERS)]
    trials: list[Trial] = []
    if TENSORFLOW in waiting and any(chip.type == "tpu" for chip in facts.hardware.accelerators):
        waiting.remove(TENSORFLOW)
        trials.append(Trial(TENSORFLOW, skipped="importing it could take the TPU"))
    children: list[_Child] = []
    reported = None
    with tempfile.TemporaryDirectory(prefix="nbenv-") as folder, ExitStack() as stack:
        while waiting or children:
            for name in list(waiting):
                takes_tpu = has_tpu and name in TPU_TAKERS
                if takes_tpu and any(child.name in TPU_TAKERS for child in children):
                    continue
                waiting.remove(name)
                if takes_tpu and (reason := _why_not_the_tpu(current_tpus(), facts)):
                    trials.append(Trial(name, skipped=reason))
                    continue
                try:
                    children.append(_Child(name, facts, has_tpu, Path(folder), stack))
                except OSError as error:
                    trials.append(Trial(name, skipped=f"no child process could be started ({explain(error)})"))
            unfinished = [*(child.name for child in children), *waiting]
            if unfinished and unfinished != reported:
                progress(reported := unfinished)
            time.sleep(0.05)
            for child in list(children):
                if trial := child.poll():
                    children.remove(child)
                    trials.append(trial)
    return trials


def _why_not_the_tpu(tpus: Sequence[Accelerator], facts: Facts) -> str | None:
    holder = next((chip.holder_pid for chip in tpus if chip.holder_pid), None)
    if holder or not facts.started.isdisjoint(TPU_TAKERS):
        return f"the TPU is in use by {'this process' if holder in (None, facts.pid) else f'process {holder}'}"
    if any((chip.hosts or 1) > 1 for chip in tpus):
        return "this TPU has several hosts, which must all start together"
    return None if tpus else "it is not known whether the TPU is free"


class _Child:
    """The process that tries one framework."""

    def __init__(self, name: str, facts: Facts, has_tpu: bool, folder: Path, stack: ExitStack) -> None:
        self.name, self.folder, self.has_ended = name, folder, False
        self.facts = facts._replace(trials=())
        self.build = facts.software.builds.get(name, Build())
        self.deadline = time.monotonic() + SECONDS
        # Some add-ons start torch_xla as they are imported, which would take the chip from another trial.
        self.companions = [each for each in self.build.companions if not has_tpu or each.name in TORCH_DOMAINS]
        variables = device_variables.wanted_variables(_with_framework(facts, name))
        wanted = {**device_variables.users_environ(), **variables}
        environ = {variable: value for variable, value in wanted.items() if value is not None}
        environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", PYTHONDONTWRITEBYTECODE="1")
        if name == TENSORFLOW:  # JAX's plugin reads these too
            environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", TF_CPP_MIN_LOG_LEVEL="0")
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        accelerator = "cpu" if facts.request.accelerator == "cpu" else "auto"
        arguments = [str(Path(__file__).parents[2]), path, name, accelerator, str(has_tpu), str(folder)]
        arguments += [str(os.getpid()), *(f"{each.name}={each.module}" for each in self.companions)]
        with (folder / f"{name}.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=environ,
                start_new_session=True,
            )
        stack.callback(self.end)

    def poll(self) -> Trial | None:
        status = self.process.poll()
        if status is None and time.monotonic() < self.deadline:
            return None
        self.end()
        trial = self._outcome(self.name, status)
        has_fallen_back = trial.backend == "cpu" and self.build.backends != {"cpu"}
        if trial.error or has_fallen_back:
            trial = with_clues(trial)
        reached = [each.name for each in self.companions if (self.folder / f"{each.name}.log").exists()]
        imports = (self._outcome(name, status) for name in reached)
        return trial._replace(
            broken_companions=tuple(with_clues(each) for each in imports if each.error), ran_under=self.facts
        )

    def _outcome(self, name: str, status: int | None) -> Trial:
        logged = telling_lines(_end_of(self.folder / f"{name}.log"))
        try:
            fields = json.loads((self.folder / f"{name}.json").read_text())
        except (OSError, ValueError):
            return Trial(name, error=_ending(status), output=logged)
        fields.update({field: tuple(value) for field, value in fields.items() if isinstance(value, list)})
        trial = Trial(**fields)
        return trial._replace(output=tuple(dict.fromkeys((*logged, *trial.output))))

    def end(self) -> None:
        """Ends the child and whatever it started."""
        if self.has_ended:
            return
        self.has_ended = True
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver outlives even SIGKILL
            self.process.wait(5)


def _ending(status: int | None) -> str:
    if status is None:
        return f"it hung: no result in {SECONDS:g} s"
    if status < 0:
        return f"it was killed by {next((s.name for s in signal.Signals if s == -status), f'signal {-status}')}"
    # Windows reports a crash as a status, which is known by its hexadecimal form.
    return f"it crashed with 0x{status:X}" if status >= 0xC0000000 else f"it exited with status {status}"


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        return file.read().decode(errors="replace")


def _with_framework(facts: Facts, name: str) -> Facts:
    """Asks for one framework, so that its child gets the variables that it needs."""
    return facts._replace(request=facts.request._replace(framework=TPU_TAKERS.get(name, name)))
