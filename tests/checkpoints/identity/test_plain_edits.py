"""An edit gives what the edited program gives without nbenv, and what is no edit resumes."""

import json
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.checkpoints.conftest import serving
from tests.checkpoints.identity.common import edited, require_a_new_run, require_a_resume

pytestmark = [pytest.mark.spawns, pytest.mark.stack]
programs = serving()

PROGRAM = """
import argparse, dataclasses, datetime, functools, logging, os, random, tempfile, time, uuid
from tqdm import tqdm
random.seed(0)
EPOCHS, RATE, PROMPT = 5, 0.5, "a secret prompt"
config = {"width": 2, "epochs": 5, "note": "x"}
args = argparse.Namespace(decay=0.9, epochs=5, workers=2)
@dataclasses.dataclass
class Agent:
    gain: float = 1.5
    unused: int = 0
    LIMIT = 9
    def act(self, x): return min(self.gain * x, self.LIMIT)
    def plot(self): return "a plot"
def scaled(by):
    def scale(x, offset=1): return by * x + offset
    return scale
agent, scale, square, dice = Agent(), scaled(3), lambda x: x * x, random.Random(4)
halve, prices = functools.partial(pow, exp=0.5), {"Ann Smith": 1, "Bob": 2}
data, total, log = [1, 2, 3] * 10, 0, []
began, device, out = time.time(), "cpu", os.path.join(tempfile.mkdtemp(), "run")
for epoch in env.loop(range(EPOCHS)):
    print("tick")
    for x in data:
        total = args.decay * total + RATE * agent.act(x) * config["width"] + random.random() + dice.random()
    log.append((scale(total), square(epoch), halve(4), len(PROMPT), sum(prices.values()), device != "", out != ""))
    log.append(time.time() - began < 600)
result = total, log
"""
EDITS = {
    "RATE is 0.25 and was 0.5": ("5, 0.5,", "5, 0.25,"),
    "PROMPT has changed": ("a secret prompt", "another"),
    r"config\['width'\] is 3 and was 2": ('"width": 2', '"width": 3'),
    "args's decay is 0.8 and was 0.9": ("0.9", "0.8"),
    "[aA]gent's gain is 2.5 and was 1.5": ("1.5", "2.5"),
    "Agent's LIMIT is 2 and was 9": ("= 9", "= 2"),
    r"the code of Agent.act\(\) has changed": ("min(", "max("),
    "scale's by is 4 and was 3": ("scaled(3)", "scaled(4)"),
    "scale's offset is 2 and was 1": ("offset=1", "offset=2"),
    r"the code of square\(\) has changed": ("x * x", "x + x"),
    "halve's exp is 2 and was 0.5": ("exp=0.5", "exp=2"),
    "prices has other values": ('"Bob": 2', '"Bob": 5'),
    "data has other values": ("[1, 2, 3] * 10", "[1, 2, 3] * 9 + [1, 2, 4]"),
    "total is 1 and was 0": ("* 10, 0,", "* 10, 1,"),
    "log has changed": ("0, []", "0, [7]"),
    "the seed is 1 and was 0": ("seed(0)", "seed(1)"),
    "the seed is 5 and was 4": ("Random(4)", "Random(5)"),
    "the loop's code has changed": ("+ random.random()", "- random.random()"),
    "the loop's code has changed.": ('print("tick")', 'print("tick"); print(data.pop(), log.append(1))'),
    "the loop ends at epoch 4 and had reached epoch 5": ("= 5, 0.5", "= 4, 0.5"),
    "the range starts or steps otherwise": ("range(EPOCHS)", "range(1, EPOCHS + 1)"),
}
NO_EDITS = {
    "nothing, though the time and the temporary folder are new": (),
    "comments and layout": ("    for x in data:", "    # a comment\n\n    for x in (\n  data):  # more"),
    "a docstring and annotations": ("def act(self, x): ", "def act(self, x: int) -> float: 'Acts.'; "),
    "more epochs": ("= 5, 0.5", "= 7, 0.5"),
    "more epochs in a config": ('"epochs": 5', '"epochs": 6', "range(EPOCHS)", 'range(config["epochs"])'),
    "more epochs in the arguments": ("epochs=5", "epochs=6", "range(EPOCHS)", "range(args.epochs)"),
    "a print": ('print("tick")', 'print("tick"); print(f"{epoch}/{EPOCHS}: {total / len(data):.2f}", end="")'),
    "a print now and then": ("    for x in", "    if epoch % args.workers == 0: print(epoch)\n    for x in"),
    "a print in a method": ("def act(self, x): ", "def act(self, x): print(self.unused); "),
    "a timer": ("    for x in", "    t0 = time.time(); took = time.time() - t0; print(took)\n    for x in"),
    "a variable that is only printed": (
        "    log.append(time",
        "    mean = total / EPOCHS; print(mean)\n    log.append(time",
    ),
    "a count for a print": ("for x in data:", "for i, x in enumerate(data):\n        if i % 9 == 0: print(i)"),
    "a function that only prints": (
        "def scaled",
        "def report(n): print(n)\ndef scaled",
        '"tick")',
        '"tick"); report(EPOCHS)',
    ),
    "a logger": ("    for x in", "    logging.info('epoch %d', epoch)\n    for x in"),
    "a bar": ("in data:", "in tqdm(data, disable=True):"),
    "a bar with a name": (
        "for x in data:",
        "pbar = tqdm(data, disable=True)\n    for x in pbar:\n        pbar.set_postfix(x=x)",
    ),
    "the loop's own options": ("range(EPOCHS))", "range(EPOCHS), desc='training', progress=False)"),
    "settings that nothing reads": ('"x"', '"y"', "workers=2", "workers=0", "unused: int = 0", "unused: int = 1"),
    "a method that nothing calls": ("a plot", "another plot"),
    "another device": ('"cpu"', '"cuda:0"'),
    "code above and below": ("result =", "extra = 1\nresult =", "began,", "unrelated = [1]\nbegan,"),
    "a function that has moved": ("def scaled", "\n\n\ndef scaled"),
}


@pytest.mark.parametrize("words", EDITS)
def test_an_edit_is_a_new_run_that_says_why(programs, words):
    require_a_new_run(programs, PROGRAM, EDITS[words], words)


@pytest.mark.parametrize("name", NO_EDITS)
def test_what_is_no_edit_resumes(programs, name):
    require_a_resume(programs, PROGRAM, NO_EDITS[name])


@pytest.mark.parametrize(
    "value",
    [
        "f'runs/{datetime.datetime.now():%Y%m%d-%H%M%S-%f}'",
        "str(datetime.datetime.now())",
        "uuid.uuid4().hex",
        "str(time.time_ns())",
        "datetime.datetime.now()",
        "time.time() + 3600",
        "time.time_ns()",
        "time.perf_counter()",
        "time.process_time()",
        "uuid.uuid4().hex[:8]",
        "time.strftime('runs/%Y-%m-%d/%H-%M-%S')",
        "tempfile.mkdtemp(prefix='mine')",
        "'sk-' + os.urandom(16).hex()",
    ],
)
def test_what_only_names_this_run_is_no_edit(programs, value):
    require_a_resume(programs, edited(PROGRAM, 'os.path.join(tempfile.mkdtemp(), "run")', f"0; out = {value}"), ())


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    edits=st.lists(st.sampled_from(sorted(EDITS)), max_size=2, unique=True),
    others=st.lists(st.sampled_from(sorted(NO_EDITS)), max_size=4, unique=True),
    kill=st.integers(2, 6),
)
def test_any_mix_of_edits_gives_the_edited_result_and_any_other_repeats_nothing(programs, edits, others, kill):
    code, is_edited = PROGRAM, False
    for name in (*edits, *others):
        pairs = {**EDITS, **NO_EDITS}[name]
        if all(before in code for before in pairs[::2]):
            code, is_edited = edited(code, *pairs), is_edited or name in EDITS
    killed = programs.run(PROGRAM, folder := programs.new_folder(), kill=kill)
    plain, outcome = programs.run(code, is_plain=True), programs.run(code, folder)
    assert (outcome.error, outcome.result) == ("", plain.result)
    assert is_edited or outcome.ticks == plain.ticks - killed.ticks + (killed.result is None), outcome.said


def test_code_without_a_source_is_known_by_its_instructions(programs):
    def under_exec(code):
        return f"exec({code!r})"

    programs.run(under_exec(PROGRAM), folder := programs.new_folder(), kill=3)
    same = edited(PROGRAM, *NO_EDITS["comments and layout"], '"tick")', '"tick"); print(epoch, len(data), EPOCHS)')
    assert programs.run(under_exec(same), folder).ticks == 3
    assert programs.run(under_exec(edited(PROGRAM, "min(", "max(")), folder).ticks == 5


def test_a_module_counts_as_it_was_loaded_and_not_as_its_file_is_now(programs):
    code = """
        import importlib, pathlib, sys
        sys.dont_write_bytecode = True
        pathlib.Path("helper.py").write_text("def step(x):\\n    return x + 1")
        import helper
        pathlib.Path("helper.py").write_text("def step(x):\\n    return x + 20")
        total = 0
        for n in env.loop(range(3)):
            print("tick"); total = helper.step(total)
        result = total"""
    require_a_new_run(programs, code, ("total = 0", "importlib.reload(helper); total = 0"), "the code of helper.step")


ITEMS = {
    "dates": "datetime.date(2024, 1, 1 + n)",
    "ids": "uuid.UUID(int=n)",
    "objects": "types.SimpleNamespace(text=str(n))",
    "a class of the user's": "Row(n)",
    "chat rows": "[{'messages': [{'role': 'user', 'content': [{'text': str(n)}]}]}]",
    "decimals and sets": "(decimal.Decimal(n), {str(n), 'a', 'b'})",
    "bytes": "bytes([n])",
}
JOB = """
import datetime, decimal, itertools, types, uuid
class Row:
    def __init__(self, n): self.n = n
    def __repr__(self): return str(self.n)
items, results = [{} for n in range(0, 4)], []
for item in env.loop(items):
    print("tick"); results.append(sorted(repr(item)))
result = results"""


@pytest.mark.parametrize("name", ITEMS)
def test_items_of_any_type_count_by_their_content(programs, name):
    code = JOB.format(ITEMS[name])
    require_a_new_run(programs, code, ("range(0, 4)", "range(1, 6)"), "the items that were done are no longer")
    require_a_resume(programs, code, ("range(0, 4)", "range(0, 6)"))


@pytest.mark.parametrize(
    "head",
    [
        "item in env.loop(zip(items, itertools.count()))",
        "item in env.loop(map(repr, items))",
        "item in env.loop(each for each in items)",
        "item in env.loop(dict(enumerate(items)).values())",
        "at in env.loop(range(len(items))):\n    item = items[at]\n    if 0",
    ],
)
def test_what_the_items_are_made_from_may_grow_but_not_change(programs, head):
    code = edited(
        JOB.format("Row(n)"),
        "item in env.loop(items)",
        head,
        "if 0:\n" * ("if 0" in head),
        "if 0: pass\n" * ("if 0" in head),
    )
    require_a_new_run(programs, code, ("range(0, 4)", "range(1, 6)"), "")
    require_a_resume(programs, code, ("range(0, 4)", "range(0, 6)"))


def test_data_that_is_drawn_anew_is_a_new_run_that_names_it_and_the_cause(programs):
    code = """
        import os
        split, seen = list(os.urandom(20)), []
        for n in env.loop(range(2)): print("tick"); seen.append(split[0] + len(split))
        result = 0"""
    programs.run(code, folder := programs.new_folder())
    assert re.search("since split has other values.*set a seed.*ignore=", programs.run(code, folder).said)
    assert programs.run(edited(code, "range(2))", "range(2), ignore='split')"), folder).ticks == 0


def test_a_project_that_has_moved_resumes(programs):
    code = """
        files, seen = [env.paths.data / name for name in "abc"], []
        model = str(env.paths.model / "weights")
        for file in env.loop(files): print("tick"); seen.append((file.name, bool(model)))
        result = seen"""
    programs.run(code, folder := programs.new_folder(), kill=3)
    assert programs.run(code, folder.rename(folder.with_name("elsewhere")))[1:3] == ("", 1)


def take_hours(folder):
    """Has the runs in a folder say that they have taken three hours, and keeps their manifests true."""
    for file in folder.rglob("nbenv-run.json"):
        file.write_text(re.sub(r'"seconds": [\d.]+', '"seconds": 10800', file.read_text()))
        manifest = json.loads((path := file.with_name("nbenv-manifest.json")).read_text())
        manifest["files"][file.name] = file.stat().st_size
        del manifest["checksums"][file.name]
        path.write_text(json.dumps(manifest))


DECAYING = """
rate, step, seen = 1.0, 1, []
for n in env.loop(range(4)):
    print("tick"); seen.append((rate, step)); rate /= 2
result = seen"""


def test_a_long_run_is_asked_about_and_goes_on_with_the_edit(programs):
    programs.run(DECAYING, folder := programs.new_folder(), kill=3)
    take_hours(folder)
    code = edited(DECAYING, "1.0, 1,", "8.0, 2,")
    asked = programs.run(code, folder)
    assert re.search('taken 3 h.*rate is 8 and was 1, and step is 2 and was 1.*"continue".*"new"', asked.error)
    going_on = programs.run(edited(code, "range(4))", "range(4), if_edited='continue')"), folder, kill=2)
    assert "It goes on with the edit: rate is 8" in going_on.said
    assert programs.run(code, folder)[:3] == ("[(1.0, 1), (0.5, 1), (8.0, 2), (4.0, 2)]", "", 1)
    assert "taken 3 h" in programs.run(DECAYING, folder).error
    clean = edited(code, "range(4))", "range(4), if_edited='new')")
    assert programs.run(clean, folder).result == programs.run(code, is_plain=True).result
    assert programs.run(code, folder)[:3] == (programs.run(code, is_plain=True).result, "", 0)
    assert "It was edited at step 2" in programs.run("result = env.experiments()", folder).result


def test_going_on_with_a_run_that_has_ended_is_remembered(programs):
    programs.run(DECAYING, folder := programs.new_folder())
    code = edited(DECAYING, "1.0, 1,", "1.0, 2,")
    programs.run(edited(code, "range(4))", "range(4), if_edited='continue')"), folder)
    assert programs.run(edited(code, "range(4)", "range(5)"), folder)[1:3] == ("", 1)


SEVERAL = """
import os
def train(weight, rate):
    for epoch in env.loop(range(2)):
        print("tick"); weight = weight * rate + 1
    return weight
def draw():
    drawn = []
    for n in env.loop(range(1)):
        print("tick"); drawn.append(os.urandom(8))
    return drawn
first = train(1, 2)
second = train(first, 3)
sweep = {rate: train(0, rate) for rate in (5, 6)}
lengths = []
for text in env.loop(["a", "bc"]):
    print("tick"); lengths.append(len(text))
result = first, second, sorted(sweep.items()), lengths, draw() != draw()"""


@pytest.mark.parametrize(
    ("pairs", "ticks"),
    [
        (("train(1, 2)", "train(1, 4)"), 4),
        (("first, 3", "first, 4"), 2),
        (("(5, 6)", "(7, 6, 5)"), 2),
        (("first = ", "train(9, 9)\nfirst = "), 2),
        (('"bc"', '"bc", "def"'), 1),
    ],
)
def test_of_several_loops_only_those_that_an_edit_reaches_run_again(programs, pairs, ticks):
    assert programs.run(SEVERAL, folder := programs.new_folder()).ticks == 12
    code = edited(SEVERAL, *pairs)
    assert programs.run(code, folder)[:3] == (programs.run(code, is_plain=True).result, "", ticks)
    assert programs.run(code, folder).ticks == 0
    assert programs.run(SEVERAL, folder).ticks == 2 * ("def" in pairs[1])


def test_the_folders_read_well_and_hold_none_of_the_users_texts(programs):
    folder = require_a_new_run(programs, PROGRAM, EDITS["RATE is 0.25 and was 0.5"], "RATE")
    for words in ("PROMPT has changed", "prices has other values", "the loop's code has changed"):
        programs.run(edited(PROGRAM, *EDITS[words]), folder)
    assert "ZeroDivisionError" in programs.run(edited(PROGRAM, '"tick")', '"tick"); 1 / 0'), folder).error
    names = [name[:-5] for name in sorted(os.listdir(folder / "p/model")) if name.startswith("run-")]
    assert names == ["run-2-RATE=0.25", "run-3-PROMPT", "run-4-PROMPT", "run-5-edited"]
    assert not list(folder.rglob("starting-*"))
    records = "".join(file.read_text() for file in folder.rglob("nbenv-[mr][au]n*.json"))
    assert "config['width']" in records
    assert not re.search("secret|another|Ann|Bob", records)


def test_the_run_that_was_used_last_is_the_one_that_latest_means(programs):
    folder = require_a_new_run(programs, PROGRAM, EDITS["RATE is 0.25 and was 0.5"], "RATE")
    asking = "result = env.checkpoints().latest().path.parent.name"
    assert programs.run(asking, folder).result == "'model'"
    programs.run(edited(PROGRAM, *EDITS["RATE is 0.25 and was 0.5"]), folder)
    assert programs.run(asking, folder).result.startswith("'run-2-RATE=0.25-")


def test_two_runs_that_begin_at_once_get_a_folder_each(programs):
    code = """
        if not (other := __import__("os").fork()): rate = 1
        else: rate = 2
        import os, time
        total = 0
        for n in env.loop(range(2), ignore="other"):
            open(f"began-{rate}", "w")
            while not (os.path.exists("began-1") and os.path.exists("began-2")): time.sleep(0.01)
            total += rate
        os.waitpid(other, 0) if other else os._exit(0)
        result = sorted(run.settings["rate"] for run in env.experiments())"""
    assert programs.run(code)[:2] == ("[1, 2]", "")


def test_a_log_that_an_edited_run_has_added_to_loses_no_line_when_the_edit_is_undone(programs):
    code = """
        for n in env.loop(range(3)):
            print("tick")
            with open("log", "a") as log: log.write("a")
        result = open("log").read()"""
    programs.run(code, folder := programs.new_folder(), kill=2)
    programs.run(edited(code, 'write("a")', 'write("b")'), folder)
    assert programs.run(code, folder).result == "'abbbaa'"


def test_a_file_that_the_loop_reads_counts_by_its_content(programs):
    code = """
        import gzip, pathlib, time
        for name in "abcd": pathlib.Path(name).write_bytes(gzip.compress(b"some text", mtime=time.time_ns() % 10**9))
        pathlib.Path("cache").touch()
        texts = []
        for name in env.loop("abcd"):
            pathlib.Path("cache").read_text()
            if name == "c": pathlib.Path("cache").write_text("filled")
            print("tick"); texts.append(gzip.open(name).read())
        result = texts"""
    require_a_new_run(programs, code, ("some text", "same text"), ".*/a has changed")
    require_a_resume(programs, code, ())


MORE = """
import enum, os, random
os.environ["MODEL"] = "small"
class Label(enum.Enum): YES, NO = 1, 2
class Agent:
    def __init__(self, rate, seed): random.seed(seed)
def tool():
    "Adds numbers."
def one_epoch(epoch, epochs, config):
    print(f"{epoch}/{epochs}")
    return config["width"]
epochs, config, order, answer_key, seen = 4, {"width": 1, "note": "a"}, {"a": 1, "b": 2}, "gold_label_of_rater_1", []
Agent(0.1, 5)
for epoch in env.loop(range(epochs)):
    print("tick"); share = epoch / 2; print(share)
    seen += [one_epoch(epoch, epochs, config), os.environ["MODEL"], tool.__doc__, answer_key, random.random()]
    seen += [each.value for each in Label] + [key for key in order]
result = seen, share"""


@pytest.mark.parametrize(
    "pairs",
    [
        ("small", "large"),
        ("1, 2\n", "1, 3\n"),
        ("Adds", "Sums"),
        ('"a": 1, "b": 2', '"b": 2, "a": 1'),
        ("rater_1", "rater_2"),
        ("0.1, 5", "0.1, 6"),
        ("epoch / 2", "epoch / 4"),
    ],
)
def test_what_reaches_the_loop_in_a_roundabout_way_counts(programs, pairs):
    require_a_new_run(programs, MORE, pairs, "")


def test_what_a_function_is_given_and_only_prints_or_never_reads_does_not(programs):
    require_a_resume(programs, MORE, ("seen = 4,", "seen = 6,", '"note": "a"', '"note": "b"'))


def test_a_function_that_seeds_by_the_clock_sets_no_seed(programs):
    code = edited(PROGRAM, "random.seed(0)", "def shake(): random.seed(time.time())\nshake()")
    require_a_resume(programs, code, (), is_exact=False)


def test_an_id_as_a_key_is_no_edit_even_if_it_looks_round(programs):
    code = edited(PROGRAM, '"Ann Smith"', "139_876_543_208_000")
    require_a_resume(programs, code, ("139_876_543_208_000", "140_123_456_789_016"))
    require_a_new_run(programs, edited(PROGRAM, '"Bob": 2', '"Bob": 10**13'), ("10**13", "10**14"), "prices")
