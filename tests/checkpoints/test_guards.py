"""The small guards of saving, rotating and resuming, each in a case that needs it."""

import os
import random
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest

import nbenv
from nbenv._checkpoints.folder import manifest as stored
from nbenv._project.saving import swap
from tests.checkpoints.folder.test_rotation import resumed
from tests.checkpoints.loop.test_loops import Fuse, after_kills, collect, drain
from tests.checkpoints.test_checkpoints import save_steps
from tests.rig import needs

pytestmark = pytest.mark.filterwarnings("error:nbenv")


def steps(env):
    return [step for step, _ in reversed(stored.newest_first(env.paths.model))]


@pytest.fixture
def gate(monkeypatch):
    """Holds every save up, before it has written anything, until it is set."""
    opened, make = threading.Event(), swap.make_work_folder
    monkeypatch.setattr(swap, "make_work_folder", lambda parent: opened.wait(60) and make(parent))
    return opened


def test_those_that_are_still_arriving_stay_while_too_few_are_whole(env):
    save_steps(env, [None] * 3)
    for step in (1, 2):
        (env.paths.model / f"checkpoint-{step}/nbenv-state.pkl").unlink()
    resumed(env, keep=3).save(4)
    assert steps(env) == [1, 2, 3, 4]


def test_the_files_that_a_loop_carries_have_checksums_too(env):
    checkpoints = env.checkpoints()
    for _ in checkpoints.loop(range(1)):
        with open("log", "a") as log:
            log.write("done")
    manifest = stored.read_manifest(checkpoints.latest().path)
    assert any(name.startswith("nbenv-files/") for name in manifest.files)
    assert manifest.checksums.keys() == manifest.files.keys()


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_changed_byte_is_found_anywhere_in_a_large_file(env, share):
    checkpoints = env.checkpoints({"texts": ["a" * (3 << 20)]})
    checkpoints.save(1)
    file = checkpoints.save(2).path / "nbenv-state.pkl"
    data = bytearray(file.read_bytes())
    data[int(share * len(data))] = ord("b")
    file.write_bytes(data)
    with pytest.warns(UserWarning, match="a checksum is wrong"):
        assert env.checkpoints({"texts": []}).restore() == 1


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_checkpoint_that_begins_as_links_to_an_older_one_leaves_that_as_it_was(env, link):
    needs.symlinks()
    checkpoints = env.checkpoints({"history": (history := [1])})
    with checkpoints.saving(1) as folder:
        (folder / "nbenv-notes.txt").write_text("the user's own")
    older = checkpoints.latest().path
    before = {file.name: file.read_bytes() for file in older.iterdir()}
    history.append(random.random())
    with checkpoints.saving(2) as folder:
        shutil.copytree(older, folder, copy_function=link, dirs_exist_ok=True)
    assert {file.name: file.read_bytes() for file in older.iterdir()} == before
    assert [file.name for file in checkpoints.latest().path.iterdir() if file.samefile(older / file.name)] == [
        "nbenv-notes.txt"
    ]
    assert checkpoints.restore() == 2
    assert len(history) == 2


@pytest.mark.full
def test_a_checkpoint_that_begins_as_a_copy_of_an_older_one_holds_nothing_of_its_state(env, torch):
    model = torch.nn.Linear(1, 1)
    first = env.checkpoints({"model": model, "seen": ["old", torch.ones(1).numpy()]}, folder="first")
    for _ in first.loop(range(1)):
        model(torch.ones(1)).backward()
    with env.checkpoints({"seen": ["new"]}).saving(1) as folder:
        shutil.copytree(first.latest(), folder, dirs_exist_ok=True)
    checkpoints = env.checkpoints({"seen": (seen := [])})
    assert checkpoints.restore() == 1
    assert seen == ["new"]
    assert sorted(os.listdir(checkpoints.latest())) == sorted(os.listdir(checkpoints.save(2)))


def test_a_copy_of_a_checkpoint_keeps_its_state_when_there_is_no_other(env):
    with env.checkpoints(folder="chosen").saving(5) as folder:
        shutil.copytree(save_steps(env, [None]).latest(), folder, dirs_exist_ok=True)
    assert env.checkpoints({"history": (history := [])}, folder="chosen").restore() == 5
    assert history == [1]


def test_restore_finds_a_checkpoint_that_a_killed_save_had_moved_aside(machine, tmp_path):
    # setup() mends only what lies in the project.
    start = (
        f"checkpoints = nbenv.setup(show=False).checkpoints({{'seen': (seen := [])}}, folder={str(tmp_path / 'far')!r})"
    )
    machine.process(
        machine.script(f"""
        from nbenv._project.saving import swap
        {start}
        seen.append("first")
        checkpoints.save(1)
        swap._exchange, rename = lambda *paths: False, os.rename
        os.rename = lambda *paths: (rename(*paths), os._exit(9))
        seen.append("second")
        checkpoints.save(1)
    """)
    )
    assert not (tmp_path / "far/checkpoint-1").exists()
    assert machine.run(f"{start}; tell([checkpoints.restore(), seen])") == [1, ["first"]]


def test_a_start_over_that_is_cut_short_leaves_the_newest(env, monkeypatch):
    checkpoints, rename = save_steps(env, [None] * 3), Path.rename

    def only_once(path, place):
        if any(place.parent.iterdir()):
            raise OSError(5, "Input/output error")
        return rename(path, place)

    with monkeypatch.context() as patch, pytest.raises(nbenv.NbenvError, match="Input/output error"):
        patch.setattr(Path, "rename", only_once)
        checkpoints.start_over()
    assert steps(env) == [2, 3]


def test_only_the_first_save_after_going_back_sets_any_aside(env):
    checkpoints = save_steps(env, [None] * 3)
    checkpoints.restore(1)
    for step in (2, 3):
        checkpoints.save(step)
    assert steps(env) == [1, 2, 3]


def test_a_run_that_has_gone_back_does_not_replace_what_it_left_behind(env):
    checkpoints = save_steps(env, [1, 2, 3])
    checkpoints.restore(1)
    checkpoints.save(2)
    (env.paths.model / "checkpoints.earlier-1/checkpoint-3").rename(env.paths.model / "checkpoint-3")
    with pytest.warns(UserWarning, match="not from this run"):
        checkpoints.save(3)
    assert stored.read_manifest(env.paths.model / "checkpoint-3.earlier-1").metric == 3


def test_restore_waits_for_the_save_that_is_under_way(env, gate):
    checkpoints = env.checkpoints({"seen": []})
    for number in checkpoints.loop(range(2), every=0):
        if number:
            threading.Timer(0.3, gate.set).start()
            step = checkpoints.restore()
    assert step == 1


@pytest.mark.full
def test_the_next_iteration_does_not_reach_a_save_in_the_background(env, torch, gate):
    checkpoints = env.checkpoints({"weights": (weights := torch.zeros(1000))})
    for number in checkpoints.loop(range(2), every=0):
        weights += 1
        if number:
            gate.set()
    checkpoints.restore(1)
    assert weights.tolist() == [1] * 1000


class Counter:
    """An endless iterator that can give its place."""

    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_an_iterator_keeps_its_place_through_a_runtime_that_never_read_it(env):
    def run(fuse):
        counter, checkpoints = Counter(), env.checkpoints({"seen": (seen := [])})
        for epoch in checkpoints.loop(range(4), every=0):
            fuse()
            if epoch in (0, 3):
                for number in checkpoints.loop(counter):
                    seen.append(number)
                    break
        return seen

    assert after_kills(run, 1, 1) == [1, 2]


def take_two(checkpoints, counter, seen, fuse):
    for index, number in enumerate(checkpoints.loop(counter)):
        fuse()
        seen.append(number)
        if index == 1:
            break


@pytest.mark.parametrize(
    ("made", "expected"),
    [("once", [1, 2, 3, 4, 5, 6, 7, 8]), ("for each round", [1, 2, 3, 4] * 2), ("for each epoch", [1, 2] * 4)],
)
def test_an_iterator_goes_on_only_until_it_is_made_anew(env, made, expected):
    def run(fuse, folder):
        counter, checkpoints = Counter(), env.checkpoints({"seen": (seen := [])}, folder=folder)
        for _ in checkpoints.loop(range(2), every=0):
            counter = Counter() if made == "for each round" else counter
            for _ in checkpoints.loop(range(2)):
                counter = Counter() if made == "for each epoch" else counter
                fuse()
                take_two(checkpoints, counter, seen, fuse)
        return seen

    for kill in range(10):
        assert after_kills(partial(run, folder=f"killed at {kill}"), kill, 2) == expected, kill


def test_an_iterator_that_is_made_anew_before_the_place_of_the_resume_is_new_too(env):
    def run(fuse):
        checkpoints = env.checkpoints({"seen": (seen := [])})
        for _ in checkpoints.loop(range(2), every=0):
            validation = Counter()
            for _ in checkpoints.loop(range(3)):
                fuse()
            take_two(checkpoints, validation, seen, fuse)
        return seen

    assert after_kills(run, 7) == [1, 2, 1, 2]


def test_iterators_that_take_turns_go_on(env):
    def run(fuse):
        counters, checkpoints = [Counter(), Counter()], env.checkpoints({"seen": (seen := [])})
        for epoch in checkpoints.loop(range(4), every=0):
            take_two(checkpoints, counters[epoch % 2], seen, fuse)
        return seen

    assert after_kills(run, 2, 3) == [1, 2, 1, 2, 3, 4, 3, 4]


@pytest.mark.parametrize("extra_loop", ["first", "last", "last, over the same iterator"])
def test_an_iterator_after_a_loop_that_only_some_epochs_have_goes_on(env, extra_loop):
    def run(fuse, folder="killed"):
        counter, checkpoints = Counter(), env.checkpoints({"seen": (seen := [])}, folder=folder)
        for epoch in checkpoints.loop(range(2), every=0):
            if epoch == 0 and extra_loop == "first":
                drain(checkpoints.loop([0]))
            take_two(checkpoints, counter, seen, fuse)
            if epoch == 0 and extra_loop != "first":
                take_two(checkpoints, counter if "same" in extra_loop else [0], [], Fuse())
        return seen

    assert after_kills(run, 2) == run(Fuse(), "unbroken")


def test_an_iterable_that_winds_back_as_it_ends_has_nothing_left_to_do(env):
    class Rewinding(Counter):
        def __iter__(self):
            while self.count < 3:
                yield next(self)
            self.count = 0

    assert [collect(env, Rewinding())[1] for _ in range(2)] == [[1, 2, 3], []]


def test_the_code_between_two_inner_loops_draws_what_it_drew(env):
    def run(fuse, folder="killed"):
        random.seed(0)
        checkpoints = env.checkpoints({"seen": (seen := [])}, folder=folder)
        for _ in checkpoints.loop(range(1), every=0):
            for _ in checkpoints.loop(range(2)):
                random.random()
            offset = random.random()
            for _ in checkpoints.loop(range(4)):
                fuse()
                seen.append(offset + random.random())
        return seen

    assert after_kills(run, 2, 1) == run(Fuse(), "unbroken")


def test_the_code_after_a_loop_that_was_left_draws_what_it_drew(env):
    def run(fuse, folder="killed"):
        random.seed(0)
        checkpoints = env.checkpoints({"seen": (seen := [])}, folder=folder)
        for _ in checkpoints.loop(range(2), name="first"):
            random.random()
            break
        offset = random.random()
        for _ in checkpoints.loop(range(3), name="second", every=0):
            fuse()
            seen.append(offset + random.random())
        return seen

    assert after_kills(run, 2) == run(Fuse(), "unbroken")
