"""Edits to models, optimizers and data in real frameworks, and the changes of a machine that are none."""

import re

import pytest

from tests.checkpoints.conftest import serving
from tests.checkpoints.identity.common import edited, require_a_new_run, require_a_resume

pytestmark = pytest.mark.full
programs = serving(
    "import numpy, pandas, torch, torch._dynamo, datasets, jax, optax, flax.nnx",
    needed=("torch", "datasets", "flax", "xgboost", "pydantic"),
)

TORCH = """
import copy, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
torch.manual_seed(0)
X = torch.linspace(0, 90, 384).sin().view(24, 16); Y = (X.sum(1) > 0).long()
data = TensorDataset(X, Y)
loader = DataLoader(data, batch_size=12, shuffle=True, num_workers=0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1))
        self.head, self.spare = nn.Linear(8, 2), nn.Linear(8, 8)
    def forward(self, x): return self.head(self.body(x))
    def generate(self): return 1
net = model = Net()
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
losses, rates, use_amp = [], [], False
scaler = torch.amp.GradScaler("cpu", enabled=use_amp)
for epoch in env.loop(range(3)):
    for x, y in env.loop(loader):
        print("tick")
        with torch.autocast("cpu", enabled=use_amp): loss = criterion(model(x), y)
        optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
        rates.append(optimizer.param_groups[0]["lr"])
    scheduler.step()
result = losses, net.head.bias.tolist()
"""
UNSEEDED = edited(TORCH, "torch.manual_seed(0)", "torch.seed()")
EDITS = {
    r"optimizer's lr is 0.001 and was 0.01\. The": ("lr=0.01", "lr=0.001"),
    r"optimizer is SGD and was Adam\.": ("optim.Adam", "optim.SGD"),
    r"optimizer's betas is \(0.5, 0.9\) and was \(0.9, 0.999\)": ("lr=0.01", "lr=0.01, betas=(0.5, 0.9)"),
    r"loader's batch_size is 8 and was 12\.": ("batch_size=12", "batch_size=8"),
    "loader.sampler is SequentialSampler and was RandomSampler": ("shuffle=True", "shuffle=False"),
    "criterion's label_smoothing is 0.1 and was 0": ("EntropyLoss()", "EntropyLoss(label_smoothing=0.1)"),
    "scheduler's gamma is 0.9 and was 0.5": ("gamma=0.5", "gamma=0.9"),
    "model.body.3's p is 0.5 and was 0.1": ("Dropout(0.1)", "Dropout(0.5)"),
    "model.body.2 is Tanh and was ReLU": ("ReLU", "Tanh"),
    "model.body.4 is new": ("Dropout(0.1))", "Dropout(0.1), nn.Tanh())"),
    "model.head's out_features is 3 and was 2": ("Linear(8, 2)", "Linear(8, 3)"),
    r"the code of Net.forward\(\) has changed": ("self.body(x))", "self.body(x)) * 2"),
    "model.head.weight is frozen": ("criterion, ", "model.head.requires_grad_(False); criterion, "),
    "model.body.1's training is False and was True": ("criterion, ", "model.eval(); criterion, "),
    "model has other weights": ("criterion, ", "nn.init.normal_(model.body[0].weight); criterion, "),
    "the seed is 1 and was 0": ("manual_seed(0)", "manual_seed(1)"),
    "the seed is 3 and was not set": ("data = ", "np.random.seed(3); data = "),
    r"loader.dataset.tensors\[0\] has other values": ("data = ", "X[17, 3] += 0.01; data = "),
    "optimizer.param_groups has other values": ("model.parameters()", "model.head.parameters()"),
    r"model._forward_hooks\(\) is new": (
        "criterion, ",
        "model.register_forward_hook(lambda m, i, o: o * 2); criterion, ",
    ),
}
NO_EDITS = {
    "workers": ("num_workers=0", "num_workers=2"),
    "mixed precision": ("[], False", "[], True"),
    "moves to a device": ("model(x), y", "model(x.to('cpu', non_blocking=True)), y.cpu()"),
    "a compiled model": ("net = model = Net()", "model = torch.compile(net := Net(), backend='eager')"),
    "DataParallel": ("net = model = Net()", "model = nn.DataParallel(net := Net())"),
    "a fused optimizer": ("lr=0.01", "lr=0.01, fused=True"),
    "a method for later": ("return 1", "return 2"),
    "a trial of the model": ("criterion, ", "model(X); criterion, "),
    "a branch that is not taken": (
        "criterion, ",
        "if not X.any(): model.load_state_dict(torch.load('x'))\ncriterion, ",
    ),
    "a draw in a cell above": ("net = ", "torch.rand(3); net = "),
    "other last digits in the data": ("data = ", "X = X * (1 + 2e-7); data = "),
}


@pytest.mark.parametrize("words", EDITS)
def test_an_edit_is_a_new_run_that_says_why(programs, words):
    require_a_new_run(programs, TORCH, EDITS[words], words)


@pytest.mark.parametrize("name", NO_EDITS)
def test_what_is_no_edit_resumes_with_or_without_a_seed(programs, name):
    for code in (TORCH, UNSEEDED):
        require_a_resume(programs, code, NO_EDITS[name], kill=4, is_exact=False)


def test_without_a_seed_an_edit_is_still_noticed(programs):
    for words in ("model has other weights", "model.body.2 is Tanh and was ReLU"):
        programs.run(UNSEEDED, folder := programs.new_folder())
        assert words in programs.run(edited(UNSEEDED, *EDITS[words]), folder).said


@pytest.mark.parametrize(
    ("pairs", "rates"),
    [
        (("lr=0.01", "lr=0.04"), [0.01, 0.01, 0.005, 0.02, 0.01, 0.01]),
        (("gamma=0.5", "gamma=0.25"), [0.01, 0.01, 0.005, 0.005, 0.00125, 0.00125]),
        (("batch_size=12", "batch_size=8"), [0.01, 0.01, *[0.005] * 4, *[0.0025] * 3]),
    ],
)
@pytest.mark.parametrize("loop", ["env", "env.checkpoints({'optimizer': optimizer, 'scheduler': scheduler})"])
@pytest.mark.parametrize(
    "schedule", ["StepLR(optimizer, 1, gamma=0.5)", "LambdaLR(optimizer, lambda n, gamma=0.5: gamma**n)"]
)
def test_going_on_puts_the_edit_in_force(programs, pairs, rates, loop, schedule):
    code = edited(TORCH, "result = losses,", "result = rates #", "StepLR(optimizer, 1, gamma=0.5)", schedule)
    code = edited(code, "env.loop(range", f"{loop}.loop(range")
    if "Lambda" in schedule and "gamma" in pairs[0]:
        rates = [*rates[:4], 0.000625, 0.000625]
    programs.run(code, folder := programs.new_folder(), kill=4)
    going_on = edited(code, *pairs, "range(3))", "range(3), if_edited='continue')")
    assert "It goes on with the edit" in programs.run(going_on, folder, kill=2).said
    ended = programs.run(edited(code, *pairs), folder)
    assert not ended.error
    assert eval(ended.result) == pytest.approx(rates)


@pytest.mark.parametrize("schedule", ["CosineAnnealingLR(optimizer, 3)", "OneCycleLR(optimizer, 0.1, total_steps=4)"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_run_that_has_ended_goes_on_with_a_longer_schedule(programs, schedule, by_hand):
    code = edited(TORCH, "StepLR(optimizer, 1, gamma=0.5)", schedule, "result = losses,", "result = rates #")
    head = "env.loop(range(3), if_edited='continue')"
    if by_hand:
        state = "{'optimizer': optimizer, 'scheduler': scheduler}"
        head = f"range((ours := env.checkpoints({state}, if_edited='continue')).restore(), 3)"
        code = edited(code, "env.loop(loader)", "loader", "scheduler.step()", "scheduler.step(); ours.save(epoch + 1)")
    code, folder = edited(code, "env.loop(range(3))", head), programs.new_folder()
    programs.run(code, folder)
    longer = edited(code, schedule, schedule[:-2] + "8)", head, head.replace("3)", "6)"))
    assert eval(programs.run(longer, folder).result)[-4:] == pytest.approx(eval(programs.run(longer).result)[-4:])


SPLIT = edited(
    UNSEEDED,
    *("loader = DataLoader(data,", "train, held, test = random_split(data, [16, 4, 4])\nloader = DataLoader(train,"),
    *("batch_size=12", "batch_size=8", "    scheduler.step()", "    scheduler.step(); held[0]"),
    *("result = losses,", "result = [each.indices for each in (train, held, test)] #"),
)


def test_an_unseeded_split_comes_back_also_where_the_loop_does_not_read_it(programs):
    first = programs.run(SPLIT, folder := programs.new_folder())
    longer = programs.run(edited(SPLIT, "range(3)", "range(4)"), folder)
    assert longer[:3] == (first.result, "", 2)
    assert sorted(row for subset in eval(first.result) for row in subset) == list(range(24))
    assert programs.run(edited(SPLIT, "[16, 4, 4]", "[14, 6, 4]"), folder).ticks == 6


def test_a_split_that_the_user_has_decided_is_not_mended(programs):
    code = edited(SPLIT, "[16, 4, 4])", "[16, 4, 4], generator=torch.Generator().manual_seed(1))")
    programs.run(code, folder := programs.new_folder())
    assert "indices has other values" in programs.run(edited(code, "seed(1)", "seed(2)"), folder).said


def test_a_split_that_an_earlier_loop_has_drawn_anew_is_not_taken_back_by_a_later_one(programs):
    code = edited(
        SPLIT,
        "result = [",
        "seen = []\nfor n in env.loop(range(1)): print('tick'); seen += test.indices\nresult = seen == test.indices, [",
    )
    programs.run(code, folder := programs.new_folder())
    assert programs.run(code, folder).ticks == 0
    again = programs.run(edited(code, "lr=0.01", "lr=0.1"), folder)
    assert (again.ticks, again.result[:5]) == (7, "(True")


@pytest.mark.parametrize(
    "handing_on",
    [
        "second = model",
        "second = copy.deepcopy(model)",
        "second = Net(); second.load_state_dict(torch.load('first.pt'))",
    ],
)
def test_an_edit_to_the_first_phase_redoes_the_second_though_nothing_is_seeded(programs, handing_on):
    code = edited(UNSEEDED, "    scheduler.step()", "    if epoch == 1: torch.save(model.state_dict(), 'first.pt')")
    code += f"""{handing_on}; tuner = torch.optim.SGD(second.parameters(), 0.1)
for epoch in env.loop(range(2)):
    print("tick"); second(X).sum().backward(); tuner.step()"""
    folder = programs.new_folder()
    programs_ = [code, code, edited(code, "lr=0.01", "lr=0.02"), code, edited(code, "(), 0.1", "(), 0.2")]
    assert [programs.run(each, folder).ticks for each in programs_] == [8, 0, 8, 0, 2]


def test_weights_that_are_only_read_count_and_a_target_network_comes_back(programs):
    code = edited(
        UNSEEDED, "criterion, ", "target = copy.deepcopy(model); criterion, ", "    scheduler.step()", "    target(X)"
    )
    code += "result = target.head.weight.tolist()"
    require_a_resume(programs, code, (), kill=4, is_exact=False)
    programs.run(code := edited(code, "copy.deepcopy(model)", "Net()"), folder := programs.new_folder())
    assert re.search("target has other weights.*set a seed", programs.run(code, folder).said)


OTHERS = {
    "NumPy": (
        """
import numpy as np
X, w = np.arange(300.0).reshape(100, 3) / 7, np.random.default_rng().normal(size=3)
for epoch in env.loop(range(4)):
    print("tick"); w = w - 1e-6 * X.T @ (X @ w)
result = len(w)""",
        {
            "w has other values": ("np.random.default_rng().normal(size=3)", "np.ones(3)"),
            "X has other values": ("/ 7", "/ 8"),
        },
    ),
    "JAX": (
        """
import jax, optax
params = {"w": jax.random.normal(jax.random.key(0), (3,))}; key = jax.random.key(1)
tx = optax.adam(optax.linear_schedule(0.1, 0.0, 9)); state = tx.init(params)
@jax.jit
def step(params, state, key):
    updates, state = tx.update(jax.grad(lambda p: (p["w"] * jax.random.normal(key)).sum())(params), state)
    return optax.apply_updates(params, updates), state
for epoch in env.loop(range(4)):
    print("tick"); key, own = jax.random.split(key); params, state = step(params, state, own)
result = params["w"].tolist()""",
        {
            ".*init_value is 0.2 and was 0.1": ("(0.1,", "(0.2,"),
            r"params\['w'\] has other values": ("key(0)", "key(2)"),
            "key has other values": ("key(1)", "key(2)"),
            r"the code of step\(\) has": (".sum()", ".mean()"),
        },
    ),
    "Flax": (
        """
import jax.numpy as jnp, optax
from flax import nnx
model = nnx.Sequential(nnx.Linear(2, 2, rngs=(rngs := nnx.Rngs(0))), nnx.Dropout(0.25, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
for epoch in env.loop(range(4)):
    print("tick"); optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
result = model.layers[0].bias[...].tolist()""",
        {".*rate is 0.5 and was 0.25": ("0.25", "0.5"), "optimizer.*0.3": ("0.1", "0.3")},
    ),
    "Keras": (
        """
import keras, numpy as np
keras.utils.set_random_seed(0); model = keras.Sequential([keras.Input([2]), keras.layers.Lambda(lambda x: x * 2), keras.layers.Dense(3, "relu")])
model.compile(keras.optimizers.SGD(0.1), "mse"); losses = []
for epoch in env.loop(range(4)):
    print("tick"); losses.append(float(model.train_on_batch(np.ones((2, 2)), np.ones((2, 3)))))
result = losses""",
        {
            "model.optimizer's learning_rate is 0.2 and was 0.1": ("0.1", "0.2"),
            "the code of": ("x * 2", "x * 3"),
            ".*kernel_regularizer": ('"relu"', '"relu", kernel_regularizer="l2"'),
            "model's loss has|model.loss has": ("mse", "mae"),
        },
    ),
    "MLX": (
        """
import mlx.core as mx, mlx.nn as nn, mlx.optimizers
model, optimizer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.25)), mlx.optimizers.Adam(0.1)
step = nn.value_and_grad(model, lambda x: model(x).sum())
for epoch in env.loop(range(4)):
    print("tick"); optimizer.update(model, step(mx.ones(8))[1]); mx.eval(model.parameters())
result = 0""",
        {
            "optimizer's learning_rate is 0.2 and was 0.1": ("(0.1", "(0.2"),
            "model": ("0.25", "0.5"),
            "the code of": (".sum()", ".mean()"),
        },
    ),
    "XGBoost": (
        """
import numpy as np, xgboost
rows, seen = xgboost.DMatrix(np.arange(40.0).reshape(20, 2) % 7, np.arange(20.0)), []
for depth in env.loop(range(1, 5)):
    print("tick"); seen.append(xgboost.train({"max_depth": depth}, rows, 1).predict(rows).tolist())
result = seen""",
        {"rows has other values": ("% 7", "% 5")},
    ),
    "pydantic": (
        """
import pydantic
class Answer(pydantic.BaseModel): label: str
class Config(pydantic.BaseModel):
    epochs: int = 4
    rate: float = 0.1
config, seen = Config(), []
for epoch in env.loop(range(config.epochs)):
    print("tick"); seen.append((Answer.model_json_schema(), config.rate))
result = seen""",
        {"the code of Answer": ("label: str", "label: int"), "config's rate": ("0.1", "0.2")},
    ),
    "pandas": (
        """
import pandas
table, seen = pandas.DataFrame({"text": list("abcd"), "when": pandas.Timestamp(2024, 1, 1), "x": 0.1}), []
for _, row in env.loop(table.iterrows()):
    print("tick"); seen.append(row.text)
result = seen""",
        {"the items have other values": ('"abcd"', '"zabcd"')},
    ),
    "datasets": (
        """
import datasets
table, seen = datasets.Dataset.from_dict({"text": list("abcd")}).with_transform(lambda rows: rows), []
for row in env.loop(table):
    print("tick"); seen.append(row["text"])
result = seen""",
        {"the items that were done": ('"abcd"', '"zabcd"'), "the code of": ("rows: rows", "rows: {'text': [1]}")},
    ),
    "a stream of datasets": (
        """
import datasets
stream, seen = datasets.Dataset.from_dict({"text": list("abcd")}).to_iterable_dataset().map(lambda row: row), []
for row in env.loop(stream):
    print("tick"); seen.append(row["text"])
result = seen""",
        {"stream": ('"abcd"', '"zabcd"'), "the code of": ("row: row", "row: {'text': 1}")},
    ),
}


@pytest.mark.parametrize("library", OTHERS)
def test_other_libraries(programs, library):
    code, edits = OTHERS[library]
    longer = dict.fromkeys(("pandas", "datasets"), ('"abcd"', '"abcdef"')) | {"pydantic": ("= 4", "= 6")}
    require_a_resume(programs, code, longer.get(library, ()))
    for words, pairs in edits.items():
        require_a_new_run(programs, code, pairs, f"({words})")


def test_the_table_has_what_differs_and_one_line_loads_the_best(programs):
    code = edited(TORCH, "env.loop(range", "(checkpoints := env.checkpoints(best='min')).loop(range")
    code = edited(code, "    scheduler.step()", "    scheduler.step(); checkpoints.score(abs(epoch - 1) + rates[0])")
    folder = programs.new_folder()
    for pairs in (
        (),
        ("lr=0.01", "lr=0.1"),
        ("lr=0.01", "lr=0.1", "self.body(x))", "self.body(x)) * 2", "ReLU", "Tanh"),
    ):
        assert not programs.run(edited(code, *pairs), folder).error
    table = [
        re.split(r"  +", line.strip())
        for line in programs.run("result = env.experiments()", folder).result.splitlines()
    ]
    assert [row[1:5] for row in table] == [
        ["optimizer.lr", "model.body.2", "Net.forward", "Step"],
        *(["0.01", "ReLU", "A", "6"], ["0.1", "ReLU", "A", "6"], ["0.1", "Tanh", "B", "6"]),
    ]
    loading = 'step = env.checkpoints({"model": model}, folder=env.experiments().best().folder).restore("best")'
    best = programs.run(TORCH[: TORCH.index("for epoch")] + loading + "\nresult = step, net.head.bias.tolist()", folder)
    assert eval(best.result) == (4, eval(programs.run(edited(TORCH, "range(3)", "range(2)"), is_plain=True).result)[1])


def test_the_table_shows_the_rate_that_was_used_and_not_the_one_in_the_config(programs):
    code = (
        edited(TORCH, "env.loop(range", "env.checkpoints(config={'lr': 0.5}).loop(range") + "result = env.experiments()"
    )
    heading, row = (line.split() for line in programs.run(code).result.splitlines())
    assert (heading[1:3], row[1]) == (["optimizer.lr", "Step"], "0.01")


def test_unseeded_models_that_are_the_items(programs):
    code = (
        UNSEEDED[: UNSEEDED.index("for epoch")]
        + """models = {"a": Net(), "b": nn.Linear(16, 2), "c": Net(), "d": Net()}
for name, each in env.loop(models.items()):
    print("tick"); each(X).sum().backward(); torch.optim.SGD(each.parameters(), 0.1).step()
result = 0"""
    )
    require_a_resume(
        programs,
        edited(code, ", self.spare = nn.Linear(8, 2), nn.Linear(8, 8)", " = nn.Linear(8, 2)"),
        ('"d": Net()', '"d": nn.Linear(16, 1)'),
    )
    require_a_new_run(
        programs, edited(code, "torch.seed()", "torch.manual_seed(0)"), ("Linear(16, 2)", "Linear(16, 3)"), ""
    )


@pytest.mark.parametrize("code", [TORCH, UNSEEDED], ids=["seeded", "unseeded"])
def test_other_pretrained_weights_are_an_edit_and_a_new_head_is_none(programs, code):
    making = """
for name in "12": torch.save({"weight": torch.randn(8, 16, generator=torch.Generator().manual_seed(int(name)))}, name)
model.body[0].load_state_dict(torch.load("1"), strict=False)
criterion, """
    code = edited(code, "\ncriterion, ", making)
    require_a_resume(programs, code, (), kill=4, is_exact=False)
    programs.run(code, folder := programs.new_folder())
    assert "model has other weights" in programs.run(edited(code, 'load("1")', 'load("2")'), folder).said


LARGE_DATA = """
import numpy as np, pandas, torch
raw = np.random.default_rng(0).random((40_000, 50)) * 200
data, total = {}, 0.0
for epoch in env.loop(range(4)):
    print("tick"); total += float(np.asarray(data).sum(dtype="f8"))
result = total
"""
KINDS_OF_DATA = [
    "raw",
    "raw.T",
    "raw.astype('u1')",
    "torch.tensor(raw).float()",
    "torch.tensor(raw).long()",
    "pandas.DataFrame(raw)",
    "__import__('jax').numpy.asarray(raw)",
]


@pytest.mark.parametrize("made", KINDS_OF_DATA)
def test_an_edit_to_one_value_of_large_data_is_a_new_run(programs, made):
    edit = ("data, total", "raw[12_345, 7] += 9\ndata, total")
    require_a_new_run(programs, LARGE_DATA.format(made), edit, "data has other values")


@pytest.mark.parametrize("rounded", ["raw", "raw[12_345:12_350]"], ids=["everywhere", "in a few rows"])
def test_the_last_digits_of_large_data_are_no_edit(programs, rounded):
    edit = ("data, total", f"{rounded} *= 1 + 1e-15\ndata, total")
    require_a_resume(programs, LARGE_DATA.format("raw"), edit, is_exact=False)


def test_what_was_in_the_memory_of_a_large_array_that_the_loop_fills_is_no_edit(programs):
    code = """
        import numpy as np
        out = np.zeros((4, 500_000))
        for row in env.loop(range(4)):
            print("tick"); out[row] = row
        result = out.sum()"""
    require_a_resume(programs, code, ("for row", "out[0, 12_345] = 7\nfor row"))
