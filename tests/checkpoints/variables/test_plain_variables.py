"""Whatever a loop changes comes back, wherever it is killed. The oracle is the same program without nbenv."""

import pytest

from tests.checkpoints.conftest import serving

pytestmark = [pytest.mark.spawns, pytest.mark.stack]
programs = serving()

EXACT = {
    "counters, sums and the last values": """
        step, means = 0, []
        for epoch in env.loop(range(2)):
            running = 0.0
            for x in env.loop([1, 2, 3]):
                print("tick"); step += 1; running += x * step; loss = 1 / step
            means.append(running / 3)
        result = step, means, epoch, x, loss, running""",
    "locals, a closure and a helper's global": """
        calls = 0
        def counter():
            count = 0
            def more():
                nonlocal count
                global calls
                count += 1; calls += 10
                return count
            return more
        def one_epoch(more):
            hidden = 0
            for token in env.loop([1, 2]):
                print("tick"); hidden = 2 * hidden + token * more()
            return hidden
        def fit():
            more, seen = counter(), []
            for _ in env.loop(range(2)):
                seen.append(one_epoch(more))
            return seen, more()
        result = fit(), calls""",
    "a module of the user's, a class's attribute, a default and a function's attribute": """
        open("helpers.py", "w").write("steps = 0\\nlog = []\\ndef step():\\n    global steps\\n    steps += 1")
        import helpers
        class Counted:
            made = 0
            def __init__(self): Counted.made += 1
        def remember(item, seen=[]):
            seen.append(item); remember.calls += 1
            return len(seen)
        remember.calls = 0
        for n in env.loop(range(3)):
            print("tick"); helpers.step(); helpers.log.append(remember(n)); Counted()
        result = helpers.steps, helpers.log, Counted.made, remember.calls""",
    "a module that a function or the body imports": """
        open("counts.py", "w").write("log = []"); open("more.py", "w").write("n = 0\\ndef step():\\n global n; n += 1")
        open("pure.py", "w").write("from typing import List\\nSIZE = 2\\ndef twice(x): return SIZE * x")
        import counts as _, more as _
        def note(item):
            import counts, pure
            counts.log.append(pure.twice(item))
        for n in env.loop(range(3)):
            from more import step
            print("tick"); note(n); step()
        import counts, more
        result = counts.log, more.n""",
    "variables that are named by a text": """
        even, odd, unrelated = [], [], iter("abc")
        def keep(n): globals()[f"score_{n}"] = n
        for n in env.loop(range(3)):
            print("tick"); keep(n)
        for m in env.loop(range(3)):
            print("tick"); eval(["even", "odd"][m % 2]).append(m)
        def fit():
            seen = []
            for k in env.loop(range(2)):
                print("tick"); locals()["seen"].append(k)
            return seen
        result = score_0, score_1, score_2, even, odd, fit()""",
    "dicts whose keys are the ids of objects": """
        weights = [[float(n)] for n in range(300)]
        first, scores = {id(each): [0.0] for each in weights[:2]}, []
        for fold in env.loop(range(2)):
            own = [[1.0]]; speeds = {}
            for n in env.loop(range(2)):
                print("tick"); first[id(weights[n])][0] += 1; stamp = 1 << 40
                for each in (*weights, *own):
                    speeds[id(each)] = speeds.get(id(each), 0) + 1; each[0] += speeds[id(each)]
            scores.append(own)
        result = weights, scores, [first[id(each)] for each in weights[:2]], len(speeds), stamp""",
    "a database and an archive that are only read": """
        import sqlite3, zipfile
        with zipfile.ZipFile("texts.zip", "w") as made: made.writestr("a", "text")
        archive, cursor, seen = zipfile.ZipFile("texts.zip"), sqlite3.connect(":memory:").cursor(), []
        for n in env.loop(range(3)):
            print("tick"); seen.append((archive.read("a"), cursor.execute("select ? + 1", [n]).fetchall()))
        result = seen""",
    "errors that were caught, and tuples of Python's own": """
        import json, urllib.parse
        errors = []
        for text in env.loop(["", "{", "[]"]):
            print("tick")
            try: json.loads(text); open("nowhere")
            except Exception as error: errors.append((error, urllib.parse.urlsplit(text)))
        result = errors, errors[1][0].pos, errors[2][0].errno""",
    "objects that are changed, and objects that are made": """
        import collections, dataclasses, enum, types
        Step = collections.namedtuple("Step", "state reward")
        Mode = enum.Enum("Mode", "A B")
        @dataclasses.dataclass(frozen=True, slots=True)
        class Key:
            n: int
        class Tree:
            def __init__(self, parent): self.parent, self.children, self.mode = parent, [], Mode.A
        root, memory, counts = Tree(None), collections.deque(maxlen=2), collections.defaultdict(lambda: [0])
        leaf, order, seen = root, collections.OrderedDict(a=1, b=2), set()
        for n in env.loop(range(3)):
            print("tick")
            leaf.children.append(leaf := Tree(leaf)); leaf.parent.mode = Mode.B
            memory.append(Step(types.SimpleNamespace(n=n), 1j)); counts[Key(n % 2)][0] += 1
            order.move_to_end(next(iter(order))); seen.add(n)
        result = leaf.parent.parent.parent is root, root.mode, leaf.mode, memory, dict(counts), order, seen""",
    "what is bound anew leaves the first value alone, and two names stay one object": """
        first = [0]; weights = first; shared = []; also = {"it": shared}
        for n in env.loop(range(3)):
            print("tick"); weights = [weights[0] + 1]; shared.append(n); last = shared; made = []; again = made
        result = first, weights, also, last is shared, made is again""",
    "deleted keys and variables": """
        todo, gone = {"a": 1, "b": 2, "c": 3}, 1
        for key in env.loop("ab"):
            print("tick"); del todo[key]
            if key == "a": del gone
        result = todo, "gone" in globals()""",
    "a value that is back at its first one": """
        waited, seen = 0, []
        for epoch in env.loop(range(2)):
            waited += 1
            for n in env.loop(range(3)):
                print("tick"); seen.append(waited); waited = 0
        result = seen""",
    "the code between two loops counts, shuffles and draws once": """
        import random
        random.seed(0)
        data, size, seen, dice = list(range(4)), 1, [], random.Random(1)
        for epoch in env.loop(range(2)):
            random.shuffle(data); size *= 2; noise = dice.random()
            for batch in env.loop((data[start : start + size], random.random()) for start in range(0, 4, 2)):
                print("tick"); seen.append((batch, noise, dice.random()))
        result = seen, random.random()""",
    "training and validation in functions": """
        import random
        random.seed(0)
        def run(items):
            total, count = 0, 0
            for item in env.loop(items):
                print("tick"); total += item * random.random(); count += 1
            return total / count
        history = []
        for epoch in env.loop(range(2)):
            history.append({"train": run([1, 2]), "noise": random.random(), "validation": run([3, 4, 5])})
        result = history""",
    "an unwrapped loop between two wrapped ones": """
        scores = []
        for fold in env.loop(range(2)):
            weight = fold
            for epoch in range(2):
                for batch in env.loop(range(2)):
                    print("tick"); weight = 2 * weight + batch + epoch
                scores.append(weight)
        result = scores""",
    "an unwrapped loop around a wrapped one, and two loops in a row": """
        weight, log = 1, []
        for epoch in range(2):
            for batch in env.loop(range(2)):
                print("tick"); weight = 2 * weight + batch
            log.append(weight)
        for batch in env.loop(range(2)):
            print("tick"); weight -= 1
        result = log, weight""",
    "break, continue and a return that leads where the end does": """
        def fit(limit):
            best = 0
            for epoch in env.loop(range(9)):
                for n in env.loop(range(9)):
                    print("tick"); best += n
                    if n == 1: break
                if epoch == 0: continue
                if best >= limit: return best, epoch
            return best, epoch
        for stop in env.loop(range(9)):
            print("tick")
            if stop: why = "early"; break
        result = fit(2), stop, why""",
    "rows that take their results, through a slice and through zip": """
        rows = [{"text": text} for text in "abc"]
        for row in env.loop(rows[:2]):
            print("tick"); row["text"] += "!"; row["length"] = [len(row["text"])]
        for row, n in env.loop(zip(rows, range(3))):
            print("tick"); row["n"] = n
        result = rows""",
    "many rows that take their results": """
        rows = [{"text": str(n), "notes": []} for n in range(1500)]
        pairs = [(n, []) for n in range(1500)]
        for n in env.loop([3, 700, 1400]):
            print("tick"); rows[n]["notes"].append(n); chosen = rows[n]; pairs[n][1].append(n); rows.append(rows.pop(0))
        result = [row for row in rows if row["notes"]], chosen is rows[1399], [p for p in pairs if p[1]], rows[0]""",
    "a list of work that grows": """
        queue, done = [1], []
        for job in env.loop(queue):
            print("tick"); done.append(job)
            if job < 4: queue.append(job + 1)
        result = done""",
    "functions that the loop makes": """
        import functools
        def scale(factor, x): return factor * x
        rate, seen = None, []
        for epoch in env.loop(range(3)):
            if epoch == 0: rate, double, add = (lambda x, by=2: x / by), functools.partial(scale, 2), seen.append
            def noted(x): add(x + offset)
            offset = epoch
            for n in env.loop(range(2)):
                print("tick"); noted(rate(double(n)))
        result = seen""",
    "a closure that is made between the loops": """
        def make():
            state = [0]
            return lambda: state.append(state[-1] + 1) or state[-1]
        seen = []
        for fold in env.loop(range(2)):
            step = make()
            for n in env.loop(range(3)):
                print("tick"); seen.append(step())
        result = seen""",
    "an iterator of the user's, and an object that gives its state": """
        class Counting:
            at = 0
            def __iter__(self): return self
            def __next__(self): self.at += 1; return self.at
        class Stream:
            def __init__(self, at=0): self.at, self.items = at, iter(range(at, 99))
            def take(self): self.at += 1; return next(self.items)
            def state_dict(self): return {"at": self.at}
            def load_state_dict(self, state): self.__init__(state["at"])
        counting, stream, seen = Counting(), Stream(), []
        for n in env.loop(range(3)):
            print("tick"); seen.append((next(counting), stream.take()))
        result = seen""",
    "a generator with a buffer gives the items": """
        import random
        random.seed(0)
        def shuffled():
            buffer = []
            for n in range(6):
                buffer.append(n)
                if len(buffer) > 2: yield buffer.pop(random.randrange(3))
        seen = []
        for n in env.loop(shuffled()):
            print("tick"); seen.append((n, random.random()))
        result = seen""",
    "the loop is in a generator of the user's": """
        def batched(items):
            batch = []
            for item in items:
                batch.append(item)
                if len(batch) == 2: yield batch; batch = []
        seen = []
        for batch in batched(env.loop(range(6))):
            print("tick"); seen.append(batch)
        result = seen""",
    "enumerate and tqdm, outside and inside": """
        import io
        from tqdm import tqdm
        seen, ends = [], []
        for epoch, _ in enumerate(env.loop("a"), 5):
            for n, x in enumerate(bar := tqdm(env.loop("ab"), file=io.StringIO())):
                print("tick"); seen.append((epoch, n, x))
            for n, x in tqdm(enumerate(env.loop("cd")), file=io.StringIO()):
                print("tick"); seen.append((n, x))
            for n, x in env.loop(enumerate(tqdm("ef", file=io.StringIO()), 1)):
                print("tick"); seen.append((n, x))
        result = seen""",
    "break through enumerate and tqdm": """
        import io
        from tqdm.auto import tqdm
        for n, x in enumerate(env.loop("abc")):
            print("tick")
            if n: break
        for m, y in enumerate(tqdm(env.loop("abc"), file=io.StringIO())):
            print("tick")
            if m: break
        result = n, x, m, y""",
    "a file outside the project that each run begins anew": """
        import os
        path = os.getcwd() + ".csv"
        open(path, "w").write("heading,")
        for n in env.loop(range(3)):
            with open(path, "a") as file: file.write(f"{n},")
            print("tick")
        result = open(path).read()""",
    "a loop that awaits": """
        import asyncio
        async def label(texts):
            labels = []
            for text in env.loop(texts):
                print("tick"); labels.append(await asyncio.sleep(0, text.upper()))
            return labels
        result = asyncio.run(label("abc"))""",
    "temporaries that cannot be saved, clocks and loggers": """
        import hashlib, logging, threading, time
        log, lock, seen, began = logging.getLogger("run"), threading.Lock(), [], time.time()
        for n in env.loop(range(3)):
            print("tick")
            with lock, open("scratch", "w") as file:
                digest = hashlib.md5(bytes([n])); file.write("x")
            seen.append((digest.hexdigest(), time.time() - began < 60)); began = time.time(); log.debug("done")
        result = seen""",
    "files that are appended to, held or opened each time": """
        open("each.csv", "w").write("heading\\n")
        import csv
        with open("held.csv", "a") as held:
            writer = csv.writer(held)
            for n in env.loop(range(4)):
                writer.writerow([n]); held.flush()
                if n:
                    with open("each.csv", "a") as file: file.write(f"{n}\\n")
                if n == 2:
                    with open("late.csv", "a") as file: file.write("once\\n")
                print("tick")
        result = [open(f"{name}.csv").read() for name in ("held", "each", "late")]""",
    "a dict that was given as the state is assigned to": """
        state = {"w": [0]}
        for _ in env.checkpoints(state).loop(range(3)):
            print("tick"); state["w"] = [state["w"][0] + 1]
        result = state""",
}


@pytest.mark.parametrize("name", EXACT)
def test_a_kill_at_any_tick(programs, name):
    programs.require_exact(EXACT[name])


@pytest.mark.parametrize("name", EXACT)
def test_a_kill_after_every_other_tick(programs, name):
    programs.require_exact(EXACT[name], [2, 2, 2, 2])


# A resume could not pass over these loops, since their code would then take another way.
REDONE = {
    "an else that a break has passed": """
        seen = []
        for n in env.loop(range(5)):
            print("tick"); seen.append(n)
            if n == 2: break
        else:
            seen.append("no break")
        result = seen""",
    "a value that cannot be saved, and that only the code after the loop reads": """
        import hashlib
        digest = hashlib.md5()
        for n in env.loop(range(3)):
            print("tick"); digest = hashlib.md5(bytes([n]))
        result = digest.hexdigest()""",
    "a return of something else": """
        def find():
            for n in env.loop(range(5)):
                print("tick")
                if n == 2: return n
            return None
        result = find(), find()""",
    "an epoch that is tried again": """
        size, steps = 4, 0
        for epoch in env.loop(range(3)):
            while True:
                try:
                    for start in env.loop(range(0, 8, size)):
                        if epoch == 1 and size > 2: raise MemoryError
                        print("tick"); steps += 1
                    break
                except MemoryError: size //= 2
        result = size, steps""",
    "a function that needs a large value after its loop": """
        def run():
            parts = []
            for n in env.loop(range(2)):
                print("tick"); parts.append(str(n) * 2_000_000)
            return len(parts[1])
        seen = []
        for epoch in env.loop(range(2)):
            seen.append((run(), run()))
        result = seen""",
    "an iterator that is kept after a break": """
        seen = []
        for epoch in env.loop(range(2)):
            batches = enumerate(env.loop("abc"))
            for n, x in batches:
                print("tick"); seen.append(x)
                if n: break
            for x in env.loop("de"):
                print("tick"); seen.append(x)
        result = seen""",
}


@pytest.mark.parametrize("name", REDONE)
def test_what_a_resume_cannot_pass_over_is_done_again(programs, name):
    programs.require_exact(REDONE[name], most_redone=None)
    folder, ticks = programs.new_folder(), programs.run(REDONE[name], is_plain=True).ticks
    programs.run(REDONE[name], folder, kill=ticks)
    assert programs.run(REDONE[name], folder).ticks < ticks


REFUSED = {
    "extra = itertools.cycle('ab')\nfor n in env.loop(range(3)): print('tick'); x = next(extra)": "`extra`, a cycle.*zip",
    "for n in env.loop(range(3)):\n print('tick')\n if not n: it = iter('abc')\n next(it)": "draws from `it`",
    "for e in env.loop(range(3)):\n it = iter('abc')\n for n in env.loop(range(3)): print('tick'); next(it)": "`it`",
    "out = open('o', 'w')\nfor n in env.loop(range(3)): print(n, file=out)": r"`out` is a file.*open\('o', \"a\"\)",
    "out = csv.writer(open('o', 'w'))\nfor n in env.loop(range(3)): out.writerow([n])": "`out` is a file",
    "run = {'sum': hashlib.md5()}\nfor n in env.loop(range(3)): run['sum'].update(b'a')": r"`run\['sum'\]`.*ignore=",
    "sums = []\nfor n in env.loop(range(3)): print('tick'); sums.append(hashlib.md5())": r'`sums\[...\]` is.*\["sums"\]',
    "text = array.array('b')\nfor n in env.loop(range(3)): print('tick'); text.append(n)": "`text` is an array",
    "out = zipfile.ZipFile('o', 'w')\nfor n in env.loop('ab'): out.writestr(n, n)": "`out` is a ZipFile.*after the loop",
    "db = sqlite3.connect(':memory:'); db.execute('create table t(n)')\n"
    "for n in env.loop('ab'): print('tick'); db.execute('insert into t values (1)')": "`db` is a Connection",
    "def add(sql):\n with sqlite3.connect('r.db') as db: db.execute(sql)\nadd('create table t(n)')\n"
    "for n in env.loop('ab'): print('tick'); add('insert into t values (1)')": r'database r.db.*ignore=\["r.db"\]',
    "count = multiprocessing.Value('i')\nfor n in env.loop('ab'): count.value += 1": "`count` is a Synchronized",
    "own = threading.local()\nfor n in env.loop('ab'): own.last = n": "`own` is a _local",
    "open('late.py', 'w').write('log = []')\nfor n in env.loop('ab'): import late": "Add `import late` before the loop",
    "jobs = [futures.ThreadPoolExecutor().submit(abs, 1)]\nfor job in env.loop(futures.as_completed(jobs)): pass": "order",
    "for n in env.loop(multiprocessing.pool.ThreadPool(2).imap_unordered(abs, [1])): pass": "another order each time",
    "pipes = []\nfor n in env.loop('ab'): pipes.append(queue.Queue())": r'ignore=\["pipes"\]',
    "result = [word for word in env.loop('abc')]": r"for word in env.loop\(...\):\n +results.append",
    "result = {n: 1 for n in env.loop('abc') if n}": "comprehension",
    "result = sum(n for n in env.loop(range(3)))": "comprehension",
    "result = list(env.loop('abc'))": "Something else than a `for`",
    "next(iter(env.loop('abc')))": "Something else than a `for`",
    "for pair in zip(env.loop('abc'), 'def'): print('tick')": r"zip\(\) or map\(\) around",
    "for pair in zip('def', tqdm.tqdm(env.loop('abc'), disable=True)): print('tick')": r"zip\(\) or map\(\) around",
    "for pair in itertools.zip_longest(env.loop('abc'), 'def'): print('tick')": "around this loop",
    "for pair in enumerate(itertools.chain(env.loop('abc'))): print('tick')": r"chain\(\) around",
    "for pair in itertools.islice(enumerate(env.loop('abc')), 2): print('tick')": r"islice\(\) around",
    "for pair in itertools.product(env.loop('abc'), 'd'): print('tick')": "Something else than a `for`",
    "for n in heapq.merge(env.loop('abc'), 'd'): print('tick')": r"heapq's merge\(\) reads",
    "multiprocessing.pool.ThreadPool(2).map(abs, env.loop(range(9)))": r"pool.map\(work, items\[",
    "for n in multiprocessing.pool.ThreadPool(2).imap(abs, env.loop(range(9))): print('tick')": "multiprocessing's",
    "def again():\n for n in env.loop('ab'): yield n\nfor pair in enumerate(again()): print('tick')": "would start at 0",
}


@pytest.mark.parametrize("every", [0, "1h"])
@pytest.mark.parametrize("code", REFUSED)
def test_what_cannot_come_back_is_refused_in_the_first_run(programs, code, every):
    imports = "import array, csv, hashlib, heapq, itertools, multiprocessing.pool, queue, sqlite3, threading\n"
    imports += "import tqdm, zipfile\nfrom concurrent import futures\n"
    refused = programs.run(imports + code, every=every)
    with pytest.raises(RuntimeError, match=f"(?s)^NbenvError: .*{REFUSED[code]}"):
        raise RuntimeError(refused.error)
    assert refused.ticks <= 1 or ("array" in code and every)  # what only a checksum shows is seen at the first save


@pytest.mark.parametrize(
    ("sql", "ignore"), [("select count(*) from t", []), ("insert or replace into t values ({n})", ["r.db"])]
)
def test_a_database_that_is_only_read_or_is_ignored_is_not_refused(programs, sql, ignore):
    programs.require_exact(f"""
        import sqlite3
        def run(sql):
            with sqlite3.connect("r.db") as db: return db.execute(sql).fetchall()
        run("create table if not exists t(n primary key)"); seen = []
        for n in env.loop(range(3), ignore={ignore}):
            print("tick"); seen += run(f"{sql}")
        result = seen, run("select * from t")""")


def test_environment_variables_that_the_loop_sets_come_back_and_keys_are_not_saved(programs):
    code = """
        import os
        os.environ["PHASE"], os.environ["WARM"], seen = "first", "1", []
        def set_keys():
            os.environ["MY_TOKEN"], os.environ["OTHER"] = "sword" + str(1), "hf_" + "aB3" * 11 + str(1)
        for epoch in env.loop(range(3)):
            for batch in env.loop(range(2)):
                print("tick"); seen.append([os.environ.get(name) for name in ("PHASE", "WARM", "NEW")])
            if epoch == 0:
                os.environ["PHASE"], os.environ["NEW"] = "second", "here"; del os.environ["WARM"]; set_keys()
        result = seen, os.environ["PHASE"]"""
    programs.require_exact(code)
    programs.run(code, folder := programs.new_folder())
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert b"here" in stored
    assert b"sword1" not in stored
    assert b"aB3aB3" not in stored


def test_an_ignored_variable_is_neither_refused_nor_restored(programs):
    code = """
        import itertools, types
        ids, cache, run = itertools.count(), {}, types.SimpleNamespace(window=iter("abc"), steps=0, calls=0)
        for n in env.loop(range(3), ignore=["ids", "cache", "run.window", "run.calls"]):
            print("tick"); cache[n] = next(ids); next(run.window); run.steps += 1; run.calls += 1
        result = cache, run.steps, run.calls"""
    programs.run(code, folder := programs.new_folder(), kill=3)
    assert programs.run(code, folder)[:2] == ("({2: 0}, 3, 1)", "")


def test_a_generator_whose_items_are_collected_is_run_without_saving(programs):
    code = """
        def train():
            for epoch in env.loop(range(5)):
                yield epoch
                if epoch == 1: break
        result = list(train()), list(train())"""
    for outcome in (programs.run(code, folder := programs.new_folder()), programs.run(code, folder)):
        assert outcome.result == "([0, 1], [0, 1])"
        assert "This loop is not saved" in outcome.said


def test_a_users_bar_shows_the_true_count_and_ours_stays_away(programs):
    code = """
        import io
        from tqdm import tqdm
        counts = []
        for n in (outside := tqdm(env.loop(range(4)), file=io.StringIO())):
            print("tick")
        for n in env.loop(inside := tqdm(range(4), file=io.StringIO())):
            print("tick")
        with tqdm(total=8, file=io.StringIO()) as by_hand:
            for n in env.loop(range(4), progress=False):
                print("tick"); by_hand.update(2)
        result = outside.n, inside.n, by_hand.n"""
    for kills in ([3], [7], [11]):
        assert "%" not in programs.require_exact(code, kills).said


def test_a_loop_may_stand_in_a_with_statement(programs):
    code = """
        seen = []
        with env.loop(range(3)) as loop:
            for n in loop:
                print("tick"); seen.append(n); loop.set_postfix(n=n)
        result = seen"""
    programs.run(code, folder := programs.new_folder(), kill=3)
    assert programs.run(code, folder)[:3] == ("[0, 1, 2]", "", 1)


def test_a_secret_is_in_no_file_and_comes_back(programs):
    code = """
        key, sent = env.secret("MY_KEY"), []
        for n in env.checkpoints({"sent": sent}).loop(range(3)):
            print("tick"); same, header = key, {"Authorization": f"Bearer {key}"}; sent.append((header, {key: n}))
        result = sent[0][0]["Authorization"], list(sent[1][1]) == [key], same"""
    before, folder = "import os; os.environ['MY_KEY'] = 'open-sesame'", programs.new_folder()
    programs.run(code, folder, kill=3, before=before)
    assert programs.run(code, folder, before=before)[:3] == ("('Bearer open-sesame', True, '***')", "", 1)
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert len(files) > 4
    assert [file for file in files if b"sesame" in file.read_bytes()] == []


def test_what_is_cut_from_a_file_is_kept_and_a_loop_that_has_ended_cuts_nothing(programs):
    code = (
        "for n in env.loop(range(3)):\n with open('log', 'a') as file: file.write(str(n))\n print('tick')\nresult = 0"
    )
    programs.run(code, folder := programs.new_folder(), kill=2)
    programs.run(code, folder)
    assert [(folder / name).read_text() for name in ("log", "p/model/log.cut")] == ["012", "1"]
    (folder / "log").write_text("012 and another run's")
    programs.run(code, folder)
    assert (folder / "log").read_text() == "012 and another run's"


def test_it_says_where_it_is_and_what_is_back(programs):
    code = """
        losses = []
        for epoch in env.loop(range(30)):
            running = 0.0
            for x, y in env.loop([(1, 2)] * 4):
                print("tick"); error = x - y; running += error
            losses.append(running)
            if epoch == 2: break
        result = 0"""
    programs.run(code, folder := programs.new_folder(), kill=7)
    resumed, again = (programs.run(code, folder).said.splitlines() for _ in range(2))
    assert resumed[0] == "nbenv: Resumed at epoch 2 of 30, item 3 of 4. Restored running and losses."
    assert resumed[1].startswith("  5% epoch 1/30 › item 2/4 [")
    assert again == ["nbenv: Nothing is left to do: the loop has ended with epoch 3 of 30. Restored losses."]
