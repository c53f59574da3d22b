"""A run whose weights turn into NaN keeps its last finite checkpoint, and never goes on from a later one silently."""

import pytest

from tests.checkpoints.loop.test_loops import Fuse, as_in_a_new_process, steps
from tests.rig import needs

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:nbenv")]


@pytest.fixture
def numpy():
    needs.module("numpy")
    return __import__("numpy")


def test_a_loop_names_the_place_and_goes_back_to_the_last_finite_weights(env, torch):
    def run(bad_batch):
        as_in_a_new_process()
        model, fuse = torch.nn.Linear(2, 1), Fuse()
        for epoch in env.loop(range(3), every=0, if_edited="continue"):
            for batch in env.loop(range(3)):
                fuse((epoch, batch))
                model.weight.data[0, 0] *= float("inf") if (epoch, batch) == bad_batch else 0.5
        return bool(model.weight.isfinite().all()), fuse.worked[0]

    with pytest.warns(UserWarning, match="`model` hold NaN or infinity after epoch 2 of 3, batch 2 of 3") as told:
        assert run(bad_batch=(1, 1)) == (False, (0, 0))
    assert len(told) == 1
    assert "finite after epoch 2 of 3, batch 1 of 3" in str(told[0].message)
    assert [step for step, _ in steps(env.checkpoints())] == [4, 7, 8, 9]
    with pytest.warns(UserWarning, match="goes back to checkpoint-4, the last with finite weights"):
        assert run(bad_batch=None) == (True, (1, 1))
    assert (env.paths.model / "checkpoints.earlier-1/checkpoint-9").is_dir()


def test_by_hand_and_with_arrays(env, numpy):
    checkpoints = env.checkpoints({"run": (run := {"w": numpy.ones(4), "best": float("inf")})}, keep=1)
    checkpoints.save(1)
    run["w"] = run["w"] * numpy.nan
    with pytest.warns(UserWarning, match="`run` hold NaN or infinity after step 2"):
        checkpoints.save(2)
    checkpoints.save(3)
    assert steps(checkpoints) == [(1, None), (3, None)]
    with pytest.warns(UserWarning, match="goes back to checkpoint-1"):
        assert checkpoints.restore() == 1
    assert run["w"].tolist() == [1] * 4
    assert checkpoints.restore(3) == 3


def test_with_no_finite_checkpoint_the_resume_says_so(env, torch):
    checkpoints = env.checkpoints({"model": (model := torch.nn.Linear(1, 1))})
    model.bias.data.fill_(float("nan"))
    with pytest.warns(UserWarning, match="hold NaN"):
        checkpoints.save(1)
    with pytest.warns(UserWarning, match="No checkpoint is from before that"):
        assert checkpoints.restore() == 1


def test_nan_and_infinity_that_are_meant_are_no_divergence(env, torch, numpy):
    model, results, scores = torch.nn.Linear(2, 2), numpy.full(8, numpy.nan), numpy.zeros(8)
    model.register_buffer("mask", torch.full((2, 2), -torch.inf))
    for number in env.loop(range(6), every=0):
        model.bias.data += 1
        results[number], scores[0], best = number, numpy.nan, torch.tensor(torch.inf)
    assert [step for step, _ in steps(env.checkpoints())] == [4, 5, 6]
    assert best.isinf()
