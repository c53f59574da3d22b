import itertools
import warnings

import pytest

import nbenv
from tests.machine.devices.claimed_devices import torch_claims

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("fresh")]

KINDS = ("cpu", "cuda", "multi-cuda", "mps")
ARCHITECTURES = [list(order) for count in range(5) for order in itertools.permutations(KINDS, count)]
REQUESTS = (None, *KINDS, "gpu", "multi-gpu", "GPU", "Cuda", "MULTI-GPU", "", "abacus")


def outcome(pick, architecture, request):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return list(map(str, pick(architecture, request))), [warning.category for warning in caught]
        except ValueError:
            return "ValueError"


@pytest.mark.parametrize("cuda", [0, 1, 2])
@pytest.mark.parametrize("mps", ["absent", "built", "available"])
def test_parity_with_metatrain(original, cuda, mps):
    theirs = original("metatrain/utils/devices.py").pick_devices
    with torch_claims(cuda=cuda, mps_built=mps == "built", mps=mps == "available"):
        for architecture, request in itertools.product(ARCHITECTURES, REQUESTS):
            expected = outcome(theirs, architecture, request)
            # Its listed fault: `gpu` becomes cuda even where the architecture takes only another GPU.
            if (request or "").lower() == "gpu" and cuda and "cuda" not in architecture:
                assert expected == "ValueError"
                others = (outcome(theirs, architecture, other) for other in ("mps", "multi-cuda"))
                expected = next((each for each in others if each != "ValueError"), "ValueError")
            assert outcome(nbenv.pick_devices, architecture, request) == expected, (architecture, request)


@pytest.mark.parametrize(
    ("architecture", "request_", "devices", "warned"),
    [
        (["multi-cuda"], "gpu", ["cuda:0", "cuda:1"], 0),
        (["cuda", "multi_gpu"], "cuda", ["cuda"], 1),
        (["cuda", "multi-cuda"], "cuda:1", ["cuda:1"], 0),
        (["CUDA", "Cpu"], None, ["cuda"], 0),
        (["xpu", "cpu"], "gpu", ["xpu"], 0),
        (["xpu", "cuda"], "xpu:0", ["xpu:0"], 0),
        (["tpu", "cuda", "cpu"], "cpu", ["cpu"], 1),
    ],
)
def test_beyond_metatrain(architecture, request_, devices, warned):
    with torch_claims(cuda=2, xpu=1):
        assert outcome(nbenv.pick_devices, architecture, request_) == (devices, [UserWarning] * warned)


@pytest.mark.parametrize(
    ("architecture", "request_", "words"),
    [
        (["mps"], None, "runs on mps, and this machine has only cpu and cuda"),
        (["cpu"], "cuda", "the architecture does not run on cuda. Choose cpu"),
        (["multi-cuda", "cpu"], "multi-gpu", "fewer than two CUDA devices on this machine. Choose cpu"),
        (["cuda"], "cuda:1", "sees 1 cuda device, counted from 0"),
        (["cuda"], "cuda:x", "An index looks like"),
        (["cuda", "xla"], "tpu", "no xla device"),
    ],
)
def test_each_mismatch_has_its_own_words(architecture, request_, words):
    with torch_claims(cuda=1), pytest.raises(ValueError, match=words):
        nbenv.pick_devices(architecture, request_)


def test_a_warning_points_at_the_caller_and_a_lone_string_is_refused():
    with torch_claims(cuda=1), pytest.warns(UserWarning, match="prefers cuda") as caught:
        nbenv.pick_devices(["cuda", "cpu"], "cpu")
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="list of names"):
        nbenv.pick_devices("cuda")
