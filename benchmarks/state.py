"""Times the saving and restoring of a state against the libraries' own ways, and sizes a LoRA checkpoint.

python -m benchmarks.state [lora] [small_arrays] [large_model]
"""

import statistics
import sys

from benchmarks.common import new_machine, print_hardware, verdict

TIMING = """
    import time
    def seconds(call):
        os.sync()
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    def rounds(count, *calls):
        '''Returns each call's times. They take turns, in an order that changes.'''
        times = [[] for _ in calls]
        for number in range(count):
            for index in range(len(calls))[:: -1 if number % 2 else 1]:
                times[index].append(seconds(calls[index]))
        return times
    env = nbenv.setup(show=False, record=False)
"""

LORA = """
    import itertools, peft, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    model = peft.get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), peft.LoraConfig(r=8, fan_in_fan_out=True))
    arguments = TrainingArguments(env.paths.data, max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])
    trainer.train()
    state = {"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    checkpoints, steps = env.checkpoints(state, trainable_only=True), itertools.count(1)
    times = rounds(9, lambda: checkpoints.save(next(steps)), lambda: trainer._save_checkpoint(model, None))
    whole = env.checkpoints(state, folder="whole").save(1)
    folders = checkpoints.latest().path, env.paths.data / "checkpoint-1", whole.path
    tell([times, [sum(file.stat().st_size for file in folder.rglob("*")) for folder in folders]])
"""

SMALL_ARRAYS = """
    import itertools, numpy
    arrays, steps = [numpy.full(4, float(number)) for number in range(100_000)], itertools.count(1)
    many, few = (env.checkpoints({"buffer": arrays[:count]}, folder=str(count)) for count in (100_000, 10_000))
    savez = lambda: numpy.savez(env.paths.data / "arrays.npz", *arrays)
    tell(rounds(5, lambda: many.save(next(steps)), lambda: few.save(next(steps)), savez))
"""

LARGE_MODEL = """
    import torch
    model = torch.nn.ParameterList(torch.randn(2_500_000) for _ in range(50))
    checkpoints, file = env.checkpoints({"model": model}), env.paths.data / "model.pt"
"""

STALL = """
    from nbenv._checkpoints.state.state import State
    def by_hand():
        torch.save(model.state_dict(), file)
        with open(file, "rb") as written:
            os.fsync(written.fileno())
    state = State({"model": model})
    checkpoints.save(1)
    tell(rounds(9, lambda: state.snapshot().detach(), by_hand))
"""

RESTORE = """
    import resource
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    before = peak()
    assert checkpoints.restore() == 1
    growth = peak() - before
    tell([rounds(15, checkpoints.restore, lambda: model.load_state_dict(torch.load(file))), growth])
"""


def lora() -> None:
    with new_machine() as machine:
        times, (ours, theirs, whole) = machine.run(TIMING + LORA)
    save, trainers = map(statistics.median, times)
    print(f"LoRA: {ours / 1e6:.2f} MB in {save:.3f} s, and Trainer's {theirs / 1e6:.2f} MB in {trainers:.3f} s")
    print(f"Without trainable_only: {whole / 1e6:.0f} MB")
    verdict("The size of a LoRA checkpoint against Trainer's", ours / theirs, " x", at_most=1.2)


def small_arrays() -> None:
    with new_machine() as machine:
        many, few, savez = map(statistics.median, machine.run(TIMING + SMALL_ARRAYS))
    print(f"\n100,000 small arrays: save() takes {many:.2f} s, and numpy.savez {savez:.2f} s. 10,000 take {few:.2f} s")
    verdict("save() against numpy.savez", many / savez, " x", at_most=3)
    verdict("The time for each array, of 100,000 against 10,000", many / few / 10, " x", at_most=1.5)


def large_model() -> None:
    with new_machine() as machine:
        stalls, saves = machine.run(TIMING + LARGE_MODEL + STALL)
        times, growth = machine.run(TIMING + LARGE_MODEL + RESTORE)  # a new process, whose peak is still the model
    stall, save, ours, theirs = map(statistics.median, (stalls, saves, *times))
    print(f"\n500 MB: restore() takes {ours:.2f} s, and torch.load with load_state_dict {theirs:.2f} s")
    verdict("restore(), with its checksums, against those", ours / theirs, " x", at_most=1.3)
    verdict("Rise of peak RAM, in copies of the state", growth / 500e6, " x", at_most=1.05)
    print(f"The copy to RAM takes {stall:.3f} s ({stalls[0]:.2f} s at first), and torch.save with fsync {save:.2f} s")
    verdict("The copy against torch.save with fsync", stall / save, " x", at_most=0.25)


if __name__ == "__main__":
    print_hardware()
    for part in (lora, small_arrays, large_model):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
