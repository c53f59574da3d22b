"""Takes the real module's steps in its order. Where that posts to Colab's service, this notes an event."""

import os

from google.colab import errors, output
from google.colab._message import outcome, record


def unassign():
    if not os.environ.get("TBE_RUNTIME_ADDR"):
        raise errors.RuntimeManagementError("Unable to find the runtime management service.")
    if outcome() == "cannot-unassign":  # an answer other than 200
        raise errors.RuntimeManagementError("Unable to request VM unassignment.")
    record("unassigned")  # it flushes nothing
    output.eval_js("google.colab.kernel.disconnect();", ignore_result=True)
