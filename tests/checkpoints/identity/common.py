"""Runs a program, and then an edited one in the same folder. The oracle is the edited program without nbenv."""

import re
import textwrap


def edited(code, *pairs):
    code = textwrap.dedent(code)
    for before, after in zip(pairs[::2], pairs[1::2], strict=True):
        assert before in code
        code = code.replace(before, after)
    return code


def require_a_new_run(programs, code, pairs, words):
    """Also undoes the edit, which must resume the first run."""
    changed, folder = edited(code, *pairs), programs.new_folder()
    first, plain = programs.run(code, folder), programs.run(changed, is_plain=True)
    second = programs.run(changed, folder)
    assert (first.error, plain.error, second.error) == ("", "", "")
    assert (second.result, second.ticks) == (plain.result, plain.ticks), second.said
    assert re.search(f"A new run, since {words}", second.said), second.said
    assert programs.run(code, folder)[:3] == (first.result, "", 0)
    return folder


def require_a_resume(programs, code, pairs, *, kill=3, is_exact=True):
    changed, folder = edited(code, *pairs), programs.new_folder()
    killed, plain = programs.run(code, folder, kill=kill), programs.run(changed, is_plain=True)
    resumed = programs.run(changed, folder)
    assert (killed.error, plain.error, resumed.error) == ("", "", "")
    assert resumed.ticks == plain.ticks - kill + 1, resumed.said
    assert "Resumed at" in resumed.said
    assert resumed.result == plain.result or not is_exact
    assert programs.run(changed, folder)[:3] == (resumed.result, "", 0)
