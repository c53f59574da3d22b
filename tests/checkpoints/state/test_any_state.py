"""Any state is either refused when it is given, or comes back equal, in its types too."""

from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbenv._checkpoints.state.state import State
from tests.checkpoints.state.common import carry_from, spelled_out
from tests.checkpoints.state.test_values import Colour, Pair, Point, Progress, Subclass
from tests.rig import needs

pytestmark = pytest.mark.full


def values():
    """Returns a strategy for values that must be taken, and one for those that may be refused."""
    import hypothesis.extra.numpy as arrays
    import ml_dtypes
    import numpy
    import torch

    keys = st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.text(max_size=3), st.binary(max_size=3), st.just("__nbenv__")),
        *(st.fractions(), st.dates(), st.just(Colour.RED), st.builds(Point, st.integers()), st.tuples(st.integers())),
    )
    shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    numbers = arrays.arrays("f4", shapes, elements=st.integers(-5, 5))
    dtypes = st.sampled_from([torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64])
    leaves = st.one_of(
        *(keys, st.floats(), st.complex_numbers(), st.decimals(), st.datetimes(), st.timedeltas()),
        *(st.sets(keys, max_size=3), st.frozensets(keys, max_size=3), st.builds(bytearray, st.binary(max_size=3))),
        arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(max_len=3), shapes),
        arrays.scalar_dtypes().flatmap(arrays.from_dtype),
        numbers.map(lambda array: array.astype(ml_dtypes.bfloat16).T),
        st.builds(lambda array, dtype: torch.from_numpy(array).to(dtype), numbers, dtypes),
    )
    doubtful = st.sampled_from(
        [len, object(), Subclass(), numpy.array([None]), numpy.ma.masked_array([1]), memoryview(b"a"), slice(1), ...]
    )

    def containers(items):
        lists, dicts = st.lists(items, max_size=3), st.dictionaries(keys, items, max_size=3)
        return st.one_of(
            *(
                lists,
                lists.map(tuple),
                lists.map(deque),
                items.map(lambda item: [item, item]),
                dicts,
                dicts.map(OrderedDict),
            ),
            *(dicts.map(Counter), dicts.map(lambda content: defaultdict(set, content)), st.builds(Pair, items, items)),
            *(st.builds(Progress, items, items), st.builds(Point, items), st.builds(SimpleNamespace, a=items)),
        )

    return st.recursive(leaves, containers, max_leaves=8), st.recursive(leaves | doubtful, containers, max_leaves=4)


def test_any_state():
    needs.module("torch")
    needs.module("ml_dtypes")
    taken, doubtful = values()
    outcomes = Counter()

    @settings(suppress_health_check=list(HealthCheck))
    @given(taken, doubtful, st.booleans())
    def check(value, other, is_detached):
        objects = {"run": {"value": value, "other": other}}
        try:
            state = State(objects)
        except TypeError as refusal:
            assert "['other']" in str(refusal)
            outcomes["refused"] += 1
            del objects["run"]["other"]
            state = State(objects)
        live = {"run": {}}
        for _ in range(2):  # where there is nothing, and then into what the first time left
            carry_from(state, live, meanwhile=is_detached and (lambda: None))
            assert spelled_out(live) == spelled_out(objects)
        outcomes["all"] += 1

    check()
    assert 0 < outcomes["refused"] < outcomes["all"]
