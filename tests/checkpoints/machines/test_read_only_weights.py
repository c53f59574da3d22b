"""QLoRA with real bitsandbytes, and a model that accelerate has offloaded."""

import pytest

from tests.checkpoints.conftest import serving

pytestmark = pytest.mark.full
programs = serving(
    "import accelerate, bitsandbytes, peft, torch._dynamo, transformers.models.llama.modeling_llama",
    needed=("bitsandbytes", "peft"),
)

START = """
import glob, os, peft, torch, transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
sizes = dict(vocab_size=32, hidden_size=128, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2)
base = AutoModelForCausalLM.from_config(LlamaConfig(**sizes))
base.model.layers[0].mlp.up_proj.weight.data *= int(os.environ.get("FACTOR", 1))  # other scales, and the same 4 bits
base.save_pretrained("base"); del base
OFFLOADED = {"model.embed_tokens": "cpu", "model.layers.0.self_attn": "cpu", "model.layers.0.mlp": "disk", "lm_head": "cpu"}
OFFLOADED |= {f"model.{name}": "cpu" for name in ("norm", "rotary_emb", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")}
OPTIONS = {
    "4 bits": dict(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), device_map="cpu"),
    "nested": dict(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True), device_map="cpu"),
    "8 bits": dict(quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu"),
    "offloaded": dict(device_map=OFFLOADED, offload_folder="offloaded"),
    "whole": {},
}[os.environ["KIND"]]
def loading(**options):
    def load():
        model = AutoModelForCausalLM.from_pretrained("base", **options)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)).train()
    return load
model = loading(**OPTIONS)()
def adam(model):
    import bitsandbytes
    return bitsandbytes.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad], 0.05, min_8bit_size=64)
optimizer, losses = adam(model), []
def step(model, optimizer):
    print("tick"); tokens = torch.randint(32, (2, 4))
    loss = model(tokens, labels=tokens).loss; loss.backward(); optimizer.step(); optimizer.zero_grad(); losses.append(loss.item())
"""
LOOP = "for number in env.loop(range(5)): model.eval(); model.train(); step(model, optimizer)"
NAMED = 'for number in env.checkpoints({"model": model}).loop(range(5)): step(model, optimizer)'
BY_HAND = """
checkpoints = env.checkpoints({"model": model, "optimizer": optimizer, "losses": losses})
for number in range(checkpoints.restore(), 5):
    step(model, optimizer); checkpoints.save(number + 1)
"""
KINDS = ["4 bits", "nested", "8 bits", "offloaded"]
SMALL = """
size = max(map(os.path.getsize, glob.glob("**/nbenv-state.pt", recursive=True)), default=0)
assert size < (400_000 if os.environ["KIND"] == "offloaded" else 128 * 512 * 3 / 2), size  # less than the layers left out
result = losses
"""


def with_(kind, factor=1):
    return f"import os; os.environ.update(KIND={kind!r}, FACTOR='{factor}')"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loop", [LOOP, NAMED], ids=["a loop", "named"])
def test_a_loop_resumes_without_the_weights_that_it_can_only_read(programs, kind, loop):
    programs.require_exact(START + loop + SMALL, [3, 2], before=with_(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_so_does_a_state_which_refuses_another_base(programs, kind):
    code, folder = START + BY_HAND + SMALL, programs.new_folder()
    plain = programs.run(START + LOOP + SMALL, is_plain=True, before=with_(kind))
    programs.run(code, folder, kill=4, before=with_(kind))
    other = programs.run(code, folder, before=with_(kind, factor=2))
    assert "it was saved with another base_model.model.model.layers.0.mlp.up_proj.weight" in other.error
    assert programs.run(code, folder, before=with_(kind))[:3] == (plain.result, "", 2)


@pytest.mark.parametrize("kind", KINDS)
def test_another_base_is_another_run(programs, kind):
    code, folder = START + LOOP + SMALL, programs.new_folder()
    programs.run(code, folder, kill=4, before=with_(kind))
    other = programs.run(code, folder, before=with_(kind, factor=2))
    assert "A new run, since" in other.said
    assert other.result == programs.run(code, is_plain=True, before=with_(kind, factor=2)).result


@pytest.mark.parametrize("kinds", [("whole", "offloaded"), ("offloaded", "whole")])
@pytest.mark.parametrize("loop", [LOOP, BY_HAND], ids=["a loop", "by hand"])
def test_a_run_goes_on_where_other_weights_are_offloaded(programs, kinds, loop):
    code, folder = f"{START}{loop}\nresult = losses", programs.new_folder()
    plain = programs.run(f"{START}{LOOP}\nresult = losses", is_plain=True, before=with_("whole"))
    programs.run(code, folder, kill=4, before=with_(kinds[0]))
    assert programs.run(code, folder, before=with_(kinds[1]))[:3] == (plain.result, "", 2)


@pytest.mark.parametrize("kind", ["4 bits", "offloaded"])
def test_a_model_for_each_fold_which_is_also_evaluated(programs, kind):
    loops = """
load = loading(**OPTIONS)
for fold in env.loop(range(2)):
    model = load(); optimizer = adam(model)
    for number in env.loop(range(3)): step(model, optimizer); model.eval(); model.train()
result = losses"""
    programs.require_exact(START + loops, [3, 4], before=with_(kind))


@pytest.mark.parametrize("code", [LOOP, BY_HAND], ids=["a loop", "by hand"])
def test_a_change_to_a_quantized_weight_is_refused(programs, code):
    change = "; model.base_model.model.model.layers[0].mlp.up_proj.weight.data[0] += 1"
    outcome = programs.run(
        START + code.replace("step(model, optimizer)", f"step(model, optimizer){change}"), before=with_("4 bits")
    )
    assert outcome.ticks == 1
    assert "up_proj.weight" in outcome.error
    assert "Train an adapter instead" in outcome.error


SMALL_MODEL = """
import bitsandbytes, torch
torch.manual_seed(0)
model = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 32, bias=False), torch.nn.Linear(32, 1)).to("cpu")
"""


@pytest.mark.parametrize(
    "left_out", [None, "{'0.weight': fingerprint(model[0].weight)}"], ids=["whole", "trainable_only"]
)
def test_a_state_as_release_0_3_has_saved_it_is_restored(programs, left_out):
    code = f"""{SMALL_MODEL}
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.torch_handlers import fingerprint
saved, expected = model.state_dict(), model[1].bias.item()
saved = type(saved)((key, each.clone()) for key, each in saved.items() if not ({left_out} and key.startswith("0.")))
if {left_out}: saved._left_out = {left_out}
model[1].bias.data += 1
State({{"model": model}}).put_back({{"model": saved}})
result = model[1].bias.item() == expected
"""
    assert programs.run(code)[:2] == ("True", "")


@pytest.mark.parametrize("state", ["", '{"model": model}'])
def test_a_weight_that_bitsandbytes_lays_out_anew_for_this_cpu_has_not_changed(programs, state):
    code = f"""{SMALL_MODEL}
from bitsandbytes.functional import _convert_weight_packed_for_cpu as repack
for step in env.checkpoints({state}).loop(range(3)):
    print("tick"); model[1].bias.data += 1; weight = model[0].weight
    if not getattr(weight.quant_state, "packing_format_for_cpu", False):  # as forward() does
        weight.data, _ = repack(weight.data, weight.quant_state)
result = model[1].bias.item()
"""
    programs.require_exact(code, [3])
