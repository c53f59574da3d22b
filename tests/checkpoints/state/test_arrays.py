"""States with NumPy's arrays and torch's tensors, in this process."""

import copy
import errno
import os
import pickle
import sys
from collections import OrderedDict

import pytest

from nbenv._checkpoints.state import array_file, global_rng
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from tests.checkpoints.state.common import carry, carry_from, restore, round_trip, save, spelled_out
from tests.rig import needs

pytestmark = pytest.mark.full


@pytest.fixture
def numpy():
    needs.module("numpy")
    return __import__("numpy")


@pytest.fixture
def torch():
    needs.module("torch")
    return __import__("torch")


def weights_of(model):
    return [value.tolist() for value in model.state_dict().values()]


def test_arrays_keep_their_types_in_one_file(numpy, tmp_path):
    needs.module("ml_dtypes")
    import ml_dtypes

    dtypes = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, numpy.longdouble, complex, bool, ">i4", "U3"]
    dtypes += ["S2", "datetime64[ms]", [("a", "f4"), ("b", "i1", (2,))]]
    values = [numpy.ones(shape, dtype) for dtype in dtypes for shape in ((), (), (0, 2), (2, 3), (2, 3))]
    values += [*(numpy.ones((), dtype)[()] for dtype in dtypes), numpy.dtype("f2"), numpy.arange(9)[::-2]]
    values += [numpy.asfortranarray(numpy.arange(6).reshape(2, 3))] * 2
    assert sorted(path.name for path in save({"values": values}, tmp_path)) == [array_file.NAME, "nbenv-state.pkl"]
    restore({"values": (back := [])}, tmp_path)
    carry_from(State({"values": values}), {"values": (detached := [])}, meanwhile=lambda: None)
    for each in (back, detached):
        assert spelled_out(each) == spelled_out(values)
        assert each[-1].flags.f_contiguous
        assert each[-1] is each[-2]


def test_many_small_arrays_are_a_few_records(numpy, tmp_path):
    values = [numpy.full(100, number) for number in range(3000)]
    save({"values": values}, tmp_path)
    restore({"values": (back := [])}, tmp_path)
    assert numpy.array_equal(back, values)
    assert back[0].base is None
    assert len(array_file.Stored(tmp_path).records_of(array_file.NAME)) == 3


def test_arrays_and_tensors_are_filled_in_place(numpy, torch):
    def build(value):
        table = numpy.full((2, 2), value)
        columns = {"x": table[:, 0], "y": table[:, 1]}
        with torch.inference_mode():
            inferred = torch.full((2,), value)
        tensors = [torch.full((2,), value), torch.full((), value, requires_grad=True), inferred]
        state = {
            "top": numpy.full(2, value),
            "tensor": tensors[0],
            "columns": columns,
            "deep": [({"of": tensors[1:]},)],
        }
        return state, [table, state["top"], *tensors]

    (saved, expected), (live, held) = build(1.0), build(0.0)
    carry(saved, live)
    assert spelled_out(held) == spelled_out(expected)


def test_what_cannot_be_filled_is_replaced_below_the_top_and_refused_at_it(numpy, torch):
    saved = [numpy.ones(3), numpy.ones(2, "f4"), numpy.arange(2.0), torch.ones(3), torch.arange(2.0)]
    live = [numpy.zeros(0), numpy.zeros(2), numpy.broadcast_to(0.0, 2), torch.zeros(0), torch.zeros(1).expand(2)]
    with pytest.raises(Misfit, match=r"'a' is an ndarray of float64 with the shape \(3,\), not an ndarray of .*\(0,\)"):
        carry({"a": saved[0]}, {"a": live[0]})
    with pytest.raises(TypeError, match="cannot be restored in place"):
        State({"a": live[2]})
    carry({"a": saved}, {"a": live})
    assert spelled_out(live) == spelled_out(saved)


@pytest.mark.parametrize("nested", [False, True])
def test_the_best_weights_do_not_overwrite_the_model_that_they_began_as(torch, nested):
    def build():
        model = torch.nn.Linear(2, 2)
        kept = {"best": dict(model.state_dict()), "view": model.weight.detach()[0]}
        return model, kept, {"a": kept, "b": {"model": model} if nested else model}

    (model, kept, saved), (live_model, live_kept, live) = build(), build()
    kept["best"] = dict(torch.nn.Linear(2, 2).state_dict())
    carry(saved, live)
    assert weights_of(live_model) == weights_of(model)
    assert spelled_out(live_kept) == spelled_out(kept)
    assert live_kept["view"].data_ptr() == live_model.weight.data_ptr()


def test_numpys_and_torchs_generators(numpy, torch):
    def build(seed):
        kinds = (numpy.random.PCG64, numpy.random.MT19937, numpy.random.Philox, numpy.random.SFC64)
        modern = [numpy.random.Generator(kind(seed)) for kind in kinds]
        return [*modern, numpy.random.RandomState(seed), torch.Generator().manual_seed(seed)]

    def draws(each):
        *numpys, own = each
        return [one.normal() for one in (*numpys, numpys[0].spawn(1)[0])], torch.rand(1, generator=own).item()

    draws(saved := build(1))
    live, made = build(2), round_trip(saved)
    carry({str(number): each for number, each in enumerate(saved)}, {str(n): each for n, each in enumerate(live)})
    assert draws(live) == draws(made) == draws(saved)
    with pytest.raises(Misfit, match="draws with PCG64"):
        carry({"a": saved[0]}, {"a": live[1]})


def test_refusals_come_early_and_their_advice_works(numpy, torch, monkeypatch):
    needs.module("ml_dtypes")
    record = numpy.zeros(1, [("a", __import__("ml_dtypes").bfloat16)])
    for value in (numpy.array([object()]), numpy.ma.masked_array([1]), record):
        with pytest.raises(TypeError, match=r"state\['a'\]\[0\]"):
            State({"a": [value]})
    Tagged = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Tagged", Tagged)  # where pickle looks for it
    tensor = torch.ones(2).as_subclass(Tagged)
    with pytest.raises(TypeError, match=r"state\['a'\]\[0\] holds a .*Tagged.*add_safe_globals"):
        State({"a": [tensor]})
    with torch.serialization.safe_globals([Tagged]):
        assert type(round_trip(tensor)) is Tagged
    state = State({"model": torch.nn.Linear(2, 2, device="meta")})  # it may yet be given its weights
    with pytest.raises(TypeError, match="has no values"):
        state.snapshot()


def test_a_lazy_layer_gets_its_weights(torch):
    state = State({"model": (model := torch.nn.LazyLinear(2))})
    model(torch.ones(3))
    carry_from(state, {"model": (live := torch.nn.LazyLinear(2))})
    assert weights_of(live) == weights_of(model)


def test_wrappers_at_any_depth_and_a_layer_that_is_called_module(torch, tmp_path):
    def build(wrap):
        return torch.nn.ModuleDict({"module": wrap(torch.nn.BatchNorm1d(2)), "head": wrap(torch.nn.Linear(2, 2))})

    plain, wrapped = build(lambda layer: layer), torch.nn.DataParallel(build(torch.nn.DataParallel))
    plain["module"](torch.randn(4, 2))
    carry({"model": plain}, {"model": wrapped})
    save({"model": wrapped}, tmp_path)
    restore({"model": (again := build(lambda layer: layer))}, tmp_path)
    assert weights_of(again) == weights_of(wrapped) == weights_of(plain)
    by_hand = torch.load(tmp_path / "nbenv-state.pt")
    assert list(by_hand) == ["model"]
    assert wrapped.load_state_dict(by_hand["model"])


def test_a_detached_snapshot_keeps_ties_and_uses_its_buffers_again(numpy, torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(50, 50, bias=False), torch.nn.Linear(50, 50, bias=False))
    model[1].weight = model[0].weight
    array, unusual = numpy.ones(1000), [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()]
    state = State({"model": model, "array": array, "more": [model[0].weight, torch.zeros(0), *unusual]})
    for expected_bytes in (18_000, 0):
        snapshot = state.snapshot()
        assert 0 <= snapshot.nbytes - expected_bytes < 100
        expected = copy.deepcopy([weights_of(model), array.tolist(), spelled_out(state.objects["more"])])
        snapshot.detach()
        for changed in (model[0].weight.data, array, *unusual):
            changed *= 2
        snapshot.write(tmp_path)
        restore(live := {"model": copy.deepcopy(model), "array": array * 0, "more": []}, tmp_path)
        assert [weights_of(live["model"]), live["array"].tolist(), spelled_out(live["more"])] == expected
        first, second = torch.load(tmp_path / "nbenv-state.pt")["model"].values()
        assert first.data_ptr() == second.data_ptr()
    assert len(pickle.dumps(state._buffers)) < 100
    state.release_buffers()
    assert state.snapshot().nbytes >= 18_000


def fine_tuned(torch, seed):
    torch.manual_seed(0)
    base = [torch.nn.Embedding(5000, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)]
    for layer in base[:2]:
        layer.requires_grad_(False)
    torch.manual_seed(seed)
    return torch.nn.Sequential(*base, torch.nn.Linear(4, 1))


def test_trainable_only_keeps_buffers_and_all_that_the_run_has_changed(torch, tmp_path):
    def stored(state):
        state.snapshot().write(tmp_path)
        return list(torch.load(tmp_path / "nbenv-state.pt")["model"])

    state = State({"model": (model := fine_tuned(torch, 1))}, trainable_only=True)
    model(torch.arange(3))
    model[2].weight.data += 1
    model[2].requires_grad_(False)  # trained, and then frozen
    expected = ["1.running_mean", "1.running_var", "1.num_batches_tracked", "2.weight", "3.weight", "3.bias"]
    assert stored(state) == expected
    model[0].weight.data[1234, 1] += 1e-6
    assert stored(state) == ["0.weight", *expected]

    again = State({"model": model}, trainable_only=True)  # the cell is run again, with the trained model
    again.put_back(again.read(tmp_path))
    assert stored(again) == ["0.weight", *expected]
    restore({"model": (fresh := fine_tuned(torch, 2))}, tmp_path)
    assert weights_of(fresh) == weights_of(model)


def test_trainable_only_refuses_another_base_and_another_adapter(torch, tmp_path):
    save({"model": fine_tuned(torch, 1)}, tmp_path, trainable_only=True)
    one_value, rows_swapped = fine_tuned(torch, 1), fine_tuned(torch, 1)
    one_value[0].weight[4999, 3] += 1e-6
    rows_swapped[0].weight[[0, 100]] = rows_swapped[0].weight[[100, 0]]
    for other in (one_value, rows_swapped, fine_tuned(torch, 1).half()):
        with pytest.raises(Misfit, match=r"on another base: 0\.weight has other values"):
            restore({"model": other}, tmp_path)
    with pytest.raises(Misfit, match=r"has no 4\.bias"):
        restore({"model": fine_tuned(torch, 1).append(torch.nn.Linear(1, 1))}, tmp_path)


def test_a_large_checkpoint_that_is_mostly_frozen_gets_a_note(torch):
    def note(frozen, trained, **options):
        weights = [torch.nn.Parameter(torch.empty(frozen << 18), False), torch.nn.Parameter(torch.empty(trained << 18))]
        return State({"model": torch.nn.ParameterList(weights)}, **options).snapshot().note

    assert note(60, 4).startswith("60 MiB of each checkpoint's 64 MiB are frozen")
    assert "trainable_only=True" in note(60, 4)
    assert note(60, 60) is note(10, 1) is note(60, 4, trainable_only=True) is None


def test_what_release_0_2_wrote_opens(numpy, torch, tmp_path):
    def tagged(kind, value):
        return {"__nbenv__": kind, "value": value}

    model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
    values = [
        tagged("array", 0),
        tagged("scalar", ["<f4", 0.5]),
        tagged("scalar", ["<U1", "a"]),
        tagged("set", [[1], None]),
    ]
    values += [tagged("defaultdict", [[(1, 2)], "<lambda>"]), tagged("path", "a/b"), OrderedDict(a=1)]
    log = {"losses": [1], "same": [1]}  # they were one list, but were stored as two
    torch.save({"model": model.state_dict(), "values": values, "log": log}, tmp_path / "nbenv-state.pt")
    numpy.save(tmp_path / "nbenv-array-0.npy", numpy.arange(3))
    live = {
        "model": torch.nn.Linear(2, 2),
        "values": [array := numpy.zeros(3, int)],
        "log": dict.fromkeys(log, losses := []),
    }
    restore(live, tmp_path)
    assert weights_of(live["model"]) == weights_of(model)
    assert array.tolist() == [0, 1, 2]
    assert live["values"][1:] == [0.5, "a", {1}, {1: 2}, type(tmp_path)("a/b"), {"a": 1}]
    assert live["log"]["losses"] is live["log"]["same"] is losses == [1]


def test_an_array_that_claims_to_be_huge_is_damage(numpy, tmp_path):
    save({"a": [numpy.ones(4)]}, tmp_path)
    file = tmp_path / array_file.NAME
    for content in (file.read_bytes().replace(b"(1, 4), }" + b" " * 14, b"(1, 400000000000000), }"), b"", bytes(200)):
        file.write_bytes(content)
        with pytest.raises(Damaged):
            restore({"a": []}, tmp_path)


def test_a_full_disk_is_named(numpy, tmp_path):
    needs.linux()
    os.symlink("/dev/full", tmp_path / array_file.NAME)
    with pytest.raises(OSError, match="No space left") as caught:
        save({"a": [numpy.ones(500_000)]}, tmp_path)
    assert caught.value.errno == errno.ENOSPC


def test_too_little_ram_is_never_damage(machine):
    needs.linux()
    needs.module("torch")
    errors = machine.run("""
        import resource, numpy, psutil, torch
        from nbenv._checkpoints.state.state import State
        torch.set_num_threads(1)
        errors, limits = [], resource.getrlimit(resource.RLIMIT_AS)
        for make in (torch.zeros, lambda count: numpy.zeros(count, "f4"), lambda count: "1234" * count):
            (folder := Path(str(len(errors)))).mkdir()
            (state := State({"a": [make(20_000_000)]})).snapshot().write(folder)
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 30_000_000, limits[1]))
            errors.append(error_of(lambda: state.read(folder)))
            resource.setrlimit(resource.RLIMIT_AS, limits)
        tell(errors)
    """)
    assert [error.partition(":")[0] for error in errors] == ["MemoryError"] * 3


class Gpus:
    """Stands in for the generators of torch.cuda, with the signatures of torch/cuda/random.py."""

    def __init__(self, torch, monkeypatch, count, current):
        self.states, self._current = [torch.full((16,), 99, dtype=torch.uint8) for _ in range(count)], current
        for name in ("is_initialized", "is_available"):
            monkeypatch.setattr(torch.cuda, name, lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device="cuda": self.states[self._index(device)].clone())
        monkeypatch.setattr(
            torch.cuda, "set_rng_state", lambda new, device="cuda": self.states[self._index(device)].copy_(new)
        )

    def _index(self, device):
        return self._current if device == "cuda" else device


@pytest.mark.parametrize(("count", "current", "expected"), [(3, 0, [0, 1, 2]), (4, 2, [0, 1, 2, 99]), (1, 0, [2])])
def test_every_gpus_generator(torch, monkeypatch, count, current, expected):
    for number, state in enumerate(Gpus(torch, monkeypatch, 3, current=2).states):
        state.fill_(number)
    saved = global_rng.capture()
    gpus = Gpus(torch, monkeypatch, count, current)
    global_rng.put_back(saved)
    assert [int(state[0]) for state in gpus.states] == expected


def test_a_checkpoint_that_needs_a_missing_library_is_not_damaged(numpy, tmp_path, monkeypatch):
    save({"a": [numpy.ones(1, __import__("ml_dtypes").bfloat16)]}, tmp_path)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(Misfit, match="it needs ml_dtypes"):
        restore({"a": []}, tmp_path)


def test_added_keys_are_undone_though_a_tensor_shares_the_memory_of_a_later_model(torch, tmp_path):
    model = torch.nn.Linear(2, 1)
    save({"run": {"best": torch.zeros(1, 2), "model": model}, "seen": {}}, tmp_path)
    state = State({"run": (run := {"best": model.weight.detach(), "model": model}), "seen": (seen := {})})
    seen["since"] = 1
    assert state.put_back(state.read(tmp_path), undoing=True) == []
    assert seen == {}
    assert not run["best"].any()
    assert model.weight.all()


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("change", ["assigned", "another slice", "swapped", "in place"])
def test_the_data_behind_a_slice_changes_only_if_the_run_changed_it(request, library, change):
    def begin():
        data = request.getfixturevalue(library).arange(8.0).reshape(4, 2)
        return data, {"centres": data[:2], "others": data[2:]}

    data, run = begin()
    state = State({"run": run})
    if change == "in place":
        run["centres"] += 10
    elif change == "swapped":
        run["centres"], run["others"] = run["others"], run["centres"]
    else:
        run["centres"] = run["centres"] + 10 if change == "assigned" else data[1:3]
    new_data, new_run = begin()
    carry_from(state, {"run": new_run})
    assert new_data.tolist() == data.tolist()
    assert {name: each.tolist() for name, each in new_run.items()} == {
        name: each.tolist() for name, each in run.items()
    }


def test_going_back_leaves_the_data_alone_whose_row_the_run_now_holds(numpy, tmp_path):
    data = numpy.arange(8.0).reshape(4, 2)
    run = {"best": numpy.zeros(2)}
    state = State({"run": run})
    state.snapshot().write(tmp_path)
    run["best"] = data[3]
    state.put_back(state.read(tmp_path))
    assert run["best"].tolist() == [0, 0]
    assert data[3].tolist() == [6, 7]
