"""Training loops in the styles that people write, with `env.loop` put in and nothing else. Each is killed twice."""

import re

import pytest

from tests.checkpoints.conftest import serving

pytestmark = pytest.mark.full
programs = serving(
    "import numpy, pandas, PIL.Image, torch, torch._dynamo, accelerate, peft, transformers.models.bert.modeling_bert,"
    "jax, optax, equinox, flax.linen, flax.nnx, flax.training.train_state, torchmetrics, lightgbm, sklearn.ensemble,"
    "xgboost",
    needed=("torch", "accelerate", "peft", "flax", "equinox", "lightgbm", "sklearn", "xgboost"),
)

START = """
import collections, copy, math, random, time
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
import torch.nn.functional as F
torch.manual_seed(0); random.seed(0); np.random.seed(0)
X = torch.randn(24, 4); Y = (X.sum(1) > 0).long()
data = TensorDataset(X, Y)
def weights(*models): return [each.tolist() for model in models for each in model.state_dict().values()]
def network(): return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))
"""
STYLES = {
    "a classifier with early stopping": """
model = network(); optimizer = torch.optim.AdamW(model.parameters(), 0.3)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
loaders = {"train": DataLoader(data, 6, shuffle=True), "val": DataLoader(data, 12)}
best, waited, history, since = math.inf, 0, collections.defaultdict(list), time.time()
for epoch in env.loop(range(30)):
    for phase in ("train", "val"):
        model.train(phase == "train"); running, correct = 0.0, 0
        for inputs, labels in env.loop(loaders[phase]):
            print("tick"); optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                outputs = model(inputs); _, predicted = torch.max(outputs, 1); loss = F.cross_entropy(outputs, labels)
                if phase == "train": loss.backward(); optimizer.step()
            running += loss.item(); correct += torch.sum(predicted == labels)
        history[phase].append((running, correct.item()))
    scheduler.step(running)
    if running < best - 0.1: best, waited, best_weights = running, 0, copy.deepcopy(model.state_dict())
    elif (waited := waited + 1) == 2: break
model.load_state_dict(best_weights)
result = weights(model), dict(history), epoch, loss.item(), model.training""",
    "a GAN": """
G, D = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), nn.utils.spectral_norm(nn.Linear(4, 1))
optG, optD = (torch.optim.Adam(each.parameters(), 0.01, betas=(0.5, 0.999)) for each in (G, D))
fixed, pictures, losses, iters = torch.randn(3, 2), [], [], 0
for epoch in env.loop(range(3)):
    for i, (real, _) in enumerate(env.loop(DataLoader(data, 6, shuffle=True)), 0):
        print("tick"); D.zero_grad(); label = torch.full((6, 1), 1.0)
        F.binary_cross_entropy_with_logits(D(real), label).backward()
        fake = G(torch.randn(6, 2)); label.fill_(0)
        F.binary_cross_entropy_with_logits(D(fake.detach()), label).backward(); optD.step()
        for p in D.parameters(): p.data.clamp_(-0.5, 0.5)
        G.zero_grad(); error = F.binary_cross_entropy_with_logits(D(fake), label.fill_(1)); error.backward(); optG.step()
        losses.append((i, error.item()))
        if iters % 5 == 0:
            with torch.no_grad(): pictures.append(G(fixed).detach().cpu())
        iters += 1
result = weights(G, D), losses, [each.tolist() for each in pictures]""",
    "reinforcement learning with a buffer": """
Transition = collections.namedtuple("Transition", "state action next reward")
class Memory:
    def __init__(self): self.items = collections.deque([], maxlen=8)
    def push(self, *parts): self.items.append(Transition(*parts))
class World:
    def __init__(self): self.dice = np.random.default_rng(0)
    def reset(self): self.state = self.dice.normal(size=4).astype("f4"); return torch.tensor(self.state)
    def step(self, action): self.state[action] += 1; return torch.tensor(self.state), 1.0, self.dice.random() < 0.4
policy, target, memory, world, steps_done, durations = nn.Linear(4, 2), nn.Linear(4, 2), Memory(), World(), 0, []
optimizer = torch.optim.AdamW(policy.parameters(), amsgrad=True)
def select(state):
    global steps_done
    steps_done += 1
    return int(policy(state).argmax()) if random.random() > math.exp(-steps_done / 9) else random.randrange(2)
def optimize():
    if len(memory.items) < 3: return
    batch = Transition(*zip(*random.sample(memory.items, 3)))
    values = policy(torch.stack(batch.state)).gather(1, torch.tensor(batch.action)[:, None])
    F.smooth_l1_loss(values, target(torch.stack(batch.next)).detach().amax(1, True) + 1).backward()
    optimizer.step(); optimizer.zero_grad()
for episode in env.loop(range(12)):
    print("tick"); state = world.reset()
    for t in range(99):
        following, reward, done = world.step(action := select(state)); memory.push(state, action, following, reward)
        state = following; optimize()
        theirs, ours = target.state_dict(), policy.state_dict()
        for key in ours: theirs[key] = ours[key] * 0.1 + theirs[key] * 0.9
        target.load_state_dict(theirs)
        if done: durations.append(t + 1); break
result = weights(policy, target), durations, steps_done""",
    "policy gradients over an episode": """
policy, rewards = nn.Linear(4, 2), []; optimizer = torch.optim.SGD(policy.parameters(), 0.1)
for episode in env.loop(range(6)):
    chosen = []
    for t in env.loop(range(2)):
        print("tick"); choices = torch.distributions.Categorical(logits=policy(torch.randn(4)))
        chosen.append(choices.log_prob(action := choices.sample())); rewards.append(action.item())
    optimizer.zero_grad(); (-torch.stack(chosen).sum()).backward(); optimizer.step()
result = weights(policy), rewards""",
    "a language model with a hidden state": """
class Model(nn.Module):
    def __init__(self):
        super().__init__(); self.embed, self.rnn, self.out = nn.Embedding(5, 4), nn.LSTM(4, 4, 2, dropout=0.2), nn.Linear(4, 5)
        self.out.weight = self.embed.weight
    def forward(self, x, hidden): x, hidden = self.rnn(self.embed(x), hidden); return self.out(x), hidden
model, text, lr, best = Model(), torch.randint(5, (13, 2)), 2.0, None
def repackage(h): return h.detach() if torch.is_tensor(h) else tuple(map(repackage, h))
def train():
    hidden, total = (torch.zeros(2, 2, 4), torch.zeros(2, 2, 4)), 0.0
    for batch, i in enumerate(env.loop(range(0, 12, 3))):
        print("tick"); model.zero_grad(); output, hidden = model(text[i : i + 3], repackage(hidden))
        loss = F.cross_entropy(output.view(-1, 5), text[i + 1 : i + 4].view(-1)); loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters(): p.data.add_(p.grad, alpha=-lr)
        total += loss
    return total.item()
try:
    for epoch in env.loop(range(1, 4)):
        error = train()
        if not best or error < best - 1: best = error
        else: lr /= 4
except KeyboardInterrupt: pass
result = weights(model), lr, best""",
    "k-fold with mixed precision": """
scores, models = [], []
for fold, held in enumerate(env.loop([range(12), range(12, 24)])):
    model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step + fold))
    loader = DataLoader(Subset(data, [n for n in range(24) if n not in held]), 4, shuffle=True)
    for epoch in env.loop(range(2)):
        for x, y in env.loop(loader):
            print("tick")
            with torch.autocast("cpu", torch.bfloat16): loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad(); scheduler.step()
    scores.append((scaler.get_scale(), model.eval()(X[list(held)]).sum().item())); models.append(model)
result = scores, weights(*models), models[0](X).tolist(), models[1] is model""",
    "folds around a function, with only the epochs wrapped": """
def fit(seed):
    torch.manual_seed(seed); model = network(); optimizer = torch.optim.Adam(model.parameters()); losses = []
    for epoch in env.loop(range(4)):
        print("tick")
        for x, y in DataLoader(data, 8, shuffle=True):
            optimizer.zero_grad(); loss = F.cross_entropy(model(x), y); loss.backward(); optimizer.step()
        losses.append(loss.item())
    return weights(model), losses
result = [fit(seed) for seed in range(3)]""",
    "diffusion with a moving average": """
model = nn.Sequential(nn.Linear(5, 8), nn.SiLU(), nn.LazyLinear(4)); model(torch.zeros(1, 5))
average, swa = copy.deepcopy(model).requires_grad_(False), torch.optim.swa_utils.AveragedModel(model)
optimizer = torch.optim.Adam(model.parameters()); noise = torch.Generator().manual_seed(1)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7); step = 0
for epoch in env.loop(range(3)):
    for n, (x, _) in env.loop(enumerate(DataLoader(data, 6, shuffle=True, generator=noise))):
        print("tick"); t, e = torch.rand(6, 1, generator=noise), torch.randn_like(x)
        (F.mse_loss(model(torch.cat([x + t * e, t], 1)), e) / 2).backward()
        if (step := step + 1) % 3 == 0:
            optimizer.step(); scheduler.step(); optimizer.zero_grad(); swa.update_parameters(model)
            for mine, theirs in zip(average.parameters(), model.parameters()): mine.data.lerp_(theirs.data, 0.1)
result = weights(model, average, swa)""",
    "fine-tuning that rebuilds, grows and replaces": """
model = network(); model[0].requires_grad_(False); optimizer = torch.optim.Adam(model[4].parameters())
scheduler, size, live = None, 12, model.state_dict()
for epoch in env.loop(range(5)):
    if epoch == 1:
        model[4] = nn.Linear(8, 3); model[3].p = 0.5; optimizer = torch.optim.SGD(model[4].parameters(), 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5); best = copy.deepcopy(model); view = model.state_dict()
    if epoch == 3: optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    if epoch % 2 == 0: loader = DataLoader(data, size, shuffle=True); size -= 2
    for x, y in env.loop(loader):
        print("tick"); optimizer.zero_grad(); F.cross_entropy(model(x), y).backward(); optimizer.step()
    if scheduler: scheduler.step()
result = weights(model, best), live["0.bias"].tolist(), view["4.bias"].tolist(), scheduler.get_last_lr()""",
    "a trainer class with metrics and a lazy layer": """
import torchmetrics
class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.LazyLinear(2)); self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.accuracy, self.history = torchmetrics.Accuracy("multiclass", num_classes=2), []
    def fit(self):
        for self.epoch in env.loop(range(3)):
            for batch in env.loop(DataLoader(data, 6)): self.step(*batch)
            self.history.append(self.accuracy.compute().item()); self.accuracy.reset()
    def step(self, x, y):
        print("tick"); self.outputs = self.model(x); self.accuracy.update(self.outputs, y)
        F.cross_entropy(self.outputs, y).backward(); self.optimizer.step(); self.optimizer.zero_grad()
(trainer := Trainer()).fit()
result = weights(trainer.model), trainer.history, trainer.epoch, trainer.model""",
    "accelerate with accumulation": """
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision="bf16"), network()
optimizer = torch.optim.AdamW(model.parameters(), 0.1); scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
class Noisy(TensorDataset):
    def __getitem__(self, n): return X[n] + torch.randn(4), Y[n]
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, DataLoader(Noisy(X), 6, shuffle=True), scheduler)
for epoch in env.loop(range(3)):
    for x, y in env.loop(loader):
        print("tick")
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y)); optimizer.step(); scheduler.step(); optimizer.zero_grad()
result = weights(model), scheduler.get_last_lr()""",
    "LoRA": """
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup
config = BertConfig(vocab_size=60_000, hidden_size=24, intermediate_size=24, num_hidden_layers=1)
model = get_peft_model(BertForSequenceClassification(config), LoraConfig(r=2, task_type="SEQ_CLS"))
optimizer = torch.optim.AdamW(model.parameters(), 0.1); scheduler = get_linear_schedule_with_warmup(optimizer, 2, 12)
for step in env.loop(range(12)):
    print("tick"); outputs = model.train()(torch.randint(99, (2, 5)), labels=Y[:2]); outputs.loss.backward()
    optimizer.step(); scheduler.step(); optimizer.zero_grad()
result = [each.tolist() for each in model.parameters() if each.requires_grad], outputs.logits.tolist()""",
    "NumPy and pandas": """
import logging, pandas as pd, PIL.Image
table = pd.DataFrame({"text": list("abcdefghijkl"), "kind": pd.Categorical(list("xy" * 6)), "n": pd.array([1, None] * 6)})
table.index = pd.date_range("2026-01-01", periods=12, tz="Europe/Paris")
Q, w, log, frames = np.zeros((400_000, 2)), np.zeros(3), pd.DataFrame(), []; first, column = w, Q[:, 1]
for number, (when, row) in enumerate(env.loop(table.iterrows())):
    print("tick"); Q[np.random.randint(400_000), 1] += 1; w = w + np.random.rand(3); cells = Q[number]
    grid, names = np.array([logging.Filter()]), np.array([[number], 'a'], object)
    table.loc[when, "upper"] = row["text"].upper(); frames.append(PIL.Image.new("RGB", (2, 2), number))
    log = pd.concat([log, pd.DataFrame([{"when": when, "w": w.sum(), "parts": [number]}])], ignore_index=True)
cells[0] = 7
result = np.argwhere(Q).tolist(), column.sum(), w.tolist(), first, table.to_csv(), table.dtypes, table.index, log, log.dtypes, row, names, frames[3].tobytes()""",
    "sparse gradients, and an optimizer with a closure": """
table, picture, calls = nn.Embedding(9, 2, sparse=True), torch.randn(3, requires_grad=True), [0]
sparse, lbfgs = torch.optim.SparseAdam(table.parameters()), torch.optim.LBFGS([picture], max_iter=2)
for _ in env.loop(range(12)):
    print("tick"); sparse.zero_grad(); table(torch.randint(9, (3,))).sum().backward(); sparse.step()
    def closure():
        lbfgs.zero_grad(); loss = picture.sin().sum(); loss.backward(); calls[0] += 1
        return loss
    lbfgs.step(closure)
result = weights(table), picture.tolist(), calls""",
    "embedding a list": """
embedder, texts, vectors = nn.Embedding(400_000, 4).eval(), [f"text {n}" for n in range(36)], []
for start in env.loop(range(0, len(texts), 3)):
    print("tick")
    with torch.inference_mode(): vectors.extend(embedder(torch.tensor([len(each) for each in texts[start : start + 3]])))
result = torch.stack(vectors).tolist()""",
    "Flax with a TrainState": """
import jax, optax, flax.linen as linen
from flax.training import train_state
class Net(linen.Module):
    @linen.compact
    def __call__(self, x): return linen.Dense(2)(linen.Dropout(0.1, deterministic=False)(x))
key, xs, ys, losses = jax.random.key(0), X.numpy(), Y.numpy(), []
state = train_state.TrainState.create(apply_fn=Net().apply, params=Net().init(key, xs)["params"], tx=optax.adam(0.1))
def step(state, x, y, key):
    error = lambda p: optax.softmax_cross_entropy_with_integer_labels(state.apply_fn({"params": p}, x, rngs={"dropout": key}), y).mean()
    loss, slopes = jax.value_and_grad(error)(state.params)
    return state.apply_gradients(grads=slopes), loss
step = jax.jit(step, donate_argnums=0)
def one_epoch(state, key):
    for rows in env.loop(jax.random.permutation(key, 24).reshape(4, 6)):
        print("tick"); key, drop = jax.random.split(key); state, loss = step(state, xs[rows], ys[rows], drop); losses.append(loss)
    return state
for epoch in env.loop(range(3)):
    key, own = jax.random.split(key); state = one_epoch(state, own)
result = jax.tree.map(lambda each: each.tolist(), (state.params, state.step, losses))""",
    "Flax's NNX and Equinox": """
import equinox, jax, optax
from flax import nnx
rngs = nnx.Rngs(0); model = nnx.Sequential(nnx.Dropout(0.2, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))
optimizer, metrics = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param), nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
other, history = equinox.nn.MLP(4, 1, 2, 1, key=jax.random.key(0)), []
@nnx.jit
def step(model, optimizer, metrics, x):
    loss, slopes = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, slopes); metrics.update(loss=loss)
for epoch in env.loop(range(3)):
    for rows in env.loop(jax.random.permutation(rngs(), 24).reshape(4, 6)):
        print("tick"); step(model, optimizer, metrics, X.numpy()[rows])
        other = jax.tree.map(lambda each: each * 0.9 if equinox.is_array(each) else each, other)
    history.append(float(metrics.compute()["loss"])); metrics.reset(); best = nnx.clone(model) if epoch < 2 else best
result = history, model(X.numpy()).tolist(), best(X.numpy()).tolist(), other(X.numpy()[0]).tolist()""",
    "MLX": """
import mlx.core as mx, mlx.nn, mlx.optimizers
from functools import partial
mx.random.seed(0); x = mx.random.normal((24, 4)); model = mlx.nn.Sequential(mlx.nn.Dropout(0.2), mlx.nn.Linear(4, 1))
optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(0.1, 12)); state = [model.state, optimizer.state, mx.random.state]
both, total, means = mlx.nn.value_and_grad(model, lambda x: model(x).square().mean()), mx.zeros(()), []
def step(x): loss, slopes = both(x); optimizer.update(model, slopes); return loss
def batches():
    order = mx.array(np.random.permutation(24))
    for start in range(0, 24, 6): yield x[order[start : start + 6]]
for epoch in env.loop(range(3)):
    for batch in env.loop(batches()):
        print("tick"); total += step(batch); mx.eval(state)
    means.append(total.item())
result = means, model.layers[1].weight.tolist(), state[1] is optimizer.state""",
    "hooks that are added, and gradients that are switched off": """
model = network(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
def damp(layer, inputs, output): return output * 0.9
for epoch in env.loop(range(4)):
    torch.set_grad_enabled(True)
    for x, y in env.loop(DataLoader(data, 12)):
        print("tick"); optimizer.zero_grad(); F.cross_entropy(model(x), y).backward(); optimizer.step()
    model[0].register_forward_hook(damp); torch.set_grad_enabled(False)
    for x, y in env.loop(DataLoader(data, 12)):
        print("tick"); last = model(x).numpy()
result = weights(model), model(X).numpy().tolist()""",
    "transfer learning with phases and a temporary folder": """
import os, tempfile
def train_model(model, optimizer, scheduler):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "best.pt"); torch.save(model.state_dict(), path); best = 0
        for epoch in env.loop(range(3)):
            for phase in ["train", "val"]:
                model.train(phase == "train"); right = 0
                for x, y in env.loop(DataLoader(data, 12, shuffle=True)):
                    print("tick"); optimizer.zero_grad()
                    with torch.set_grad_enabled(phase == "train"):
                        scores = model(x); loss = F.cross_entropy(scores, y)
                        if phase == "train": loss.backward(); optimizer.step()
                    right += (scores.argmax(1) == y).sum()
                if phase == "train": scheduler.step()
                elif right > best: best = right + 24; torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path))
    return model
model = network(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
result = weights(train_model(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)))""",
    "hooks for each epoch, a metric for each epoch, and memory that comes to be shared": """
import torchmetrics
model, target, outputs, history, tops = network(), network(), {}, [], []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def keeping(name): return lambda layer, inputs, output: outputs.update({name: output.detach()})
for epoch in env.loop(range(4)):
    handle, mean = model[0].register_forward_hook(keeping(epoch)), torchmetrics.MeanMetric()
    for n, (x, y) in enumerate(env.loop(DataLoader(data, 8))):
        print("tick"); optimizer.zero_grad(); (loss := F.cross_entropy(model(x), y)).backward(); optimizer.step()
        mean.update(loss.item()); tops.append(x.topk(1))
        if (epoch, n) == (0, 0): target[0].bias.data = model[0].bias.data; model[4].bias.register_hook(lambda g: -g)
    handle.remove(); history += [mean.compute(), model[4].bias.detach().numpy()]
result = weights(model, target), outputs, history, tops[0].indices""",
    "folds that write the same files, with only their epochs wrapped": """
import os, safetensors.torch
class Settings: out, name = "runs", "linear"
path, result = os.path.join(Settings.out, Settings.name, "best"), []
os.makedirs(os.path.dirname(path), exist_ok=True)
for fold in range(3):
    model = nn.Linear(1, 1)
    for epoch in env.loop(range(4)):
        print("tick"); model.bias.data += 1
        if epoch == 1: torch.save(model.state_dict(), path); safetensors.torch.save_file(model.state_dict(), path + "2")
    result += [torch.load(path), safetensors.torch.load_file(path + "2")]""",
    "a search whose results are kept, and a fitted model that is only read": """
from sklearn import ensemble, model_selection, tree
x, y, results = X.numpy(), Y.numpy(), []
fitted = ensemble.GradientBoostingClassifier(n_estimators=2).fit(x, y)
def predict(n):
    from sklearn.svm import SVC
    return SVC(C=n + 1).fit(x, y)
for n in env.loop(range(10)):
    print("tick"); search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(), {"max_depth": [1, 2]}, cv=2)
    results.append((search.fit(x, y).cv_results_["param_max_depth"], fitted.score(np.random.permutation(x), y), predict(n)))
    try: x.sum(axis=3)
    except Exception as error: results.append(error)
result = [str(each) for each in results]""",
    "groups of a table, and a picture that is drawn on": """
import pandas, PIL.Image
table = pandas.DataFrame({"key": list("abcdefghijkl") * 2, "word": list("xyz") * 8})
sheet, words = PIL.Image.new("L", (12, 1)), []
for n, (key, group) in enumerate(env.loop(table.groupby("key"))):
    print("tick"); words.append(group.word.unique()); sheet.paste(n + 1, (n, 0, n + 1, 1))
result = words, sheet.tobytes()""",
    "pictures in a list that are drawn on, made smaller, closed or only read": """
from PIL import Image, ImageDraw
Image.new("L", (6, 6), 9).save("one.png")
pages = [Image.open("one.png") if n % 2 else Image.new("L", (6, 6)) for n in range(12)]
for n in env.loop(range(12)):
    print("tick"); pages[n].getpixel((0, 0))
    if n % 3 == 0: ImageDraw.Draw(pages[n]).point((1, 1), n + 1)
    if n % 3 == 1: pages[n].thumbnail((3, 3))
    if n in (2, 5): pages[n].close()
result = [(page.size, page.tobytes()) for n, page in enumerate(pages) if n not in (2, 5)]""",
    "pictures that are the items, and are drawn on": """
from PIL import Image, ImageDraw
Image.new("L", (6, 6), 9).save("one.png")
pages = [Image.open("one.png") if n % 2 else Image.new("L", (6, 6)) for n in range(12)]
for n, page in enumerate(env.loop(pages)):
    print("tick"); ImageDraw.Draw(page).point((1, 1), n + 1)
result = [page.tobytes() for page in pages]""",
    "k-fold that keeps its forests and its boosters": """
import lightgbm, scipy.stats, xgboost
from sklearn import ensemble, linear_model, model_selection, neighbors
x, y, models, tests, online = X.numpy(), Y.numpy(), [], [], linear_model.SGDClassifier()
fixed = [xgboost.XGBClassifier(n_estimators=2).fit(x, y), lightgbm.LGBMClassifier(verbose=-1).fit(x, y)]
makers = [lambda: ensemble.RandomForestClassifier(2), lambda: ensemble.GradientBoostingClassifier(n_estimators=2),
          lambda: neighbors.KNeighborsClassifier(2), lambda: xgboost.XGBClassifier(n_estimators=2),
          lambda: lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=2, verbose=-1)]
for fold, (train, test) in enumerate(env.loop(model_selection.KFold(10, shuffle=True).split(x))):
    print("tick"); models.append(makers[fold % 5]().fit(x[train], y[train])); online.partial_fit(x, y, classes=[0, 1])
    tests.append(scipy.stats.ttest_ind(*(each.predict_proba(x)[:, 0] for each in fixed))); prior = scipy.stats.norm(fold)
result = [each.predict_proba(x).tolist() for each in models], online.coef_.tolist(), [each.df for each in tests]""",
    "Keras, one epoch at a time": """
import keras
keras.utils.set_random_seed(0); model = keras.Sequential([keras.Input([4]), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile("adam", "mse"); losses = []
for epoch in env.loop(range(12)):
    print("tick"); history = model.fit(X.numpy(), Y.numpy(), initial_epoch=epoch, epochs=epoch + 1, verbose=0)
    losses += history.history["loss"]
result = losses, [each.tolist() for each in model.get_weights()]""",
}


@pytest.mark.parametrize("name", STYLES)
def test_it_is_exact_after_two_kills(programs, name):
    # While a graph awaits its backward(), the save waits too, so that kill costs the episode.
    programs.require_exact(START + STYLES[name], [4, 5], most_redone=2 if "policy" in name else 1)


@pytest.mark.parametrize("name", ["a classifier with early stopping", "fine-tuning that rebuilds, grows and replaces"])
def test_it_is_exact_wherever_it_is_killed(programs, name):
    programs.require_exact(START + STYLES[name], [2] * 14, [3] * 7)


@pytest.mark.parametrize(
    ("opening", "write"),
    [
        ("import h5py; out = h5py.File('o', 'w').create_dataset('x', (3,))", "out[n] = 1"),
        ("import pyarrow.parquet as pq, pyarrow as pa; out = pq.ParquetWriter('o', pa.schema([]))", "out.write_table"),
    ],
)
def test_a_table_that_a_rerun_would_empty_is_refused(programs, opening, write):
    assert "write them after the loop" in programs.run(f"{opening}\nfor n in env.loop(range(3)): {write}").error


def test_a_keras_model_that_is_compiled_again_is_refused(programs):
    code = STYLES["Keras, one epoch at a time"].replace('print("tick");', 'model.compile("sgd", "mae");')
    assert "The loop has compiled `model` again" in programs.run(START + code).error


@pytest.mark.parametrize(("made_from", "error"), [("epoch", ""), ("model.bias.detach()", "items are not those")])
def test_large_items_that_the_way_back_makes_again_must_be_the_same(programs, made_from, error):
    code = f"""{START}
model, seen = nn.Linear(1, 1), []
for epoch in env.loop(range(1)):
    for (x,) in env.loop(DataLoader(TensorDataset(torch.ones(5_000_000) + {made_from}), 2)):
        print("tick"); model.bias.data += 1; seen.append(x.sum().item())
        if len(seen) == 3: break
result = seen"""
    programs.run(code, folder := programs.new_folder(), kill=2)
    resumed = programs.run(code, folder)
    assert error in resumed.error
    assert resumed.result == (None if error else "[2.0, 2.0, 2.0]")


def size_of_the_last_checkpoint(programs, code, **options):
    folder = programs.new_folder()
    assert not programs.run(START + code, folder, **options).error
    last = max(folder.glob("p/model/checkpoint-*"), key=lambda path: int(re.sub(r"\D", "", path.name)))
    return sum(file.stat().st_size for file in last.rglob("*"))


@pytest.mark.parametrize("name", ["LoRA", "embedding a list"])
def test_weights_that_are_only_read_are_not_saved(programs, name):
    assert size_of_the_last_checkpoint(programs, STYLES[name]) < 300_000  # of about 6 MB


def test_data_is_not_saved_and_a_large_temporary_only_at_the_end(programs):
    code = """
pictures, texts, total = np.ones((2000, 1000)), [str(n) * 200 for n in range(20_000)], 0
for n in env.loop(range(3)):
    print("tick"); batch = pictures[n * 500 : n * 500 + 500]
    with torch.no_grad(): logits = torch.ones(1_000_000) * n
    total += batch.sum() + logits.sum() + len(texts[n])
result = total, logits.sum(), batch.base is pictures"""
    assert size_of_the_last_checkpoint(programs, code, kill=3) < 100_000
    assert 4_000_000 < size_of_the_last_checkpoint(programs, code) < 4_100_000
    programs.require_exact(START + code, [3])


def test_a_temporary_that_is_too_large_for_the_last_save_is_unbound(programs):
    code = (
        "large = 'stale'\nfor n in env.loop(range(2)): large = np.zeros(101_000_000, 'u1')\nresult = len(eval('large'))"
    )
    first, again = programs.run(START + code, folder := programs.new_folder()), programs.run(START + code, folder)
    assert first.result == "101000000"
    assert "NameError: name 'large' is not defined" in again.error
    assert "Not kept, and so not set: large." in again.said


@pytest.mark.parametrize(
    "write", ["big[n * 7 + 1] = 1", "np.put(big, n * 7 + 1, 1)", "tensor.data.narrow(0, n * 7 + 1, 1).add_(1)"]
)
def test_one_changed_number_in_a_large_array_is_noticed(programs, write):
    code = f"""
big, tensor = np.zeros(6_000_000), torch.zeros(12_000_000)
for n in env.loop(range(3)):
    print("tick"); {write}
result = big.sum(), tensor.sum()"""
    programs.require_exact(START + code, [3])


def test_unseeded_weights_come_back_and_a_wrapper_may_come_or_go(programs):
    code = """
torch.seed(); plain = network(); model = {}; optimizer = torch.optim.Adam(model.parameters())
for n in env.loop(range({})):
    print("tick"); model(X).sum().backward(); optimizer.step()
result = weights(plain)"""
    folder = programs.new_folder()
    first = programs.run(START + code.format("plain", 2), folder)
    for wrapped in ("nn.DataParallel(plain)", "torch.compile(plain, backend='eager')"):
        assert programs.run(START + code.format(wrapped, 2), folder)[:3] == (first.result, "", 0)
    longer = programs.run(START + code.format("torch.compile(plain, backend='eager')", 3), folder)
    assert programs.run(START + code.format("plain", 3), folder)[:3] == (longer.result, "", 0)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("Linear(4, 2)", "Linear(4, 3)", r"its model.0.weight has the shape \(2, 4\), not \(3, 4\)"),
        ("Linear(4, 2)", "Linear(4, 2), nn.Linear(2, 2)", "its model has no 1.weight"),
        ("Adam", "SGD", "its optimizer was Adam, and is now SGD"),
    ],
)
def test_going_on_with_an_edit_that_does_not_fit_is_an_error(programs, before, after, words):
    code = """
model = nn.Sequential(nn.Linear(4, 2)); optimizer = torch.optim.Adam(model.parameters())
for epoch in env.loop(range(3), if_edited="continue"): model(X).sum().backward(); optimizer.step()
result = 0"""
    programs.run(START + code, folder := programs.new_folder())
    assert re.search(f"^NbenvError: .*{words}", programs.run(START + code.replace(before, after), folder).error)


def test_restore_finds_the_variables_and_the_best_model_leaves_the_history_whole(programs):
    making = START + "model = network(); optimizer = torch.optim.SGD(model.parameters(), 0.1); losses = []\n"
    training = """
checkpoints, seen = env.checkpoints(best="min"), []
for epoch in env.loop(range(4)):
    model(X).sum().backward(); optimizer.step(); losses.append(epoch); checkpoints.score(abs(epoch - 1)); seen.append(weights(model))
"""
    folder = programs.new_folder()
    best, last = eval(programs.run(making + training + "result = seen[1], seen[3]", folder).result)
    for code, expected in {
        "step = env.checkpoints().restore()": (4, last, [0, 1, 2, 3]),
        "step = env.checkpoints({'model': model}).restore('best')": (2, best, []),
        "step = env.checkpoints({'losses': losses}).restore(2); step = step, losses": None,
        training + "step = env.checkpoints().restore('best')": (2, best, [0, 1, 2, 3]),
        "step = 0; model.load_state_dict(torch.load(env.checkpoints().best().path / 'nbenv-state.pt')['model'])": (
            0,
            best,
            [],
        ),
    }.items():
        outcome = programs.run(
            f"{making}{code}\nresult = {'step, weights(model), losses' if expected else 'step'}", folder
        )
        assert (outcome.error, outcome.result) == ("", repr(expected or (2, [0, 1])))


def test_what_the_loop_has_dropped_is_freed(programs):
    code = """
import gc, weakref; gc.disable()
params = {"w": torch.zeros(9_000_000)}; frozen = [torch.ones(9_000_000)]; first, freed = weakref.ref(params["w"]), []
for n in env.loop(range(4)):
    print("tick"); params = {"w": params["w"] + 1}; frozen = [frozen[0]]; freed.append(first() is None)
result = freed[2:], params["w"].sum(), frozen[0].sum()"""
    assert programs.run(START + code, every="1h").result.startswith("([True, True]")
    assert programs.require_exact(START + code, [2, 2]).result.startswith("([True, True]")
    assert size_of_the_last_checkpoint(programs, code) < 37_000_000
