"""The cells below a loop find the files that it has written, whatever the cells above it do to them in a rerun."""

import os

import pytest

from tests.checkpoints.conftest import serving

pytestmark = pytest.mark.spawns
programs = serving()

START = """
import os, pathlib, shutil, tempfile, time
def save(path, text): pathlib.Path(path).write_text(str(text))
def load(path): return pathlib.Path(path).read_text()
"""
# More than is carried when nothing shows a risk.
LARGE = START + "def save(path, text): pathlib.Path(path).write_text(str(text).ljust(17_000_000))\n"
ANY_SIZE = {
    "a temporary folder": """
with tempfile.TemporaryDirectory() as folder:
    best = os.path.join(folder, "best.pt"); save(best, "untrained")
    for epoch in env.loop(range(3)):
        print("tick")
        if epoch == 0: save(best, epoch)
    result = load(best).strip()""",
    "a temporary folder for each fold": """
result = []
for fold in env.loop(range(1)):
    folder = tempfile.mkdtemp()
    for epoch in env.loop(range(3)):
        print("tick")
        if epoch == 0: save(f"{folder}/best.pt", epoch)
    result.append(load(f"{folder}/best.pt").strip()); shutil.rmtree(folder)""",
    "a name with the time in it, under which it is moved": """
stamp = str(time.time_ns())
for epoch in env.loop(range(3)):
    print("tick")
    if epoch == 0: save("partial", epoch); os.replace("partial", f"best_{stamp}.pt")
result = load(f"best_{stamp}.pt").strip()""",
    "the cell above writes it first": """
save("best.pt", "untrained")
for epoch in env.loop(range(3)):
    print("tick")
    if epoch == 0: save("best.pt", epoch)
result = load("best.pt").strip()""",
    "each fold writes the same one": """
result = []
def fit(fold):
    for epoch in env.loop(range(2)):
        print("tick")
        if epoch == 0: save(os.path.join("out", "best.pt"), fold)
os.makedirs("out", exist_ok=True)
for fold in range(2):
    fit(fold); result.append(load("out/best.pt").strip())""",
    "the code between two loops writes it": """
weights = "0" * 2_000_000  # too large to be as they were on the way back
for epoch in env.loop(range(2)):
    save(f"epoch_{epoch}.pt", len(weights))
    for n in env.loop(range(2)):
        print("tick"); weights += "1"
result = [load("epoch_%d.pt" % epoch).strip() for epoch in range(2)]""",
    "a folder that is named for the time": """
import argparse
args = argparse.Namespace(out=pathlib.Path(f"runs/{time.time_ns()}")); args.out.mkdir(parents=True)
for n in env.loop(range(3)):
    with open(args.out / "log.csv", "a") as log: log.write(str(n))
    print("tick"); save(args.out / f"{n}.txt", n)
result = [load(file).strip() for file in sorted(args.out.iterdir())]""",
}
EMPTIED = """
shutil.rmtree("out", ignore_errors=True); os.mkdir("out")
for n in env.loop(range(3)):
    print("tick"); save(f"out/{n}.txt", n)
result = sorted(os.listdir("out"))"""


@pytest.mark.parametrize("start", [START, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("name", ANY_SIZE)
def test_a_file_is_as_the_loop_wrote_it(programs, name, start):
    programs.require_exact(start + ANY_SIZE[name], *([[2], [4]] if start is LARGE and "same" in name else [[2, 2]]))


def test_a_few_small_files_come_back_into_a_folder_that_is_emptied_and_large_ones_are_named(programs):
    programs.require_exact(START + EMPTIED)
    programs.run(LARGE + EMPTIED, folder := programs.new_folder(), kill=3)
    said = programs.run(LARGE + EMPTIED, folder).said
    assert f"{folder / 'out/0.txt'}, which this loop wrote, is gone or was written again. So are 1 more." in said


def test_a_file_that_an_earlier_fold_replaces_is_kept_once(programs):
    code, folder = START + ANY_SIZE["each fold writes the same one"], programs.new_folder()
    said = [programs.run(code, folder).said for _ in range(3)]
    assert [file.read_text() for file in folder.glob("p/model/best.pt.replaced-*")] == ["1"]
    assert ["The file that was there is now" in each for each in said] == [False, True, False]


def test_what_the_user_has_changed_since_stays_as_it_is(programs):
    code = START + "for n in env.loop(range(2)): save('labels.txt', 'guessed'); save(f'{n}.txt', n)\nresult = 0"
    programs.run(code, folder := programs.new_folder())
    (folder / "labels.txt").write_text("fixed")
    (folder / "1.txt").unlink()
    (folder / "1.txt").symlink_to("0.txt")
    assert "Warning" not in programs.run(code, folder).said
    assert [(folder / name).read_text() for name in ("labels.txt", "0.txt")] == ["fixed", "0"]


@pytest.mark.parametrize("is_read_in_the_loop", [True, False])
def test_experiments_that_share_a_table_and_a_log_lose_none_of_each_others_rows(programs, is_read_in_the_loop):
    reading = "rows = load('table').split() if os.path.exists('table') else []"
    code = f"""{START}{reading}
for n in env.checkpoints(config={{"name": NAME}}).loop(range(3)):
    {reading if is_read_in_the_loop else ""}
    save("table", " ".join(sorted({{*rows, NAME}})))
    with open("log", "a") as log: log.write(NAME)
    print("tick")
result = load("table"), load("log")"""
    folder = programs.new_folder()
    for name, kill in (("a", 2), ("b", None), ("a", None), ("c", None), ("b", None)):
        outcome = programs.run(code.replace("NAME", repr(name)), folder, kill=kill)
    # Rows that are read before the loop are other data each time, and so a new run.
    assert outcome.result == f"('a b c', '{'aabbbaaccc' if is_read_in_the_loop else 'aabbbaaacccbbb'}')"


def test_large_files_that_are_safe_where_they_are_stay_out_of_the_checkpoints(programs):
    code = LARGE + "os.makedirs('out', exist_ok=True)\nfor n in env.loop(range(3)): save(f'out/{n}.pt', n)\nresult = 0"
    programs.run(code, folder := programs.new_folder())
    assert list(folder.glob("p/model/*/nbenv-files/*")) == []
    assert "Warning" not in programs.run(code, folder).said


def test_what_is_only_logged_to_or_written_by_others_is_left_alone(programs):
    code = f"""{START}
import logging
logging.basicConfig(filename=(log := "train.log"), level=logging.INFO, format="%(message)s")
for n in env.loop(range(2)):
    logging.info(load("notes.txt") + log[0]); os.system("echo saved >> notebook.ipynb; echo saved > other_1.txt")
logging.info("after"); result = 0"""
    (folder := programs.new_folder()).joinpath("notes.txt").write_text("first ")
    os.utime(folder / "notes.txt", (0, 0))
    programs.run(code, folder)
    others = ("notebook.ipynb", "other_1.txt")
    for name in others:
        (folder / name).write_text("edited")
    assert programs.run(code, folder).result == "0"
    assert [(folder / name).read_text() for name in others] == ["edited"] * 2
    assert (folder / "train.log").read_text().splitlines() == ["first t", "first t", "after", "after"]


@pytest.mark.parametrize("every", [0, "1h"], ids=["after a save", "before the first save"])
@pytest.mark.parametrize("options", ["", ", ignore='done'", ", if_edited='continue'"])
@pytest.mark.parametrize(
    ("done", "is_done"),
    [
        ("set(lines)", "str(n) in done"),
        ("len(lines)", "n < done"),
        ("0\nfor line in lines: done += 1", "n < done"),
        ("len(lines)\ndef is_done(n): return n < done", "is_done(n)"),
        ("Done(lines)", "str(n) in done.ids"),
    ],
)
def test_a_loop_that_skips_what_its_file_has_loses_no_line(programs, done, is_done, options, every):
    code = f"""{START}
lines = load("out.txt").split() if os.path.exists("out.txt") else []
class Done:
    def __init__(self, ids): self.ids = set(ids)
done = {done}
for n in env.loop(range(6){options}):
    if {is_done}: continue
    with open("out.txt", "a") as out: print(n, file=out)
    print("tick")
result = load("out.txt").split()"""
    programs.require_exact(code, [3], [2, 2], every=every)


@pytest.mark.parametrize("every", [0, "1h"], ids=["after a save", "before the first save"])
@pytest.mark.parametrize(
    ("setting", "options", "line"),
    [
        ("epochs = {}", "", "print(n, 'of', epochs)"),
        ("epochs = int('{}')", "", "print(n, 'of', epochs)"),
        (
            "class Config: pass\ncfg = Config(); epochs = cfg.epochs = {}; cfg.lr = 1",
            "",
            "print(cfg.epochs); x = cfg.lr",
        ),
        ("epochs = 9; last = {}", ", ignore='last'", "if n == last: break"),
    ],
    ids=["typed", "only shown", "in a config", "ignored"],
)
def test_a_setting_that_is_raised_after_a_kill_repeats_no_line(programs, setting, options, line, every):
    code = f"""{START}
{setting}
for n in env.loop(range(epochs){options}):
    with open("out.txt", "a") as out: print(n, file=out)
    print("tick")
    {line}
result = load("out.txt").split()"""
    programs.run(code.format(5), folder := programs.new_folder(), kill=3, every=every)
    assert (
        programs.run(code.format(7), folder, every=every).result == programs.run(code.format(7), is_plain=True).result
    )


def test_another_programs_file_in_the_loops_folder_is_not_written_over(programs):
    code = f"""{START}
os.makedirs("models", exist_ok=True)
for n in env.loop(range(2)):
    save("models/ours.pt", n); os.system("cd models; echo early > theirs.pt")
result = 0"""
    programs.run(code, folder := programs.new_folder())
    (folder / "models/theirs.pt").write_text("late")
    programs.run(code, folder)
    assert (folder / "models/theirs.pt").read_text() == "late"


def test_a_variable_that_now_leads_to_an_unrelated_file_moves_nothing(programs):
    code = START + "path = {!r}\nfor n in env.loop(range(2), ignore='path'): save(path, n)\nresult = load(path)"
    programs.run(code.format("best.pt"), folder := programs.new_folder())
    (folder / "table.csv").write_text("rows")
    assert programs.run(code.format("table.csv"), folder).result == "'rows'"


def test_a_list_that_is_read_and_written_anew_for_each_item_has_each_once(programs):
    code = """
for n in env.loop(range(4)):
    save("rows", (load("rows") if os.path.exists("rows") else "") + str(n)); print("tick")
result = load("rows")"""
    programs.require_exact(START + code, [3], [4])


def test_a_compressed_log_is_cut_back(programs):
    programs.require_exact("""
        import gzip
        for n in env.loop(range(3)):
            with gzip.open("log.gz", "at") as log: log.write(str(n))
            print("tick")
        result = gzip.open("log.gz", "rt").read()""")
