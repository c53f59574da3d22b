"""The hosts' own stores of secrets. A platform's row names its reader."""

from __future__ import annotations

import importlib
import multiprocessing
from typing import NamedTuple

from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_shell, is_colab_shell


class Answer(NamedTuple):
    value: str | None = None
    advice: str = ""  # without a value: why, and where to click
    timed_out: bool = False  # the advice is then that of `when_silent()`


def ask_vault(platform: Platform, name: str) -> Answer:
    if platform.vault is None:
        return Answer()
    try:
        return {"colab": _ask_colab, "kaggle": _ask_kaggle}[platform.vault](name, platform)
    except Exception as error:  # only its kind is told, since its text may quote the vault's reply
        advice = f"{platform.label}'s secrets cannot be read ({type(error).__name__}). See {platform.secrets_menu}."
        return Answer(advice=advice)


def when_silent(platform: Platform) -> str:
    """Words the advice for a vault that has timed out."""
    label, menu = platform.label, platform.secrets_menu
    if platform.vault == "colab":
        return f"{label}'s secrets did not answer. They work only in {label}'s own page, under {menu}."
    return f"{label}'s secrets ({menu}) did not answer. Switch on {platform.internet_menu}."


def _ask_colab(name: str, platform: Platform) -> Answer:
    menu = platform.secrets_menu
    # The reply comes from the browser, to the kernel. A fork that listened for it would disturb the kernel's socket.
    if not is_colab_shell(current_shell()) or multiprocessing.parent_process():
        return Answer(advice=f"Only a cell can read {menu}. Call `env.secret({name!r})` there before this starts.")
    userdata = importlib.import_module("google.colab.userdata")
    try:
        return Answer(userdata.get(name), f"It is empty. Give it a value under {menu}.")
    except userdata.SecretNotFoundError:
        return Answer(advice=f"Add it under {menu}, and switch on its Notebook access.")
    except userdata.NotebookAccessError:
        return Answer(advice=f"Colab has it, but not for this notebook. Switch on its Notebook access under {menu}.")
    except userdata.TimeoutException:
        return Answer(advice=when_silent(platform), timed_out=True)


def _ask_kaggle(name: str, platform: Platform) -> Answer:
    menu = platform.secrets_menu
    client = importlib.import_module("kaggle_secrets")
    attach = f"Add it under {menu}, and tick its box to attach it to this notebook."
    try:
        return Answer(client.UserSecretsClient().get_secret(name), f"It is empty. Give it a value under {menu}.")
    except client.BackendError:
        return Answer(advice=attach)
    except ConnectionError as error:
        # The client calls every HTTP error a ConnectionError too. A secret that is not attached gets a 400.
        status = getattr(error.__cause__, "code", None)
        if status in (401, 403):
            return Answer(advice=f"Kaggle no longer accepts this session ({status}). Stop it, and start a new one.")
        if status in (408, 429) or (status or 0) >= 500:
            return Answer(advice=f"Kaggle's secrets ({menu}) are busy or down ({status}). Try again in a minute.")
        if status:
            return Answer(advice=attach)
        cause = getattr(error.__cause__, "reason", error.__cause__)
        return Answer(advice=when_silent(platform), timed_out=isinstance(cause, TimeoutError))
