"""States of Python's own values, which need no library."""

import argparse
import dataclasses
import datetime
import enum
import math
import pickle
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from tests.checkpoints.state.common import carry, carry_from, restore, round_trip, save, spelled_out

Pair = namedtuple("OtherName", "left right")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    losses: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object


class Counting:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


VALUES = [
    *(1 + 2j, Decimal("0.10"), Fraction(1, 3), range(1, 9, 2), 2**5000, "\udcff", -0.0, math.nan, bytearray(b"\0a")),
    *(
        Path("a/b"),
        PurePosixPath("/a"),
        PureWindowsPath("c:/a"),
        datetime.date(2026, 1, 2),
        datetime.timedelta(-1, 2, 3),
    ),
    *(datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.timezone.utc), frozenset({1}), Colour.RED, Pair(1, [2])),
    *(Progress(1, [0.5]), Point((1,)), {Point(1): {Pair(1, 2)}}, SimpleNamespace(a=[1]), argparse.Namespace(lr=0.1)),
    *(defaultdict(Counter, a=Counter("ab")), defaultdict(None), OrderedDict(__nbenv__=1), deque([Pair(1, 2)], 3)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_where_there_was_none(value):
    assert spelled_out(round_trip(value)) == spelled_out(value)


CHANGES = {
    list: lambda value: value.append(1),
    deque: lambda value: value.append(1),
    set: lambda value: value.add(1),
    bytearray: lambda value: value.append(1),
    Counter: lambda value: value.update("aab"),
    Progress: lambda value: value.losses.append(1),
    SimpleNamespace: lambda value: setattr(value, "step", 1),
}
NESTINGS = {
    "top": lambda value: value,
    "dict": lambda value: {"a": {1: value}},
    "tuple": lambda value: [(0, Pair(0, value))],
    "deque": lambda value: deque([Point(value)]),
    "dataclass": lambda value: Progress(losses=value),
}


@pytest.mark.parametrize("nest", NESTINGS)
@pytest.mark.parametrize("kind", CHANGES)
def test_in_place_at_any_depth(kind, nest):
    saved, live = kind(), kind()
    CHANGES[kind](saved)
    carry({"a": NESTINGS[nest](saved)}, {"a": NESTINGS[nest](live)})
    assert live == saved != kind()


def test_pythons_generators():
    saved, live = random.Random(1), random.Random(2)
    saved.gauss(0, 1)  # which keeps a second number for the next call
    carry({"a": saved, "more": [saved]}, {"a": live, "more": (more := [])})
    assert more[0] is live
    assert [live.gauss(0, 1), live.random()] == [saved.gauss(0, 1), saved.random()]


def test_a_key_added_since_is_kept_and_named():
    history, progress = {"loss": [], "accuracy": []}, SimpleNamespace(step=0, best=9)
    saved = {"history": {"loss": [1]}, "progress": SimpleNamespace(step=1)}
    kept = carry(saved, {"history": history, "progress": progress})
    assert history == {"loss": [1], "accuracy": []}
    assert vars(progress) == {"step": 1, "best": 9}
    assert sorted(kept) == ["state['history']['accuracy']", "state['progress'].best"]


def test_a_key_that_the_run_deleted_stays_deleted_through_two_resumes(tmp_path):
    state = State({"todo": (todo := {"a": 1, "b": 2, "c": 3})})
    del todo["a"]
    state.snapshot().write(tmp_path)
    state = State({"todo": todo})  # the cell is run again, with the same dict
    state.put_back(state.read(tmp_path))
    del todo["b"]
    carry_from(state, {"todo": (fresh := {"a": 1, "b": 2, "c": 3, "new": 4})})
    assert fresh == {"c": 3, "new": 4}


def test_going_back_undoes_the_keys_that_later_steps_made(tmp_path):
    objects = {"words": Counter(), "by_label": defaultdict(list), "recent": deque([{"loss": 1}], 1)}
    (state := State(objects)).snapshot().write(tmp_path)
    objects["words"]["late"] += 1
    objects["by_label"]["late"].append(1)
    objects["recent"].append({"loss": 2, "late": 1})
    state.put_back(state.read(tmp_path))
    assert objects == {"words": {}, "by_label": {}, "recent": deque([{"loss": 1}])}


def test_a_queue_of_work_does_not_overwrite_its_items():
    def build():
        return (items := [{"id": 0, "extra": 1}, {"id": 1}]), deque(items)

    state = State({"queue": (queue := build()[1])})
    queue.popleft()
    items, fresh = build()
    carry_from(state, {"queue": fresh})
    assert list(fresh) == [{"id": 1}]
    assert items == build()[0]


def test_what_was_one_stays_one_and_what_was_two_becomes_two():
    losses = [1]
    carry({"losses": losses, "log": {"same": losses}}, live := {"losses": [], "log": {}})
    assert live["log"]["same"] is live["losses"] == [1]
    carry({"log": {"a": [1], "b": [2]}}, {"log": (log := dict.fromkeys("ab", []))})  # noqa: RUF024
    assert log == {"a": [1], "b": [2]}
    carry({"log": {"best": [1]}, "now": [2]}, live := {"log": {"best": (now := [])}, "now": now})
    assert live == {"log": {"best": [1]}, "now": [2]}


def test_a_defaultdict_keeps_the_users_function():
    def build():
        return defaultdict(lambda: defaultdict(lambda: 7))

    (saved := build())["a"]["b"] += 1
    carry({"table": saved}, {"table": (live := build())})
    assert (live["a"]["b"], live["a"]["new"], live["new"]["new"]) == (8, 7, 7)
    with pytest.raises(Misfit, match="a function of yours"):
        round_trip(saved)


def test_such_a_defaultdict_in_an_object_or_made_by_the_run_loses_no_data():
    state = State({"tracker": Counting(defaultdict(lambda: 7, a=1)), "epochs": (epochs := [])})
    epochs.append(defaultdict(lambda: 7, b=2))
    carry_from(state, live := {"tracker": Counting(defaultdict(lambda: 7)), "epochs": []})
    assert (live["tracker"].count["a"], live["tracker"].count["new"], live["epochs"]) == (1, 7, [{"b": 2}])
    with pytest.raises(KeyError, match="Set its default_factory"):
        live["epochs"][0]["new"]
    assert round_trip(live["epochs"]) == [{"b": 2}]  # the next save and resume


def test_a_class_may_be_local_and_may_gain_fields(tmp_path):
    def define(is_newer):
        class Row(NamedTuple):
            a: int
            if is_newer:
                b: int = 5

        @dataclasses.dataclass
        class Note:
            a: int
            if is_newer:
                b: list = dataclasses.field(default_factory=list)

            def __post_init__(self):
                made.append(self)

        return Row, Note

    made = []
    save({"values": [kind(1) for kind in define(False)]}, tmp_path)
    newer = define(True)
    restore({"values": (values := [])}, tmp_path)
    assert len(made) == 1
    assert values == [newer[0](1, 5), newer[1](1, [])]


@pytest.mark.parametrize("name", [["os", "system"], ["subprocess", "Popen"], ["this", "Zen"]])
def test_a_file_cannot_name_any_other_class(tmp_path, name, capsys):
    content = {"values": [{"__nbenv__": "record", "value": [name, {}]}]}
    (tmp_path / "nbenv-state.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(Misfit, match="define or import that class first"):
        restore({"values": []}, tmp_path)
    assert capsys.readouterr().out == ""  # `import this` would have printed


def test_an_object_within_anothers_state_stays_an_object():
    outer = Counting(inner := Counting())
    carry({"outer": Counting(Counting(3))}, {"outer": outer})
    assert outer.count is inner
    assert inner.count == 3


def test_an_object_is_handed_the_saved_values_of_a_list_that_it_shares():
    class Copying(Counting):
        def load_state_dict(self, state):
            self.count = list(state["count"])

    def build(losses):
        return {"run": {"losses": losses, "tracker": Copying(losses)}}

    carry(build([1]), live := build([]))
    assert live["run"]["tracker"].count == live["run"]["losses"] == [1]


def test_an_object_that_came_late_is_told_of_and_never_comes_back_as_a_dict():
    state = State({"parts": (parts := [])})
    assert state.snapshot().note is None
    parts.append(Counting(1))
    assert "state['parts'][0] was not in the state" in state.snapshot().note
    with pytest.raises(Misfit, match=r"an object \(Counting\), and there is none"):
        carry_from(state, {"parts": []})


def containing_itself():
    (value := []).append(value)
    return value


class Subclass(dict):
    pass


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (3, "is an int, which cannot be restored in place"),
        ((1, 2), "Put it in a dict"),
        (Point(1), "Put it in a dict"),
        (threading.Lock(), "state_dict"),
        ({"b": [len]}, r"state\['a'\]\['b'\]\[0\] is a builtins.builtin_function"),
        (Counting(threading.Lock()), r"state\['a'\].state_dict\(\)\['count'\] is a _thread.lock"),
        (Progress(losses=iter([])), r"state\['a'\].losses is a"),
        (Subclass(), "Subclass"),
        ([random.SystemRandom()], "SystemRandom"),
        (containing_itself(), "itself inside of"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_come_back_is_refused_when_it_is_given(value, words):
    with pytest.raises(TypeError, match=words) as refusal:
        State({"a": value})
    if "Put it in a dict" in str(refusal.value):
        carry({"run": {"value": value}}, {"run": (run := {"value": None})})
        assert run["value"] == value


def test_a_name_can_be_left_as_it_is(tmp_path):
    save({"all": [1], "own": {"rank 0's": 1}}, tmp_path)
    state = State({"all": [], "own": {}})
    state.put_back(state.read(tmp_path), leaving=["own"])
    assert state.objects == {"all": [1], "own": {}}


def test_trainable_only_is_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        State({}, trainable_only="no")


def test_a_loader_is_not_asked_before_the_first_save():
    class Loader(Counting):
        def __iter__(self):
            return iter(())

        def state_dict(self):
            self.count += 1
            return {}

    state = State({"loader": (loader := Loader())})
    assert loader.count == 0
    assert state.snapshot()
    assert loader.count == 1


def test_a_misfit_that_can_be_seen_changes_nothing():
    live = {"counter": Counting(), "losses": [], "recent": deque(maxlen=1)}
    with pytest.raises(Misfit, match="has 2 items, and the deque's maxlen is 1"):
        carry({"counter": Counting(1), "losses": [1], "recent": deque([1, 2])}, live)
    assert (live["counter"].count, live["losses"]) == (0, [])


def test_a_snapshot_shares_no_container_and_a_state_can_be_pickled():
    objects = {"progress": Progress(1, [1]), "seen": {1}, "counter": Counting([1])}
    state = pickle.loads(pickle.dumps(State(objects)))

    def go_on():
        state.objects["progress"].losses.clear()
        state.objects["seen"].clear()
        state.objects["counter"].count.clear()

    carry_from(state, live := {"progress": Progress(), "seen": set(), "counter": Counting()}, meanwhile=go_on)
    assert (live["progress"], live["seen"], live["counter"].count) == (Progress(1, [1]), {1}, [1])


@pytest.mark.parametrize(
    "content",
    [
        b"",
        bytes(100),
        pickle.dumps([1]),
        pickle.dumps({"a": {"__nbenv__": "no such kind", "value": 1}}),
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little") + b"abc",  # says that an exabyte follows
    ],
)
def test_garbage_is_damage(tmp_path, content):
    (tmp_path / "nbenv-state.pkl").write_bytes(content)
    with pytest.raises(Damaged, match=r"nbenv-state\.pkl cannot be loaded"):
        State({"a": []}).read(tmp_path)


def test_plain_values_load_no_library(machine):
    assert machine.run("""
        import collections
        env = nbenv.setup(show=False)
        env.checkpoints({"a": collections.deque([b"x"])}).save(1)
        env.checkpoints({"a": (live := collections.deque())}).restore()
        tell([list(live), [name for name in ("numpy", "torch", "jax", "mlx", "keras") if name in sys.modules]])
    """) == [["b'x'"], []]
