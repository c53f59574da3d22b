"""A configuration of accelerate's that was written for another machine, or that its launcher cannot read."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nbenv._base.versions import release
from nbenv._base.words import plural
from nbenv._doctor.finding import Check, Finding
from nbenv._machine.facts import Facts
from nbenv._machine.report_records import Accelerator, Severity

_ONE_PROCESS_A_GPU = ("MULTI_GPU", "MULTI_XPU", "FSDP", "DEEPSPEED", "MEGATRON_LM")
_OLDEST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}

Misfit = tuple[str, str, str]  # a key, what is wrong with its value, and the settings that fit


def misconfigured(facts: Facts) -> Iterator[Finding]:
    accelerate = facts.software.accelerate
    config = accelerate.config
    if not config or not _has_chips(facts) or config.get("use_cpu") or facts.request.accelerator == "cpu":
        return
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        return
    is_installed = accelerate.executable or facts.software.packages.get("accelerate")
    for key, fault, fitting in _misfits(facts, config):
        is_only_slow = (key, config[key]) == ("mixed_precision", "bf16")
        severity: Severity = "warning" if is_installed and not is_only_slow else "info"
        message = f"accelerate's configuration has `{key}: {config[key]!r}`, {fault}."
        yield Finding("accelerate-config", severity, message, f"Set {fitting} in {accelerate.config_file}.")


def _has_chips(facts: Facts) -> bool:
    """Whether this machine has accelerators to judge the configuration by.

    A cluster's login node has none, and shares the file with the nodes that it is written for.
    """
    return bool(facts.hardware.accelerators or facts.platform.accelerator_menu)


def _misfits(facts: Facts, config: Mapping[str, Any]) -> Iterator[Misfit]:
    chips, kind = facts.hardware.accelerators, str(config.get("distributed_type")).upper()
    every_gpu = [chip for chip in chips if chip.type == "gpu"]
    gpus = [gpu for gpu in every_gpu if gpu.visible is not False]
    if kind in ("XLA", "TPU") and not any(chip.type == "tpu" for chip in chips):
        yield "distributed_type", "but this machine has no TPU", _for_gpus(len(gpus))
        return
    if kind in _ONE_PROCESS_A_GPU and not every_gpu:
        has_tpu = any(chip.type == "tpu" for chip in chips)
        yield "distributed_type", "but this machine has no GPU", "`distributed_type: XLA`" if has_tpu else _for_gpus(0)
        return
    if not every_gpu or any(gpu.partitions for gpu in every_gpu):
        return
    ids = config.get("gpu_ids")
    if ids not in (None, "all"):  # the launcher puts it in place of the mask
        numbers = [int(number) for number in re.findall(r"\b[0-9]{1,4}\b", str(ids))]
        if not isinstance(ids, str) or not re.search("GPU-|MIG-", ids):
            gpus = [gpu for gpu in every_gpu if gpu.index in numbers] or gpus
            yield from _wrong_ids(ids, numbers, gpus)
    if kind in _ONE_PROCESS_A_GPU:
        yield from _too_many(config, kind, len(gpus))
    precision = config.get("mixed_precision")
    if precision in ("bf16", "fp8"):
        for gpu in gpus[:1]:
            if () < release(gpu.compute_capability) < _OLDEST_CAPABILITY[str(precision)]:
                fitting = "bf16" if release(gpu.compute_capability) >= _OLDEST_CAPABILITY["bf16"] else "fp16"
                yield (
                    "mixed_precision",
                    f"for which the {gpu.name or 'GPU'} has no hardware",
                    f"`mixed_precision: {fitting}`",
                )


def _wrong_ids(ids: object, numbers: list[int], gpus: list[Accelerator]) -> Iterator[Misfit]:
    there = [gpu.index for gpu in gpus]
    kept = [number for number in dict.fromkeys(numbers) if number in there]
    fitting = f"`gpu_ids: '{','.join(map(str, kept))}'`" if kept else "`gpu_ids: all`"
    if not isinstance(ids, str) or not re.fullmatch(r" *[0-9]+( *, *[0-9]+)* *,?", ids):
        yield "gpu_ids", "but that must be numbers with commas between them, in quotes and without brackets", fitting
    elif kept != numbers:
        yield "gpu_ids", "which names a GPU twice, or one that this machine does not have", fitting


def _too_many(config: Mapping[str, Any], kind: str, gpus: int) -> Iterator[Misfit]:
    processes, machines = config.get("num_processes"), config.get("num_machines") or 1
    if isinstance(processes, int) and isinstance(machines, int) and gpus and processes // machines > gpus:
        is_plain = kind.startswith("MULTI_") and machines == 1
        fitting = _for_gpus(1) if is_plain and gpus == 1 else f"`num_processes: {gpus * machines}`"
        yield (
            "num_processes",
            f"but each process needs a GPU of its own, and it has {plural(gpus, 'GPU')} here",
            fitting,
        )


def _for_gpus(count: int) -> str:
    if count > 1:
        return f"`num_processes: {count}` and `distributed_type: MULTI_GPU`"
    return "`num_processes: 1` and `distributed_type: 'NO'`"


def _could_be_judged(facts: Facts) -> bool:
    return _has_chips(facts) and facts.request.accelerator != "cpu"


CHECKS = (Check(misconfigured, ("accelerate-config",), can_pass=_could_be_judged),)
