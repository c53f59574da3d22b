"""Runs the quickstart notebook, kills its kernel, runs it again, and compares the end with a run without nbenv."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
from jupyter_client.blocking import BlockingKernelClient
from jupyter_client.manager import start_new_kernel

NOTEBOOK = nbformat.read(Path(__file__).with_name("quickstart.ipynb"), as_version=4)
_, SETUP, TRAINING, _ = (cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code")
RESULT = "print(losses, [weights.tolist() for weights in model.parameters()])"
PATIENCE = 300  # seconds


@contextmanager
def new_kernel(folder: str) -> Iterator[BlockingKernelClient]:
    manager, client = start_new_kernel(cwd=folder, extra_arguments=["--log-level=ERROR"])
    try:
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run(kernel: BlockingKernelClient, cell: str) -> str:
    """Returns the text that a cell has shown, with each display as it was last updated."""
    messages: list[dict] = []
    reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=PATIENCE)["content"]
    if reply["status"] != "ok":
        sys.exit("\n".join(reply["traceback"]))
    texts = {}
    for message in messages:
        if message["msg_type"] in ("stream", "display_data", "update_display_data"):
            output = message["content"]
            place = output.get("transient", {}).get("display_id", message["msg_id"])
            texts[place] = output.get("text") or output["data"].get("text/plain", "")
    return "\n".join(text.strip("\n") for text in texts.values())


def train_until_killed(folder: str) -> None:
    with new_kernel(folder) as kernel:
        process = psutil.Process(int(run(kernel, "import os; print(os.getpid())")))
        print(run(kernel, SETUP), flush=True)
        kernel.execute(TRAINING)
        began = time.monotonic()
        while not any(Path(folder).glob("*/model/checkpoint-*")):
            if time.monotonic() > began + PATIENCE:
                sys.exit("The loop has saved nothing.")
            time.sleep(0.1)
        time.sleep(1)
        process.kill()
        print(f"\nThe kernel was killed {time.monotonic() - began:.0f} seconds into the training cell.")


def train_to_the_end(folder: str, *cells: str) -> tuple[str, str]:
    """Returns what the cells have shown, and the losses and the weights."""
    with new_kernel(folder) as kernel:
        shown = "\n\n".join(run(kernel, cell) for cell in cells)
        print(shown)
        return shown, run(kernel, RESULT)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("1. Run all\n", flush=True)
        train_until_killed(folder)
        print("\n2. Run all again, in a new kernel\n", flush=True)
        shown, resumed = train_to_the_end(folder, SETUP, TRAINING)
        print("\n3. The same training without nbenv, and without a kill\n", flush=True)
        _, unbroken = train_to_the_end(folder, TRAINING.replace("env.loop", "").replace("time.sleep(0.03)", ""))
    if "Resumed at" not in shown or resumed != unbroken:
        sys.exit("\nThe training did not resume to the same result.")
    print("\nEvery loss and every weight is the same.")


if __name__ == "__main__":
    main()
