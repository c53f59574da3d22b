"""One ordinary `fit()` with our callback is killed, and ends as it does without nbenv, on each of Keras's back ends."""

import pytest

from tests.checkpoints.conftest import serving
from tests.rig import needs

pytestmark = pytest.mark.full
on_jax = serving("import keras", needed=("keras", "jax"), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
on_torch = serving("import keras", needed=("keras", "torch"), KERAS_BACKEND="torch")
on_tensorflow = serving("import keras", interpreter="tensorflow", KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")

START = """
import keras, numpy as np
from keras import callbacks, layers
keras.utils.set_random_seed(0)
x = np.random.rand(40, 4).astype("f4"); y = x.sum(1) + np.random.rand(40).astype("f4")
def network(rate=0.3, **options):
    made = keras.Sequential([layers.Dense(4), layers.Dropout(0.2), layers.Dense(1)])
    made.compile(keras.optimizers.Adam(rate, **options), "mse", metrics=["mae"])
    return made
model = network()
tick = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: print("tick"))
ours = env.checkpoints().callback()
"""
END = (
    "\nresult = [each.tolist() for each in model.get_weights()], history.history, history.epoch, globals().get('more')"
)
SEQUENCE = """
class Batches(keras.utils.PyDataset):
    def __init__(self): super().__init__(); self.order = np.arange(40)
    def __len__(self): return 5
    def __getitem__(self, number): rows = self.order[number::5]; return x[rows], y[rows]
    def on_epoch_end(self): np.random.shuffle(self.order)
"""
FITS = {
    "callbacks with a memory": """
class Watch(callbacks.Callback):
    def on_train_begin(self, logs): self.lowest = []
    def on_epoch_end(self, epoch, logs): self.lowest.append(min([logs["loss"], *self.lowest]))
    def on_train_end(self, logs): self.last = logs["val_loss"]
stopper, watch = callbacks.EarlyStopping(patience=3, min_delta=0.1, restore_best_weights=True), Watch()
others = [stopper, callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=0.1), watch, callbacks.CSVLogger("log.csv"),
    callbacks.CSVLogger("added.csv", append=True), callbacks.ModelCheckpoint("best.keras", save_best_only=True)]
history = model.fit(x, y, batch_size=8, epochs=30, validation_split=0.2, verbose=0, callbacks=[ours, tick, *others])
assert 4 < len(history.epoch) < 30 and len(set(history.history["learning_rate"])) > 1
best = keras.models.load_model("best.keras").get_weights()[0].tolist()
more = stopper.best_epoch, watch.lowest, watch.last, open("log.csv").read(), open("added.csv").read(), best""",
    "epochs that end in the middle of the data": """
history = model.fit(x, y, batch_size=4, epochs=7, initial_epoch=1, steps_per_epoch=5, validation_data=(x, y), verbose=0, callbacks=[tick, ours])""",
    "a PyDataset": SEQUENCE
    + "history = model.fit(Batches(), epochs=6, steps_per_epoch=5, verbose=0, callbacks=[tick, ours])",
    "a generator": """
def batches():
    rng = np.random.default_rng(0)
    while True: rows = rng.integers(40, size=8); yield x[rows], y[rows]
history = model.fit(batches(), epochs=6, steps_per_epoch=3, verbose=0, callbacks=[tick, ours])""",
    "two phases, with averaged weights": """
model = network(use_ema=True)
model.fit(x, y, epochs=3, verbose=0, callbacks=[tick, ours, callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)])
model.layers[0].trainable = False; model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
history = model.fit(x, y, epochs=6, initial_epoch=3, verbose=0, callbacks=[tick, ours])""",
}
OF_TENSORFLOW = """
import tensorflow as tf
noise = 0.1
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).map(lambda x, y: (x + noise * tf.random.normal([4]), y)).batch(8)
history = model.fit(data, epochs=6, verbose=0, callbacks=[tick, ours])"""


@pytest.mark.parametrize("backend", ["on_jax", "on_torch", "on_tensorflow"])
@pytest.mark.parametrize("name", FITS)
def test_a_fit_that_is_killed_twice_ends_as_an_unbroken_one(request, backend, name):
    request.getfixturevalue(backend).require_exact(START + FITS[name] + END, [3, 3])


def test_a_dataset_of_tensorflows(on_tensorflow):
    on_tensorflow.require_exact(START + OF_TENSORFLOW + END, [3, 3])


def test_two_phases_and_their_validation_read_on_from_one_shuffled_dataset(on_tensorflow):
    phases = """
import tensorflow as tf
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(8)
model.fit(data.skip(1), epochs=3, validation_data=data.take(1), verbose=0, callbacks=[tick, ours])
history = model.fit(data, epochs=3, verbose=0, callbacks=[tick, ours])
more = model.get_metrics_result(), next(iter(data))[1].numpy().tolist()"""
    on_tensorflow.require_exact(START + phases + END, [3, 3])


def test_a_gan_with_two_optimizers_that_is_never_called_itself(on_tensorflow):
    gan = """
import tensorflow as tf
class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = (keras.Sequential([keras.Input((4,)), layers.Dense(width)]) for width in (4, 1))
        self.for_maker, self.for_judge = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.2)
    def train_step(self, real):
        for part, optimizer, sign in ((self.judge, self.for_judge, 1), (self.maker, self.for_maker, -1)):
            with tf.GradientTape() as tape: loss = sign * tf.reduce_mean(tf.tanh(self.judge(self.maker(real))) - self.judge(real))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}
model = Gan(); model.compile()
history = model.fit(x, epochs=4, verbose=0, callbacks=[tick, ours])"""
    on_tensorflow.require_exact(START + gan + END, [3])


NOISY = """
import tensorflow as tf
class Noise(layers.Layer):
    def __init__(self): super().__init__(); self.seeds, self.own = keras.random.SeedGenerator(), tf.random.Generator.from_seed(1)
    def call(self, x): return x + tf.random.normal([4])
model = keras.Sequential([keras.Input((4,)), Noise(), layers.Dense(1)]); model.compile("sgd", "mse")
history = model.fit(x, y, epochs=3, verbose=0, callbacks=[tick, ours])"""


@pytest.mark.parametrize("source", ["tf.random", "self.own"])
def test_a_model_that_draws_from_tensorflows_generators_is_refused(on_tensorflow, source):
    outcome = on_tensorflow.run(START + NOISY.replace("tf.random.normal", f"{source}.normal") + END)
    assert "draws from tf.random in sequential_1_1/noise_1/" in outcome.error
    assert outcome.ticks == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [("keras.utils.set_random_seed(0)", ""), ("env.checkpoints()", "env.checkpoints(ignore=['tf.random'])")],
)
def test_but_not_without_a_seed_or_if_that_is_ignored(on_tensorflow, old, new):
    assert on_tensorflow.run(START.replace(old, new) + NOISY + END)[1:3] == ("", 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [("tf.random.normal([4])", "keras.random.normal([4], seed=self.seeds)"), ('"mse"', '"mse", run_eagerly=True')],
)
def test_kerass_draws_and_tensorflows_eager_ones_go_on(on_tensorflow, old, new):
    on_tensorflow.require_exact(START + NOISY.replace(old, new) + END, [3])


@pytest.mark.parametrize(
    ("data", "in_a_callback"),
    [
        ("(some(np.random.randint(20), random.randrange(20)) for _ in range(9999))", "0"),
        ("(some(np.random.randint(20), 0) for _ in range(9999))", "random.random()"),
        ("Batches()", "random.random()"),
    ],
)
def test_data_that_tensorflow_reads_ahead_and_that_draws_from_global_generators(on_tensorflow, data, in_a_callback):
    fit = f"""
import random
def some(*rows): return x[list(rows)], y[list(rows)]
class Batches(keras.utils.PyDataset):
    def __len__(self): return 99
    def __getitem__(self, number): return some(number % 40, np.random.randint(40))
more = []; drawing = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: more.append({in_a_callback}))
history = model.fit({data}, epochs=5, steps_per_epoch=3, verbose=0, callbacks=[tick, drawing, ours])"""
    on_tensorflow.require_exact(START + fit + END, [3, 2])


def test_a_fit_for_each_fold_of_a_loop(on_torch):
    folds = """
more = []
for fold in env.loop(range(2)):
    model = network()
    history = model.fit(x[fold::2], y[fold::2], epochs=3, verbose=0, callbacks=[tick, ours])
    more.append(history.history)"""
    on_torch.require_exact(START + folds + "\nresult = more", [3, 4])


PLAIN = 'history = model.fit(x, y, batch_size=8, epochs=3, verbose=0, callbacks=[tick, ours, callbacks.EarlyStopping("loss", patience=5)])'


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("batch_size=8", "batch_size=4", "batch_size is 4 and was 8"),
        ("patience=5", "patience=1", "EarlyStopping's patience is 1 and was 5"),
        ("rate=0.3", "rate=0.1", "learning_rate is 0.1 and was 0.3"),
        ("fit(x, y", "fit(x, y + 1", "y "),
        ("[tick, ours", '[callbacks.ReduceLROnPlateau("loss"), tick, ours', "ReduceLROnPlateau"),
        ("epochs=3", "epochs=5", None),
    ],
)
def test_an_edit_is_a_new_run_and_more_epochs_go_on(on_torch, old, new, reason):
    code = START + PLAIN + END
    on_torch.require_the_edited_result(code, code.replace(old, new), reason)


@pytest.mark.parametrize(
    ("old", "new"), [("noise = 0.1", "noise = 0.2"), ("batch(8)", "batch(4)"), ("(x, y)).", "(x, -y)).")]
)
def test_so_is_an_edit_to_a_dataset_of_tensorflows(on_tensorflow, old, new):
    code, folder = START + OF_TENSORFLOW.replace("epochs=6", "epochs=1") + END, on_tensorflow.new_folder()
    on_tensorflow.run(code, folder)
    assert on_tensorflow.run(code.replace(old, new), folder).ticks == 1


def test_and_to_the_generator_of_such_a_dataset(on_tensorflow):
    fit = """
import tensorflow as tf
def rows(): yield x, y
data = tf.data.Dataset.from_generator(rows, output_signature=(tf.TensorSpec((None, 4)), tf.TensorSpec((None,))))
history = model.fit(data, verbose=0, callbacks=[tick, ours])"""
    code, folder = START + fit + END, on_tensorflow.new_folder()
    assert [on_tensorflow.run(each, folder).ticks for each in (code, code, code.replace("yield x", "yield -x"))] == [
        1,
        0,
        1,
    ]


FUNCTIONAL = """
inputs, base = keras.Input((4,)), keras.Sequential([layers.Dense(4), layers.Dropout(0.5)])
base.trainable = True
model = keras.Model(inputs, layers.Dense(1)(base(inputs * 2.0, training=True)))
model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.01, 9)), "mse", metrics=None, loss_weights=1.0)
history = model.fit(x, y, verbose=0, callbacks=[tick, ours])"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("trainable = True", "trainable = False"),
        ("training=True", "training=False"),
        ("* 2.0", "* 3.0"),
        ("0.01, 9", "0.02, 9"),
        ("metrics=None", "metrics=[keras.metrics.MeanAbsoluteError()]"),
        ("loss_weights=1.0", "loss_weights=2.0"),
    ],
)
def test_so_is_an_edit_to_the_graph_or_to_compile(on_torch, old, new):
    code, folder = START + FUNCTIONAL + END, on_torch.new_folder()
    assert [
        on_torch.run(each, folder).ticks for each in (code, code.replace(old, new), code.replace(old, new), code)
    ] == [1, 1, 0, 0]


def test_a_callback_that_changes_a_layers_setting_is_refused(on_torch):
    change = 'callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(model.layers[1], "rate", 0.5)), tick,'
    outcome = on_torch.run(START + PLAIN.replace("tick,", change) + END)
    assert "model.layers[1].rate has changed from 0.2 to 0.5" in outcome.error
    assert outcome.ticks == 1


def test_a_schedule_that_reads_the_number_of_epochs_makes_that_an_edit(on_torch):
    schedule = """
class Decay(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs): self.model.optimizer.learning_rate = 1 - epoch / self.params["epochs"]
"""
    code, folder = START + schedule + PLAIN.replace("[tick,", "[tick, Decay(),") + END, on_torch.new_folder()
    on_torch.run(code, folder)
    assert "epochs is 5 and was 3" in on_torch.run(code.replace("epochs=3", "epochs=5"), folder).said


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[tick,", '[tick, callbacks.BackupAndRestore("backup"),', "BackupAndRestore would resume"),
        ("verbose=0", "verbose=0, validation_data=iter([(x, y)] * 9)", "validation_data is a generator"),
    ],
)
def test_what_could_not_be_resumed_is_refused_before_the_first_epoch(on_torch, old, new, words):
    outcome = on_torch.run(START + PLAIN.replace(old, new) + END)
    assert words in outcome.error
    assert outcome.ticks == 0


def test_a_score_picks_the_best_epoch_and_the_run_is_listed(on_torch):
    outcome = on_torch.run(
        START
        + """
checkpoints = env.checkpoints(best="min")
score = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: checkpoints.score(abs(epoch - 1)))
kept = []; keep = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: kept.append(model.get_weights()[0].tolist()))
model.fit(x, y, epochs=4, verbose=0, callbacks=[checkpoints.callback(), score, keep])
[run], second = env.experiments(), kept[1]
result = checkpoints.restore("best"), model.get_weights()[0].tolist() == second, run.step, run.settings["model.optimizer.learning_rate"]"""
    )
    assert outcome[:2] == ("(2, True, 4, 0.3)", "")


def test_the_recipe_with_a_fit_for_each_epoch_still_runs(on_torch):
    recipe = """
model.build((None, 4)); checkpoints = env.checkpoints({"model": model}, best="min")
for epoch in checkpoints.loop(range(4)):
    print("tick"); history = model.fit(x, y, initial_epoch=epoch, epochs=epoch + 1, verbose=0)
    checkpoints.score(history.history["loss"][-1])
result = [each.tolist() for each in model.get_weights()]"""
    on_torch.require_exact(START + recipe, [3])


def test_an_error_and_then_the_same_cell_again_in_one_kernel(machine):
    needs.module("keras")
    kernel = machine.with_variables(KERAS_BACKEND="torch").kernel()
    above = """
class Failing(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        if epoch == 3 and os.path.exists("fail"): os.remove("fail"); raise InterruptedError
ours = env.checkpoints(folder=folder).callback(every=0)
others = [callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9), callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)]"""
    fit = "history = model.fit(x, y, batch_size=8, epochs=6, verbose=0, callbacks=[ours, Failing(), tick, *others])"
    shown = f"{END}; print(result)"
    kernel.run("import nbenv, os; env = nbenv.setup('p'); folder = 'unbroken'")
    kernel.run(START + above)
    kernel.run(fit)
    unbroken = kernel.run(shown).stdout
    kernel.run("folder = 'broken'; open('fail', 'w').close()")
    kernel.run(START + above)
    assert "InterruptedError" in kernel.attempt(fit).error
    for ticks in (3, 0):
        assert (again := kernel.run(fit)).stdout.count("tick") == ticks, again.stdout
        assert kernel.run(shown).stdout == unbroken


def test_the_rate_inside_a_loss_scaler_is_an_edit_and_may_be_lowered_by_a_callback(on_torch):
    code = f"""{START}model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.02)), "mse")
lowering = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
history = model.fit(x, y, epochs=4, verbose=0, callbacks=[tick, ours, lowering]){END}"""
    on_torch.require_exact(code, [4])
    on_torch.run(code, folder := on_torch.new_folder())
    assert "learning_rate is 0.01 and was 0.02" in on_torch.run(code.replace("0.02", "0.01"), folder).said
