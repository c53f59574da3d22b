"""The first save checks that each object can take its own state back, and changes none."""

import copy
import random
import threading

import pytest

import nbenv


class Meter:
    def __init__(self):
        self.values, self.loads = [1], 0

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        type(self).calls += 1
        self.loads += 1
        self.values.append(random.random())
        self.values = state["values"]

    calls = 0


class Mistyped(Meter):
    def load_state_dict(self, state):
        self.values = state["value"]


def save_by_hand(checkpoints):
    checkpoints.save(1)


def save_with_files(checkpoints):
    with checkpoints.saving(1) as folder:
        (folder / "notes.txt").write_text("mine")


def save_in_a_loop(checkpoints):
    for _ in checkpoints.loop(range(5), every=0):
        pass


@pytest.mark.parametrize("save", [save_by_hand, save_with_files, save_in_a_loop])
def test_an_object_that_refuses_its_state_is_named_at_the_first_save_which_is_kept(env, save):
    checkpoints = env.checkpoints({"run": {"meter": Mistyped()}})
    with pytest.raises(nbenv.NbenvError, match=r"'run'\['meter'\] does not take back .*KeyError: 'value'"):
        save(checkpoints)
    assert checkpoints.latest().step == 1


def test_the_check_is_made_once_and_changes_nothing(env, monkeypatch):
    monkeypatch.setattr(Meter, "calls", 0)
    checkpoints, before = env.checkpoints({"meter": (meter := Meter())}), random.getstate()
    checkpoints.save(1)
    checkpoints.save(2)
    assert (Meter.calls, meter.loads, meter.values, random.getstate()) == (1, 0, [1], before)


def test_an_object_that_cannot_be_copied_is_saved_unchecked(env):
    meter = Mistyped()
    meter.lock = threading.Lock()
    assert env.checkpoints({"meter": meter}).save(1).step == 1


@pytest.mark.full
@pytest.mark.parametrize("width", [4, 1024], ids=["small", "too large to copy"])
def test_a_layer_that_gives_a_key_which_it_does_not_take(env, torch, width):
    class Scaled(torch.nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}scales"] = torch.ones(1)

    with pytest.raises(nbenv.NbenvError, match=r"'model' does not take back .*Unexpected key.*0\.scales"):
        env.checkpoints({"model": torch.nn.Sequential(Scaled(width, width))}).save(1)


@pytest.mark.full
def test_a_large_average_that_reads_its_values_as_it_loads_is_neither_refused_nor_touched(env, torch):
    class Average:
        def __init__(self):
            self.weights = torch.rand(1024, 1024)

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights.zero_()
            assert float(state["weights"].sum()) > 0

    average = Average()
    before = copy.deepcopy(average.weights)
    env.checkpoints({"average": average}).save(1)
    assert average.weights.equal(before)


shared = []


class OfAGlobal:
    def state_dict(self):
        return {"shared": shared}

    def load_state_dict(self, state):
        self.take(state)

    def take(self, state):
        shared.extend(state["shared"])


def test_an_object_that_loads_into_what_a_copy_would_share_is_left_alone(env):
    shared[:], held = [1], [1]

    class OfAClosure(Meter):
        def load_state_dict(self, state):
            held.append(2)

    class OfItsClass(Meter):
        rows = held

        def load_state_dict(self, state):
            self.rows.append(3)

    env.checkpoints({"a": OfAGlobal(), "b": OfAClosure(), "c": OfItsClass()}).save(1)
    assert (shared, held) == ([1], [1])


@pytest.mark.full
def test_an_optimizer_around_another_is_not_refused_for_what_its_copy_lacks(env, torch):
    class Outer(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})
            self.inner = torch.optim.SGD(self.param_groups, 0.1)

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.inner.param_groups = self.param_groups

    assert env.checkpoints({"optimizer": Outer(torch.nn.Linear(2, 2).parameters())}).save(1).step == 1
