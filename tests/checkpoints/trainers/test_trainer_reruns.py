"""A rerun of a Trainer ends as the same program does without nbenv, or names the edit that keeps it from that."""

import json
import shutil

import pytest

from tests.rig import needs
from tests.rig.programs import Programs

pytestmark = pytest.mark.full

IMPORTS = """
import sys
sys.modules["bitsandbytes"] = None  # which peft would take seconds to import in each run
import datasets, peft, tokenizers, torch, transformers
from transformers import BertForMaskedLM, BertForSequenceClassification, Trainer
"""
# Each process draws other numbers, as it does when it is not forked.
RESEED = "import numpy, torch; torch.seed(); numpy.random.seed()"
PROGRAM = """
import os, datasets, peft, tokenizers, torch, transformers as hf
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("_?abcdef")}, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", mask_token="?")
rows = datasets.Dataset.from_list([{"text": "a b c d e f"[: 3 + n], "label": n % 2} for n in range(8)])
data = rows.map(lambda row: tokenizer(row["text"]), remove_columns="text")
config = hf.BertConfig(vocab_size=8, hidden_size=12, intermediate_size=12, num_hidden_layers=1)
if not os.path.exists("base"):
    with torch.random.fork_rng():
        torch.default_generator.manual_seed(5)
        hf.BertModel(config).save_pretrained("base")
hf.set_seed(0)
model = hf.BertForSequenceClassification.from_pretrained("base", hidden_dropout_prob=0.1)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8))
collator = hf.DataCollatorWithPadding(tokenizer)
class Ticks(hf.TrainerCallback):
    def on_step_begin(self, *arguments, **others):
        print("tick")
def metrics(predictions):
    return {"score": 1.0}
options = dict(num_train_epochs=2, per_device_train_batch_size=2, learning_rate=0.1, lr_scheduler_type="constant")
callbacks = [Ticks]
checkpoints = env.checkpoints()
def train():
    arguments = hf.TrainingArguments(
        "p/model" if not hasattr(env, "paths") else env.paths.model,
        report_to="none", disable_tqdm=True, use_cpu=True, save_total_limit=2, **options,
    )
    trainer = hf.Trainer(
        model, arguments, collator, data, data, compute_metrics=metrics, callbacks=[checkpoints.callback(0), *callbacks]
    )
    trainer.train(resume_from_checkpoint=checkpoints.latest())
    return trainer.state.global_step, sum(each.double().square().sum().item() for each in model.parameters())
result = train()
"""
LORA = 'model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8))\n'
UNSEEDED = PROGRAM.replace("hf.set_seed(0)\n", "")


def adding(lines, program=PROGRAM):
    return program.replace("result = train()", f"{lines}\nresult = train()")


def choosing(choice, program):
    return program.replace("env.checkpoints()", f"env.checkpoints({choice})")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    for name in ("transformers", "datasets", "peft"):
        needs.module(name)
    programs = Programs(tmp_path_factory.mktemp("trainer"), f"exec({IMPORTS!r})")
    yield programs
    programs.close()


@pytest.fixture(scope="module")
def half_done(programs):
    programs.run(PROGRAM, folder := programs.new_folder(), kill=4)
    return folder


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"label": n % 2', '"label": n // 4', "train_dataset has other values"),
        ("Padding(tokenizer)", "Padding(tokenizer, pad_to_multiple_of=4)", "pad_to_multiple_of is 4 and was None"),
        ("lora_alpha=8", "lora_alpha=16", "lora_alpha is 16 and was 8"),
        ("r=4", "r=2", "r is 2 and was 4"),
        ("prob=0.1", "prob=0.3", "is 0.3 and was 0.1"),
        ("prob=0.1", "prob=0.1, num_hidden_layers=2", "num_hidden_layers is 2 and was 1"),
        ("set_seed(0)", "set_seed(1)", "seed is 1 and was 0"),
    ],
)
def test_an_edit_is_named(programs, half_done, old, new, words):
    outcome = programs.run(PROGRAM.replace(old, new), half_done)
    assert words in outcome.error
    assert outcome.ticks == 0


def test_the_record_has_no_text_and_one_without_traits_resumes(programs, half_done):
    shutil.copytree(half_done, folder := programs.new_folder(), dirs_exist_ok=True)
    [file] = folder.rglob("checkpoint-3/nbenv-run.json")
    assert "a b c" not in file.read_text()
    record = json.loads(file.read_text())
    file.write_text(json.dumps({key: record[key] for key in ("settings", "edited_at", "best", "diverged")}))
    outcome = programs.run(PROGRAM, folder)
    assert (outcome.ticks, outcome.result) == (5, programs.run(PROGRAM, is_plain=True).result)


def test_a_new_run_gives_the_edited_result_and_undoing_the_edit_resumes(programs):
    edited = PROGRAM.replace("r=4", "r=2")
    programs.run(PROGRAM, folder := programs.new_folder(), kill=4)
    assert "would override" in programs.run(choosing("if_edited='continue'", edited), folder).error
    outcome = programs.run(choosing("if_edited='new'", edited), folder)
    assert (outcome.error, outcome.result) == ("", programs.run(edited, is_plain=True).result)
    outcome = programs.run(PROGRAM, folder)
    assert (outcome.ticks, outcome.result) == (5, programs.run(PROGRAM, is_plain=True).result)


def test_it_goes_on_with_other_data_if_it_is_told_to(programs):
    edited = adding("data = data.select(range(7, -1, -1))")
    programs.run(PROGRAM, folder := programs.new_folder(), kill=4)
    outcome = programs.run(choosing("if_edited='continue'", edited), folder)
    assert (outcome.error, outcome.ticks) == ("", 5)
    assert "It goes on with the edit: train_dataset has other values" in outcome.said
    assert programs.run(edited, folder).result == outcome.result


@pytest.mark.parametrize(
    "program", [UNSEEDED, UNSEEDED.replace(LORA, "model.resize_token_embeddings(9, None, False)\n")]
)
def test_new_weights_more_epochs_and_the_machine_are_no_edits(programs, program):
    programs.run(program, folder := programs.new_folder(), kill=4, before=RESEED)
    switches = "options.update(num_train_epochs=3, bf16=True, dataloader_num_workers=1); model.to(torch.bfloat16)"
    outcome = programs.run(adding(switches, program).replace("1.0}", "2.0}"), folder, before=RESEED)
    assert (outcome.error, outcome.ticks) == ("", 9)


def test_a_split_without_a_seed_is_named_as_such(programs):
    program = adding("data = data.train_test_split(2)['train']", UNSEEDED)
    programs.run(program, folder := programs.new_folder(), kill=3, before="import numpy; numpy.random.seed(1)")
    error = programs.run(program, folder, before="import numpy; numpy.random.seed(2)").error
    assert "train_dataset has other values" in error
    assert "If you have changed nothing, that is made anew each time" in error
    assert programs.run(choosing("ignore=['train_dataset']", program), folder).ticks == 4


@pytest.mark.parametrize("program", [PROGRAM, PROGRAM.replace(LORA, "")])
def test_the_trainers_cell_goes_on_with_the_model_that_it_has_trained(programs, program):
    longer = adding("options['num_train_epochs'] = 3", program)
    outcome = programs.run(adding("train(); options['num_train_epochs'] = 3", program), folder := programs.new_folder())
    assert (outcome.error, outcome.result) == ("", programs.run(longer, is_plain=True).result)
    assert programs.run(longer, folder)[:3] == (outcome.result, "", 0)


@pytest.mark.parametrize("program", [PROGRAM, PROGRAM.replace(LORA, "")], ids=["adapter", "whole model"])
def test_a_loop_after_a_trainer_that_has_ended_resumes(programs, program):
    testing = """
model.eval()
result = []
for row in env.loop(data.to_list()):
    print("tick")
    result.append(model(torch.tensor([row["input_ids"]])).logits.tolist())
"""
    programs.require_exact(program + testing, [12])


STOPPING = """
options.update(num_train_epochs=9, metric_for_best_model="score", load_best_model_at_end=True, {})
callbacks.append(hf.EarlyStoppingCallback(2))
"""
OWN_STOP = """
class Tired(hf.TrainerCallback):
    steps = 0
    def on_step_end(self, args, state, control, **others):
        self.steps += 1
        control.should_training_stop = self.steps == 6
callbacks.append(Tired())
"""


@pytest.mark.parametrize(
    ("lines", "kill"),
    [
        (STOPPING.format("eval_strategy='steps', eval_steps=2, save_steps=2"), 6),
        (STOPPING.format("eval_strategy='epoch', save_strategy='best'"), 9),
        (OWN_STOP, 3),
    ],
)
def test_an_early_stop_comes_at_the_same_step_and_stays(programs, lines, kill):
    programs.require_exact(adding(lines), [kill])


def test_more_patience_is_an_edit_that_it_can_go_on_with(programs):
    program = adding(STOPPING.format("eval_strategy='steps', eval_steps=2, save_steps=2"))
    programs.run(program, folder := programs.new_folder())
    assert "code of compute_metrics() has changed" in programs.run(program.replace("1.0}", "2.0}"), folder).error
    patient = program.replace("Callback(2)", "Callback(3)")
    assert "early_stopping_patience is 3 and was 2" in programs.run(patient, folder).error
    outcome = programs.run(choosing("if_edited='continue'", patient), folder)
    assert (outcome.ticks, outcome.result) == (2, programs.run(patient, is_plain=True).result)


MASKING = """
model = hf.BertForMaskedLM(config)
data, collator = data.remove_columns("label"), hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.7)
options.update(per_device_train_batch_size=1, {})
"""


@pytest.mark.parametrize(
    ("options", "kills"),
    [
        ("max_steps=14", [2, 5, 4, 3]),
        ("gradient_accumulation_steps=3", [3, 4]),
        ("num_train_epochs=1, dataloader_num_workers=1", [5]),
        ("train_sampling_strategy='group_by_length', num_train_epochs=1", [5]),
    ],
)
def test_it_resumes_exactly_though_loading_draws_random_numbers(programs, options, kills):
    programs.require_exact(adding(MASKING.format(options), PROGRAM.replace(LORA, "")), kills)


def test_a_generator_that_loading_draws_from_is_refused_in_the_first_step(programs):
    program = adding(MASKING.format("max_steps=2"), PROGRAM.replace(LORA, ""))
    outcome = programs.run(program.replace("mlm_probability=0.7", "seed=3"))
    assert "draws from `data_collator.generator`" in outcome.error
    assert outcome.ticks == 0
    assert 'ignore=["data_collator"]' in outcome.error
    assert (
        programs.run(choosing("ignore=['data_collator']", program.replace("mlm_probability=0.7", "seed=3"))).ticks == 2
    )
    assert programs.run(adding("import random; collator.unused = random.Random(1)", program)).ticks == 2
