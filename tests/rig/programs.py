"""Runs small programs with and without nbenv, each in a process of its own, and kills them from outside their code.

A program has `env`, prints "tick" wherever it may be killed, and leaves a variable `result`. One server has paid for
the imports, and forks for each run.
"""

import io
import json
import linecache
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
import types
import warnings
from pathlib import Path
from typing import NamedTuple

REPO = Path(__file__).resolve().parents[2]


class Outcome(NamedTuple):
    result: str | None  # as repr() gives it. None if the program was killed, or raised
    error: str
    ticks: int
    said: str  # by nbenv, warnings included


class Programs:
    def __init__(self, folder, imports="", python=sys.executable, **others):
        """`others` are further environment variables."""
        self._folder, self._count = folder, 0
        variables = {"PYTHONPATH": os.pathsep.join([str(REPO), os.environ.get("PYTHONPATH", "")]), "HOME": str(folder)}
        variables |= {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax", "HF_HUB_OFFLINE": "1"}
        variables |= {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        self._server = subprocess.Popen(
            [python, __file__, imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **variables, **others},
        )

    def close(self):
        self._server.communicate()

    def new_folder(self):
        self._count += 1
        (folder := self._folder / str(self._count)).mkdir()
        return folder

    def run(self, code, folder=None, *, kill=None, is_plain=False, every=0, before=""):
        """`kill` is the tick at which SIGKILL comes. `before` runs first, where the program's loops cannot see it."""
        if folder:  # a fork begins so soon that the last run's files would seem to be its own, as file times are coarse
            time.sleep(0.025)
        folder = str(folder or self.new_folder())
        request = [textwrap.dedent(code), folder, kill, is_plain, every, textwrap.dedent(before)]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return Outcome(*json.loads(self._server.stdout.readline()))

    def require_exact(self, code, *kill_lists, most_redone=1, **options):
        """For each list of ticks: kills a run at each, and compares its end, and one more run, with the plain program.

        `most_redone` is how many ticks each kill may cost. Returns the outcome of the last run that did any work.
        """
        plain = self.run(code, is_plain=True, **options)
        assert plain.result is not None, plain.error
        for kills in kill_lists or [[tick] for tick in range(1, plain.ticks + 1)]:
            folder, ticks = self.new_folder(), 0
            for kill in kills:
                killed = self.run(code, folder, kill=kill, **options)
                assert not killed.error, f"before the kill at {kill} of {kills}: {killed.error}"
                ticks += killed.ticks
            resumed, again = self.run(code, folder, **options), self.run(code, folder, **options)
            assert (resumed.error, resumed.result) == ("", plain.result), f"after kills at {kills}: {resumed.error}"
            assert (again.error, again.result) == ("", plain.result), (
                f"once more, after kills at {kills}: {again.error}"
            )
            if most_redone is not None:
                assert ticks + resumed.ticks <= plain.ticks + most_redone * len(kills), f"after kills at {kills}"
                assert again.ticks == 0
            assert "Warning" not in resumed.said + again.said, resumed.said + again.said
        return resumed

    def require_the_edited_result(self, code, edited, reason):
        """Runs a program to its end, and then an edited one. Without a `reason` for a new run, two ticks are left."""
        self.run(code, folder := self.new_folder())
        outcome = self.run(edited, folder)
        assert (outcome.error, outcome.result) == ("", self.run(edited, is_plain=True).result)
        assert reason in outcome.said.partition("A new run, since ")[2] if reason else outcome.ticks == 2, outcome.said


class Bare:
    """Takes the place of `env` for the plain program."""

    def loop(self, iterable, **options):
        return iterable

    def checkpoints(self, *arguments, **options):
        return self

    def latest(self):
        return None

    def callback(self, every=None):
        if "transformers.trainer" in sys.modules:
            return sys.modules["transformers"].TrainerCallback()
        return (
            sys.modules["keras"].callbacks.Callback() if "keras" in sys.modules else sys.modules["lightning"].Callback()
        )

    def score(self, metric):
        pass


def run_here(writer, code, folder, kill, is_plain, every, before):
    import nbenv
    from nbenv._checkpoints.loop import loop

    def end(result=None, error=""):
        os.write(writer, json.dumps([result, error, sys.stdout.ticks, sys.stderr.getvalue()]).encode())
        os.killpg(0, signal.SIGKILL)

    class Output(io.StringIO):
        ticks = 0

        def write(self, text):
            self.ticks += text == "tick"
            if text == "tick" and self.ticks == kill:
                nbenv._session.current_registry().finish_save()
                end()

    os.setpgid(0, 0)
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.fsync = lambda descriptor: None
    sys.stdout, sys.stderr = Output(), io.StringIO()
    warnings.filterwarnings("ignore", "^(?!nbenv)")
    read_every = loop.read_every
    loop.read_every = lambda given: read_every(every if given is None else given)
    runner, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")  # noqa: F841
    cell = vars(sys.modules["__main__"])
    try:
        exec(before, {})
        cell["env"] = Bare() if is_plain else nbenv.setup("p", show=False, record=False)
        linecache.cache["<cell>"] = (len(code), None, code.splitlines(keepends=True), "<cell>")  # as IPython does
        exec(compile(code, "<cell>", "exec"), cell)
        end(repr(cell["result"]))
    except nbenv.NbenvError as error:
        end(error=f"NbenvError: {error}")
    except BaseException:
        end(error=traceback.format_exc())


def serve():
    sys.path.remove(str(Path(__file__).parent))
    exec(f"import nbenv._checkpoints.checkpoints, tqdm; {sys.argv[1]}", {})
    for line in sys.stdin:
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            run_here(writer, *json.loads(line))
        os.close(writer)
        with os.fdopen(reader) as answer:
            text = answer.read()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(text or json.dumps([None, f"it ended with {status}", 0, ""]), flush=True)


if __name__ == "__main__":
    serve()
