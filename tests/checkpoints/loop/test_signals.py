"""Stop and preemption lose nothing."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest

from nbenv._checkpoints.loop import signals
from tests.rig import needs

pytestmark = pytest.mark.filterwarnings("error:nbenv")


@pytest.fixture(autouse=True)
def handlers_are_put_back():
    needs.posix()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after[signal.SIGINT] is signal.default_int_handler
    assert after[signal.SIGTERM] == before[signal.SIGTERM]


def run(env, in_iteration):
    checkpoints = env.checkpoints({"done": (done := [])})
    for number in checkpoints.loop(range(5)):
        in_iteration(number)
        done.append(number)


def saved(env):
    env.checkpoints({"done": (done := [])}).restore()
    return done


def test_stop_finishes_the_iteration_and_saves(env, said):
    with pytest.raises(KeyboardInterrupt):
        run(env, lambda number: number == 2 and signal.raise_signal(signal.SIGINT))
    words = said()
    assert saved(env) == [0, 1, 2]
    assert "Press Stop again" in words
    assert "Saved. A rerun goes on at number 4 of 5." in words


@pytest.mark.parametrize("how", ["twice", "a long iteration", "an iteration that turns out long"])
def test_stop_at_once_saves_nothing(env, monkeypatch, how):
    def in_iteration(number):
        if number == 2:
            signal.raise_signal(signal.SIGINT)
            time.sleep(60) if "turns" in how else how == "twice" and signal.raise_signal(signal.SIGINT)

    if how != "twice":
        monkeypatch.setattr(signals, "_SHORT_ITERATION", 0.5 if "turns" in how else 0)
    with pytest.raises(KeyboardInterrupt):
        run(env, in_iteration)
    assert saved(env) == []


def test_an_iteration_whose_program_the_signal_may_have_ended_is_not_saved(env):
    def in_iteration(number):
        subprocess.run(["true"], check=True)
        if number == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(env, in_iteration)
    assert saved(env) == []


def test_a_signal_is_not_held_for_a_loop_that_was_left_with_its_iterator_kept(env):
    kept = enumerate(env.loop(range(5)))
    for _ in kept:
        break
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    del kept


def test_the_users_handler_is_called_after_the_save_and_the_run_goes_on(env):
    def handler(number, frame):
        seen.append(os.listdir(env.paths.model))

    seen = []
    signal.signal(signal.SIGUSR1, handler)
    run(env, lambda number: number in (1, 2) and signal.raise_signal(signal.SIGUSR1))
    assert [sorted(names)[-1] for names in seen] == ["checkpoint-2", "checkpoint-3"]
    assert saved(env) == [0, 1, 2, 3, 4]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_stop_does_not_keep_another_signal_back(env):
    seen = []
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    with pytest.raises(KeyboardInterrupt):
        run(env, lambda number: [signal.raise_signal(each) for each in (signal.SIGUSR1, signal.SIGINT)])
    assert seen == [signal.SIGUSR1]
    assert saved(env) == [0]


def test_an_iteration_is_saved_when_the_signal_has_also_ended_what_gives_the_items(env):
    class Remote:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 2:
                raise ConnectionResetError
            return index

    signal.signal(signal.SIGUSR1, lambda number, frame: None)
    with pytest.raises(ConnectionResetError):
        for number in env.checkpoints({"done": (done := [])}).loop(Remote()):
            done.append(number)
            if number == 1:
                signal.raise_signal(signal.SIGUSR1)
    assert saved(env) == [0, 1]


def test_a_signal_is_not_lost_when_its_iteration_is_left_and_a_handler_set_meanwhile_stays(env):
    seen = []
    signal.signal(signal.SIGUSR1, lambda number, frame: seen.append("old"))
    for _ in env.checkpoints({"a": []}).loop(range(5)):
        signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda number, frame: seen.append("new"))
        break
    deadline = time.monotonic() + 30
    while not seen and time.monotonic() < deadline:
        time.sleep(0.01)
    assert seen == ["new"]
    assert env.checkpoints().latest().step == 1


@pytest.mark.spawns
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_an_iteration_forks_can_be_ended(env):
    context = multiprocessing.get_context("fork")
    for _ in env.checkpoints({"a": []}).loop([0]):
        started = context.Event()
        child = context.Process(target=lambda started=started: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.full
def test_a_signal_to_every_process_of_a_job(machine):
    needs.module("torch")
    outcomes = machine.run("""
        import signal, subprocess, time, torch
        env, outcomes = nbenv.setup(show=False, record=False), []
        for name in ("TERM", "USR1", "INT"):
            if not (pid := os.fork()):
                os.setpgid(0, 0)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                checkpoints = env.checkpoints({"done": (done := [])}, folder=name)
                try:
                    for batch in checkpoints.loop(torch.utils.data.DataLoader(range(99), num_workers=2)):
                        if batch == 3:
                            os.killpg(0, getattr(signal, f"SIG{name}"))
                            time.sleep(0.3)  # in which torch would notice a dead worker
                        done.append(batch.item())
                except KeyboardInterrupt:
                    os._exit(3)
                finally:
                    os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            env.checkpoints({"done": (done := [])}, folder=name).restore()
            outcomes.append([status, done])
        tell(outcomes)
    """)
    assert outcomes == [[status, [0, 1, 2, 3]] for status in (-signal.SIGTERM, -signal.SIGUSR1, 3)]


def test_stop_in_a_notebook_and_then_the_same_cell_again(either_stack):
    kernel, waiting = either_stack.kernel(), either_stack.cwd / "waiting"
    kernel.run(
        "import nbenv, os, time; env = nbenv.setup('p'); done = []; checkpoints = env.checkpoints({'done': done})"
    )
    cell = """
for number in checkpoints.loop(range(6), name="<b>"):
    if number == 3 and not os.path.exists("waiting"):
        open("waiting", "w").close()
        while not nbenv._session.current_registry().runs[0]._signals.held: time.sleep(0.01)
    done.append(number)
"""
    request = kernel.start(cell, stop_on_error=False)
    kernel.wait_until(waiting.exists)
    kernel.manager.interrupt_kernel()
    stopped = kernel.finish(request)
    assert stopped.error.startswith("KeyboardInterrupt")
    assert "signals.py" not in stopped.traceback
    again = kernel.run(cell)
    assert "Resumed at number 5 of 6" in again.stdout
    assert again.stderr == ""
    assert kernel.value("done") == list(range(6))
    assert "&lt;b&gt; 6/6" in again.html
    assert "saved at step 6" in again.text
    assert again.widgets == []
    assert "Nothing is left to do" in kernel.run(cell, cell_id="first").stdout
    assert "Starting afresh" in kernel.run(cell, cell_id="second").stdout
    kernel.run("kept = enumerate(env.loop(range(9)))\nfor _ in kept: break")
    assert kernel.value("str(__import__('signal').getsignal(10))") in ("0", "Handlers.SIG_DFL")
    assert "has been closed" in kernel.attempt("next(kept)").error


@pytest.mark.full
def test_trainers_callback(machine):
    needs.module("transformers")
    told = machine.as_colab().run("""
        import signal, traceback, torch, torch._dynamo
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments, set_seed
        from google.colab import drive
        drive.start_daemon("/content/drive")
        def train(name, every=None, at_step_3=lambda: None):
            env = nbenv.setup(name, show=False)
            torch.set_num_threads(1); set_seed(0)
            config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
            data = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(20, (20, 6))]
            class Third(TrainerCallback):
                def on_step_begin(self, arguments, state, *others, **options):
                    with open(env.paths.logs / "log", "a") as log: log.write(str(state.global_step))
                    state.global_step == 2 and at_step_3()
            arguments = TrainingArguments(env.paths.model, max_steps=5, per_device_train_batch_size=4, save_strategy="no", report_to="none", disable_tqdm=True, use_cpu=True)
            checkpoints = env.checkpoints()
            trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=data, callbacks=[Third, checkpoints.callback(every)])
            trainer.train(resume_from_checkpoint=checkpoints.latest())
            return [each.step for each in checkpoints.all()], [value.tolist() for value in trainer.model.state_dict().values()]
        def preempted(work):
            if not (pid := os.fork()):
                try: work()
                finally: traceback.print_exc(); os._exit(1)
            return os.waitpid(pid, 0)[1]
        def term(): os.kill(os.getpid(), signal.SIGTERM)
        statuses = [preempted(lambda: train("broken", at_step_3=term))]
        statuses.append(preempted(lambda: (error_of(lambda: train("failed", at_step_3=lambda: 1 / 0)), term())))
        logs = [path.read_text() for path in Path("/content/drive/MyDrive/Colab Notebooks/broken").glob("logs/*/log")]
        tell([statuses, logs, train("broken"), train("unbroken", every=0), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL])
    """)
    statuses, logs, (resumed_steps, resumed), (unbroken_steps, unbroken), is_put_back = told
    assert (statuses, logs, resumed_steps, unbroken_steps) == ([15, 15], ["012"], [3, 5], [1, 2, 3, 4, 5])
    assert resumed == unbroken
    assert is_put_back
    assert "save_total_limit=3" in machine.last.stderr


@pytest.mark.full
def test_without_room_in_ram_the_loop_waits_for_its_save(env, torch, monkeypatch, said):
    def written_by_the_next_iteration(free, folder):
        monkeypatch.setattr("nbenv._machine.hardware.ram.free_ram", lambda system: free)
        monkeypatch.setattr("nbenv._checkpoints.registry.Registry.save_in_background", lambda registry, write: None)
        checkpoints = env.checkpoints({"weights": torch.ones(1 << 20)}, folder=folder)
        for number in checkpoints.loop(range(2), every=0):
            if number:
                return checkpoints.latest() is not None
        return None

    assert not written_by_the_next_iteration(2 << 30, "roomy")
    assert "too little free RAM" not in said()
    assert written_by_the_next_iteration((1 << 30) + (7 << 20), "tight")
    assert "too little free RAM" in said()
