"""A checkpoint cannot have anything else made than what a loop would have saved."""

import subprocess

import pytest

from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.variables.library_objects import put_together


@pytest.mark.parametrize("parts", [("error", subprocess.Popen, (), {}), ("booster", dict, {}), ("sklearn", print, ())])
def test_another_maker_is_refused(parts):
    with pytest.raises(Misfit):
        put_together(parts)
