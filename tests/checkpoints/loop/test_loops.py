"""`checkpoints.loop()` over plain values, in this process. An error out of an iteration stands in for a kill."""

import contextlib
import itertools
import os
import pickle
import random
import tempfile
import threading
import time
from collections import UserList
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tqdm import tqdm

import nbenv
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.loop import loop_saver, save_timer

pytestmark = pytest.mark.filterwarnings("error:nbenv")


class Killed(Exception):
    pass


class Fuse:
    """Raises at its nth call."""

    def __init__(self, count=None):
        self.left = count

    def __call__(self):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                raise Killed


def after_kills(run, *counts):
    """Runs until each fuse blows, and then to the end."""
    for count in counts:
        with pytest.raises(Killed):
            run(Fuse(count))
    return run(Fuse())


def collect(env, items, fuse=None, *, every=0, **options):
    """Returns the results, and the items that this call has worked on."""
    results, worked = [], []
    for item in env.checkpoints({"results": results}, **options).loop(items, every=every):
        fuse and fuse()
        worked.append(item)
        results.append(item)
    return results, worked


def steps(checkpoints):
    return [(each.step, each.metric) for each in checkpoints.all()]


def test_a_list_goes_on_where_it_was_and_then_has_nothing_left(env, said):
    assert after_kills(lambda fuse: collect(env, list("abcde"), fuse), 2, 0, 1) == (list("abcde"), ["d", "e"])
    lines = said().splitlines()
    assert "Resumed from step 3" in lines[-3]
    assert lines[-2:] == [" 60% 3/5 [00:00<?, saved at step 3]", lines[-1]]
    assert lines[-1].startswith("100% 5/5")
    assert lines[-1].endswith("saved at step 5]")
    assert collect(env, list("abcde")) == (list("abcde"), [])
    assert "Nothing is left to do" in said()
    assert collect(env, list("abcdef")) == (list("abcdef"), ["f"])
    assert env.checkpoints().latest().step == 6


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (list("abc"), list("aXc")),
        (list("abc"), list("bacd")),
        (list("abc"), list("ab")),
        (range(3), range(1, 4)),
        (range(3), range(0, 9, 2)),
        (range(0, 100, 32), range(0, 150, 32)),
        (UserList("abc"), UserList("Xbcd")),
        ([{"text": "a"}, {"text": "b"}], [{"text": "a"}, {"text": "c"}]),
        ([Path("a"), Path("b")], [Path("a"), Path("c")]),
        ({"a": 1}.items(), {"a": 2}.items()),
        (["ab", "c"], ["a", "bc"]),
        (list("abc"), iter("abc")),
        (iter("abc"), iter("ab")),
    ],
)
def test_items_that_have_changed_are_an_error(env, before, after):
    collect(env, before)
    with pytest.raises(nbenv.NbenvError, match=r"cannot resume this loop.*start_over"):
        collect(env, after)


def test_what_is_still_to_do_may_change_and_a_row_may_take_its_result(env):
    def run(fuse, last="z"):
        rows, results = [{"text": text} for text in ("a", "b", last)], []
        for row in env.checkpoints({"results": results}).loop(rows, every=0):
            fuse()
            row["result"] = row["text"].upper()
            results.append(row["result"])
        return results

    with pytest.raises(Killed):
        run(Fuse(2), last="c")
    assert run(Fuse()) == ["A", "B", "Z"]


def test_rows_that_hold_their_results_are_still_the_same_rows(env):
    def run(fuse):
        for row in env.checkpoints({"a": []}).loop(rows, every=0):
            fuse()
            row["result"] = row.get("result", "") + row["text"].upper()

    rows = [{"text": text} for text in "abc"]
    after_kills(run, 2)
    assert [row["result"] for row in rows] == ["A", "B", "C"]


def test_a_generator_that_is_read_again_does_not_change_the_state_twice(env):
    def run(fuse):
        def letters():
            for letter in "abcd":
                read.append(letter)
                yield letter

        for _ in env.checkpoints({"read": (read := [])}).loop(letters(), every=0):
            fuse()
        return read

    assert after_kills(run, 2) == list("abcd")


def test_enumerate_over_an_iterator_that_has_been_started(env):
    rows = iter(["heading", "a", "b"])
    next(rows)
    assert collect(env, enumerate(rows))[0] == [(0, "a"), (1, "b")]


def test_a_dataset_is_indexed_and_a_generator_is_read_up_to_its_position(env, said):
    class Dataset:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            read.append(index)
            return index

    def shuffled():
        yield from random.sample(range(50), 50)

    read = []
    assert after_kills(lambda fuse: collect(env, Dataset(), fuse), 3)[0] == [0, 1, 2, 3, 4]
    assert read == [
        0,
        1,
        2,
        3,
        3,
        4,
    ]
    assert "cannot be asked" not in said()
    assert sorted(after_kills(lambda fuse: collect(env, shuffled(), fuse, folder="g"), 3, 4)[0]) == list(range(50))
    assert said().count("A generator cannot be asked for its position") == 3


def test_a_comprehension_is_told_of(env, said):
    collect(env, [1, 2])
    assert "comprehension" not in said()
    assert [item for item in env.checkpoints({"a": []}, folder="c").loop([1, 2]) if item > 1] == [2]
    assert "What a comprehension builds is not in the state" in said()


def test_keys_that_undone_iterations_have_added_are_undone_too(env):
    def run(fuse):
        for epoch in checkpoints.loop(range(2)):
            counts[len(counts)] = epoch
            for word in checkpoints.loop("abc"):
                counts[word, epoch] = counts.get((word, epoch), 0) + 1
                fuse()
                if word == "a":
                    checkpoints.score(0)
        return counts

    checkpoints = env.checkpoints({"counts": (counts := {})})
    assert after_kills(run, 2, 4) == {0: 0, 4: 1, **dict.fromkeys(itertools.product("abc", (0, 1)), 1)}


def test_a_save_of_an_earlier_step_does_not_pass_for_the_loops_end(env):
    checkpoints = env.checkpoints({"a": []})
    list(checkpoints.loop(range(4), every=0))
    checkpoints.save(checkpoints.restore(2) + 1)
    with pytest.raises(nbenv.NbenvError, match=r"save\(\) wrote it"):
        list(env.checkpoints({"a": []}).loop(range(4)))


def test_a_save_after_a_loop_that_raised_does_not_pass_for_the_end_of_the_loop_before(env):
    checkpoints = env.checkpoints({"a": []})
    list(checkpoints.loop(range(2), name="first"))
    with contextlib.suppress(Killed):
        for _ in checkpoints.loop(range(2), name="second"):
            raise Killed
    checkpoints.save(10)
    with pytest.raises(nbenv.NbenvError, match=r"save\(\) wrote it"):
        list(env.checkpoints({"a": []}).loop(range(2), name="first"))


def test_a_range_of_whole_batches_may_grow(env):
    collect(env, range(0, 64, 32))
    assert collect(env, range(0, 100, 32))[1] == [64, 96]


@pytest.mark.parametrize("is_in_state", [True, False])
def test_a_list_that_is_shuffled_in_place(env, said, is_in_state):
    def run(fuse, folder="broken"):
        random.seed(0)
        data, seen = list(range(6)), []
        checkpoints = env.checkpoints({"seen": seen, "data": data if is_in_state else []}, folder=folder)
        for _ in checkpoints.loop(range(3), every=0):
            random.shuffle(data)
            for item in checkpoints.loop(data):
                fuse()
                seen.append(item)
        return seen

    unbroken = run(Fuse(), "unbroken")
    assert ("changed in place" in said()) != is_in_state
    with contextlib.nullcontext() if is_in_state else pytest.raises(nbenv.NbenvError, match="shuffled copy"):
        assert after_kills(run, 9, 5) == unbroken


@pytest.mark.parametrize(("iterations", "is_saved"), [(5, True), (500, False)])
def test_an_inner_loop_after_iterations_that_had_none(env, said, monkeypatch, iterations, is_saved):
    monkeypatch.setattr("nbenv._checkpoints.loop.nest._SLOW_ITERATION", 3600)
    checkpoints = env.checkpoints({"a": []})
    with pytest.raises(Killed):
        for number in checkpoints.loop(range(iterations)):
            for batch in checkpoints.loop(range(3), every=0) if number == 2 else ():
                Fuse(2 - batch)()
    assert (steps(checkpoints)[-1:] == [(4, None)]) == is_saved != ("cannot be saved before it ends" in said())


def test_a_stream_that_comes_in_another_order_is_warned_of(env):
    with pytest.raises(Killed):
        collect(env, iter("abc"), Fuse(2))
    with pytest.warns(UserWarning, match="Item 2 of this loop is not the one"):
        collect(env, iter("bac"))


WRAPPINGS = {
    "around": lambda loop, items: enumerate(loop(items), 1),
    "inside": lambda loop, items: loop(enumerate(items, 1)),
    "inside, with tqdm": lambda loop, items: loop(enumerate(tqdm(items, disable=True), 1)),
    "tqdm around that": lambda loop, items: tqdm(enumerate(loop(items), 1), disable=True),
    "zip inside": lambda loop, items: loop(zip(itertools.count(1), items)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_count_goes_on(env, wrapping):
    def run(fuse):
        checkpoints = env.checkpoints({"seen": (seen := [])})
        for _ in checkpoints.loop(range(2), every=0):
            for number, item in WRAPPINGS[wrapping](checkpoints.loop, list("abc")):
                fuse()
                seen.append((number, item))
        return seen

    assert after_kills(run, 2, 2) == list(enumerate("abc", 1)) * 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loop: enumerate(tqdm(loop, disable=True)),
        lambda loop: zip("ab", loop, strict=True),
        lambda loop: itertools.islice(loop, 1),
    ],
)
def test_a_count_that_could_not_go_on_is_refused_at_once(env, wrap):
    with pytest.raises(nbenv.NbenvError, match="would start from the beginning"):
        next(wrap(env.checkpoints({"a": []}).loop("ab")))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"iterable": 10}, TypeError),
        ({"iterable": {1, 2}}, TypeError),
        ({"every": -1}, ValueError),
        ({"every": float("nan")}, ValueError),
        ({"every": "10 steps"}, ValueError),
        ({"every": True}, TypeError),
        ({"name": 3}, TypeError),
        ({"name": ""}, ValueError),
        ({"progress": "no"}, TypeError),
    ],
)
def test_a_bad_argument(env, arguments, error):
    with pytest.raises(error):
        env.checkpoints({"a": []}).loop(**{"iterable": [1], **arguments})


def test_calls_that_do_not_belong(env):
    assert list(map(save_timer.read_every, ("90s", "10min", " 1.5 H", "30", 0))) == [90, 600, 5400, 30, 0]
    checkpoints = env.checkpoints({"a": []})
    assert len(checkpoints.loop(range(7))) == 7
    with pytest.raises(ValueError, match="needs a state"):
        env.checkpoints().loop([1])
    with pytest.raises(nbenv.NbenvError, match="only inside a loop"):
        checkpoints.score(1)
    for _ in checkpoints.loop([1]):
        for call in (lambda: checkpoints.save(1), checkpoints.start_over):
            with pytest.raises(nbenv.NbenvError, match="inside a loop"):
                call()
        with pytest.raises(nbenv.NbenvError, match="is looping in"):
            list(env.checkpoints({"a": []}).loop([1]))
    assert steps(pickle.loads(pickle.dumps(checkpoints))) == [(1, None)]


def test_a_checkpoint_with_no_place_in_the_loop(env):
    def nested(fuse, folder, inner=range(3), name=None):
        checkpoints = env.checkpoints({"results": []}, folder=folder)
        for _ in checkpoints.loop(range(2), every=0):
            for _ in checkpoints.loop(inner, name=name):
                fuse()

    env.checkpoints({"results": []}).save(3)
    with pytest.raises(nbenv.NbenvError, match=r"save\(\) wrote it"):
        collect(env, range(5))
    with pytest.raises(Killed):
        nested(Fuse(5), "n")
    for call, words in (
        (lambda: collect(env, range(2), folder="n"), "inside an inner loop"),
        (lambda: collect(env, range(1), folder="n"), "no longer has"),
        (lambda: nested(Fuse(), "n", inner=range(1)), "only 1"),
        (lambda: nested(Fuse(), "n", name="other"), "name=None"),
    ):
        with pytest.raises(nbenv.NbenvError, match=words):
            call()
    assert env.checkpoints(folder="n").latest().step == 5


def test_a_score_is_saved_as_its_iteration_ends(env):
    checkpoints = env.checkpoints({"seen": (seen := [])}, best="min", keep=None)
    for epoch in checkpoints.loop(range(3)):
        for batch in checkpoints.loop(range(2)):
            seen.append(batch)
            if (epoch, batch) == (1, 1):
                checkpoints.score(0.1)
        seen.append("end")
        checkpoints.score(5 - epoch)
    assert steps(checkpoints) == [(2, 5), (4, 0.1), (5, 4), (7, 3)]
    assert (checkpoints.restore("best"), seen) == (4, [0, 1, "end", 0, 1])


def test_a_score_that_is_given_before_an_inner_loop_outlasts_a_kill_inside_it(env):
    def run(fuse):
        checkpoints = env.checkpoints({"seen": (seen := [])}, keep=None)
        for _ in checkpoints.loop(range(2), every=0):
            checkpoints.score(len(seen))
            for batch in checkpoints.loop(range(3)):
                fuse()
                seen.append(batch)
        return [(step, metric) for step, metric in steps(checkpoints) if metric is not None]

    assert after_kills(run, 2, 3) == [(3, 0), (6, 3)]


def test_the_score_of_an_inner_iteration_that_is_left_goes_with_the_iteration_around_it(env):
    checkpoints = env.checkpoints({"a": []})
    for epoch in checkpoints.loop(range(2)):
        for _ in checkpoints.loop(range(3)):
            checkpoints.score(epoch + 0.5)
            break
    assert steps(checkpoints) == [(1, 0.5), (2, 1.5)]


def test_nothing_is_saved_from_an_iteration_that_is_left(env, said):
    checkpoints = env.checkpoints({"a": []})
    for number in checkpoints.loop(range(5), every=0):
        checkpoints.score(number)
        if number == 2:
            break
    assert steps(checkpoints) == [(1, 0), (2, 1)]
    assert "nor its score of 2" in said()


def test_loops_that_follow_one_another(env):
    def run(fuse, first=3, names=("pre", "fine")):
        checkpoints = env.checkpoints({"seen": (seen := [])}, best="min")
        random.seed(0)
        for number in checkpoints.loop(range(first), every=0, name=names[0]):
            fuse()
            seen.append(random.random())
            checkpoints.score(abs(number - 1))
        checkpoints.restore("best")
        for item in checkpoints.loop(random.sample(range(99), 3), every=0, name=names[1]):
            fuse()
            seen.append(item)
        return seen

    random.seed(0)
    expected = [random.random(), random.random(), *random.sample(range(99), 3)]
    assert after_kills(run, 2, 1, 1, 1) == run(Fuse()) == expected
    assert not [name for name in os.listdir(env.paths.model) if "earlier" in name]
    with pytest.raises(nbenv.NbenvError, match="has gone on to 'fine'"):
        run(Fuse(), first=4)
    with pytest.raises(nbenv.NbenvError, match="it knows only 'pre' and 'fine'"):
        run(Fuse(), names=("renamed", "fine"))


def test_a_loop_does_not_follow_one_that_raised(env):
    checkpoints = env.checkpoints({"a": []})
    with contextlib.suppress(Killed):
        for _ in checkpoints.loop(range(3), name="first"):
            raise Killed
    with pytest.raises(nbenv.NbenvError, match="'first' has not finished"):
        list(checkpoints.loop(range(3), name="second"))
    for _ in checkpoints.loop(range(3), name="first"):
        break
    assert list(checkpoints.loop(range(3), name="second")) == [0, 1, 2]


@pytest.mark.parametrize("leaves", [False, True])
def test_an_unwrapped_loop_around_a_wrapped_one_is_refused(env, leaves):
    checkpoints = env.checkpoints({"a": []})
    with pytest.raises(nbenv.NbenvError, match="wrap that too"):
        for _ in range(2):
            for _ in checkpoints.loop(range(3)):
                if leaves:
                    break


def test_a_loop_goes_on_from_the_step_that_was_restored_and_from_a_later_save(env):
    collect(env, list("abcd"), keep=None)
    checkpoints = env.checkpoints({"results": (results := [])})
    checkpoints.restore(2)
    for item in checkpoints.loop(list("abXY")):
        results.append(item)
    assert results == list("abXY")
    assert len(env.checkpoints(folder="checkpoints.earlier-1").all()) == 2
    results.append("extra")
    checkpoints.save(10)
    assert collect(env, list("abXYZ")) == ([*"abXY", "extra", "Z"], ["Z"])


def test_a_restore_right_after_a_loop_does_not_send_the_longer_loop_back(env):
    checkpoints, worked = env.checkpoints({"a": []}), []
    for length in (3, 4):
        for number in checkpoints.loop(range(length), every=0):
            worked.append(number)
        checkpoints.restore(2)
    assert worked == [0, 1, 2, 3]


def test_a_list_that_a_failed_loop_has_filled_is_not_called_new(env, said):
    results = []
    for _ in range(2):
        said()
        with contextlib.suppress(Killed):
            for item in env.checkpoints({"results": results}).loop("abc"):
                results.append(item)
                raise Killed
    assert "'results' is not new" in said()


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the time, so that an iteration or a save takes as long as the test says."""
    now = [time.monotonic()]
    fake = type("Clock", (), {"monotonic": lambda: now[0], "time": time.time})
    for module in ("save_timer", "nest"):
        monkeypatch.setattr(f"nbenv._checkpoints.loop.{module}.time", fake)
    return lambda seconds: now.append(now.pop() + seconds)


def saved_in(env, clock, iterations, seconds, **options):
    checkpoints = env.checkpoints({"a": []}, keep=None, folder=tempfile.mkdtemp(dir=env.paths.model))
    for _ in checkpoints.loop([0], **options):
        for _ in checkpoints.loop(range(iterations)):
            clock(seconds)
    return [step for step, _ in steps(checkpoints)]


def test_when_a_loop_saves(env, clock, monkeypatch, said):
    assert saved_in(env, clock, 12, 59) == [5, 10, 12]
    assert saved_in(env, clock, 3, 200) == [1, 2, 3]
    assert saved_in(env, clock, 5, 61, every="2min") == [2, 4, 5]
    with monkeypatch.context() as slurm:
        slurm.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 195))
        assert saved_in(env, clock, 12, 10) == [6, 12]
    save = loop_saver.Keeper.save
    monkeypatch.setattr(
        loop_saver.Keeper, "save", lambda *arguments, **options: (clock(30), save(*arguments, **options))
    )
    assert "holds the run up" not in said()
    assert saved_in(env, clock, 40, 59) == [5, 21, 37, 40]
    assert said().count("holds the run up for 30.0 s, so it is saved about every 16 min 40 s") == 1


def test_a_short_second_inner_loop_is_not_cut_and_a_long_one_is(env, clock):
    checkpoints = env.checkpoints({"a": []}, keep=None)
    for length in checkpoints.loop([3, 7], every=45):
        for _ in checkpoints.loop(range(4)):
            clock(10)
        for _ in checkpoints.loop(range(length)):
            clock(10)
    assert [step for step, _ in steps(checkpoints)] == [7, 16, 18]


@pytest.fixture
def held_saves(monkeypatch):
    """Holds each save in the background up until the test lets it go on, or fail."""
    gate, write = threading.Semaphore(0), stored.write_manifest
    gate.failures = []

    def held(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert gate.acquire(timeout=60)
            if gate.failures:
                raise gate.failures.pop()
        return write(*arguments)

    monkeypatch.setattr(stored, "write_manifest", held)
    return gate


def test_the_loop_goes_on_while_a_copy_is_written(env, held_saves):
    checkpoints = env.checkpoints({"seen": (seen := [])})
    for number in checkpoints.loop(range(3)):
        seen.append(number)
        if number == 0:
            checkpoints.score(1)
        elif number == 2:
            assert not (env.paths.model / "checkpoint-1").exists()
            threading.Timer(0.1, held_saves.release).start()
            env.flush()
            assert (env.paths.model / "checkpoint-1").exists()
    assert (checkpoints.restore(1), seen) == (1, [0])


def test_a_failed_save_raises_at_the_next_iteration(env, held_saves):
    checkpoints, iterations = env.checkpoints({"a": []}), []
    with pytest.raises(nbenv.NbenvError, match="No space left"):
        for number in checkpoints.loop(range(9)):
            iterations.append(number)
            if number == 0:
                checkpoints.score(1)
            elif number == 2:
                [writer] = [each for each in threading.enumerate() if each.name == "nbenv-save"]
                held_saves.failures.append(OSError(28, "No space left on device"))
                held_saves.release()
                writer.join()
    assert iterations == [0, 1, 2]
    assert checkpoints.latest() is None


def test_a_save_that_fails_after_a_break_is_printed_and_raised_by_the_next_wait(env, held_saves, said):
    for number in env.checkpoints({"a": []}).loop(range(9), every=0):
        if number:
            held_saves.failures.append(OSError(28, "No space left on device"))
            held_saves.release()
            break
    assert "No space left" in said()
    with pytest.raises(nbenv.NbenvError, match="No space left"):
        env.flush()


def test_exit_waits_for_a_save(machine):
    machine.run("""
        import time
        from nbenv._checkpoints.folder import manifest as stored
        write = stored.write_manifest
        stored.write_manifest = lambda *arguments: (time.sleep(0.5), write(*arguments))[1]
        iterations = iter(nbenv.setup(show=False).checkpoints({"a": []}).loop(range(9), every=0))
        tell([next(iterations), next(iterations)])
    """)
    assert os.listdir(machine.cwd / "model") == ["checkpoint-1"]
    assert "Exception" not in machine.last.stderr


# A program is a list of steps, and a step is a name or a loop over a program.
KINDS = ("range", "shuffled", "own generator", "iterator", "enumerate")
LEAVES = st.sampled_from(["draw", "own draw", "reset", "keep", "score"])
PROGRAMS = st.recursive(
    st.lists(LEAVES, min_size=1, max_size=2),
    lambda inner: st.lists(
        LEAVES
        | st.tuples(st.sampled_from(KINDS), st.integers(0, 3), st.sampled_from(["", "", "break", "continue"]), inner),
        min_size=1,
        max_size=3,
    ),
    max_leaves=4,
)


def run_program(env, folder, program, every, fuse):
    random.seed(0)
    own, sums, kept = random.Random(1), {"total": 0.0}, []
    checkpoints = env.checkpoints({"own": [own], "sums": sums, "kept": kept}, folder=folder, keep=1)

    def loop(kind, length, jump, body, **options):
        source = {"shuffled": random, "own generator": own}.get(kind)
        items = (
            source.sample(range(99), length) if source else iter(range(length)) if kind == "iterator" else range(length)
        )
        for item in (
            enumerate(checkpoints.loop(items, **options)) if kind == "enumerate" else checkpoints.loop(items, **options)
        ):
            fuse()
            kept.append(item)
            if jump == "continue" and random.random() < 0.5:
                continue
            block(body)
            if jump == "break" and random.random() < 0.5:
                break

    def block(body):
        for step in body:
            if isinstance(step, tuple):
                loop(*step)
            elif step == "score":
                checkpoints.score(len(kept))
            elif step == "keep":
                kept.append(sums["total"])
            else:
                sums["total"] = 0.0 if step == "reset" else sums["total"] + (random if step == "draw" else own).random()
            fuse()

    loop("range", 3, "", program, every=every, progress=False)
    return kept, sums, random.random(), own.random(), checkpoints.latest().step


@pytest.mark.spawns
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    program=PROGRAMS, every=st.sampled_from([0, 0, "1h"]), kills=st.lists(st.integers(0, 25), min_size=1, max_size=4)
)
def test_any_nest_of_loops_that_is_killed_ends_as_an_unbroken_one(env, monkeypatch, program, every, kills):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    unbroken, broken = (tempfile.mkdtemp(dir=env.paths.model) for _ in range(2))
    for count in kills:
        with contextlib.suppress(Killed):
            run_program(env, broken, program, every, Fuse(count))
    assert run_program(env, broken, program, every, Fuse()) == run_program(env, unbroken, program, "1h", Fuse())
