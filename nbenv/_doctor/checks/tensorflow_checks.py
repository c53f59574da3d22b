"""TensorFlow, which nbenv does not set up, but does not call healthy unseen either."""

from __future__ import annotations

from collections.abc import Iterator

from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding, build_of, wanted_chips
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import TENSORFLOW


def unfit_or_untried(facts: Facts) -> Iterator[Finding]:
    gpus, tensorflow = wanted_chips(facts, "gpu"), facts.software.tensorflow
    if tensorflow is None or not gpus:
        return
    title, gpu = f"{tensorflow.name} {tensorflow.version}", gpus[0]
    if gpu.vendor == "nvidia" and build_of(facts, TENSORFLOW).backends == {"cpu"}:
        message = f"{title} is built for the CPU only, so it cannot use the {gpu.name or 'GPU'}."
        if facts.on_windows:
            yield Finding("cpu-only-build", "info", message, "Run it under WSL 2, where it can.", TENSORFLOW)
        else:
            run = advice.run_install(facts, "tensorflow[and-cuda]", removing=[tensorflow.name])
            yield Finding("cpu-only-build", "warning", message, advice.sentence(run), TENSORFLOW)
    elif not any(trial.framework == TENSORFLOW for trial in facts.trials):
        message = f"Whether {title} can use the {gpu.name or 'GPU'} has not been checked."
        yield Finding("probe-failed", "info", message, advice.try_it(facts), TENSORFLOW, explains=False)


CHECKS = (Check(unfit_or_untried, ("cpu-only-build", "probe-failed")),)
