"""Forks a process that saves checkpoints, kills it at a random moment, and looks at what is left. Many times over."""

_SCRIPT = """
    import random, signal, time, traceback, warnings
    import ctypes, psutil  # once, instead of in each fork
    if ON_DRIVE:
        from google.colab import drive
        # A kill does not empty the kernel's caches, so they only make each round quicker.
        os.mkdir(cloud := os.environ["FAKE_COLAB"] + "/cloud")
        assert os.system(f"mount -t tmpfs none {cloud}") == 0
        drive.start_daemon("/content/drive", "-o", "attr_timeout=60,entry_timeout=60")
        # Like the real Drive, presumably, it then cannot swap two folders in one step.
        __import__("importlib").import_module("nbenv._project.saving.swap")._exchange = lambda *paths: False
    env = nbenv.setup("kills", show=False, record=False)
    assert env.paths.model.is_relative_to("/content/drive") == ON_DRIVE
    warnings.simplefilter("error")  # so passing over a checkpoint counts as damage

    def content(step):
        return [step] * 1000

    def train(saves):
        if pid := os.fork():
            return pid
        try:
            sys.stdout, step = open(os.devnull, "w"), last
            for _ in range(saves):
                step += random.Random().random() < 0.7  # at times the same step is saved again
                weights[:] = content(step)
                with checkpoints.saving(step) as folder:
                    (folder / "extra.bin").write_text(str(content(step)))
            os._exit(0)
        finally:
            traceback.print_exc(); os._exit(1)

    def resume():
        # As a new run would. The next fork goes on from here.
        global checkpoints
        weights.clear()
        checkpoints = env.checkpoints({"weights": weights}, keep=1)
        step = checkpoints.restore()
        if not weights:
            return None
        assert weights == content(step) and Path(env.paths.model, f"checkpoint-{step}/extra.bin").read_text() == str(weights)
        assert len(checkpoints.all()) == len(list(env.paths.model.glob("checkpoint-*")))
        return step

    counts = dict.fromkeys(["damaged", "none left", "went back", "failed", "with a save half done in the folder"], 0)
    chance, last, weights = random.Random(12), 0, []
    resume()
    for number in range(KILLS):
        if number % 50 == 0:  # how long a save takes depends on the disk, and on what else is running
            began = time.monotonic()
            os.waitpid(train(1), 0)
            one_save = time.monotonic() - began
            last = resume()
        pid = train(10**9)
        time.sleep(chance.uniform(0.1, 1.3) * one_save)
        os.kill(pid, signal.SIGKILL)
        counts["failed"] += os.waitpid(pid, 0)[1] != signal.SIGKILL
        counts["with a save half done in the folder"] += any(f"-{pid}-" in name for name in os.listdir(env.paths.model))
        try:
            step = resume()
        except Exception:
            traceback.print_exc()
            counts["damaged"] += 1
            continue
        counts["none left"] += step is None
        counts["went back"] += (step or 0) < last
        last = step or 0
    tell({**counts, "steps saved": last})
"""


def killed_saves(machine, kills, *, on_drive):
    if on_drive:
        machine.as_colab()
    script = machine.script(f"    KILLS, ON_DRIVE = {kills}, {on_drive}" + _SCRIPT)
    done = machine.process(script, timeout=120 + kills)
    assert done.returncode == 0, done.stderr
    print("".join(line for line in done.stderr.splitlines(True) if not line.startswith("nbenv: ")), end="")
    return machine.told(done)[-1]
