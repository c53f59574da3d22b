import copy
import random

import numpy
import peft
import pytest
import torch
import torch._dynamo
from transformers import GPT2Config, GPT2LMHeadModel

import nbenv
from tests.checkpoints.state.scripts import harness

torch.set_num_threads(1)


def weights_of(*models):
    return [value.tolist() for model in models for value in model.state_dict().values()]


def run_generators_and_wrappers(seed):
    """Each new process wraps the model in another way."""
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = [torch.nn.DataParallel, lambda net: torch.compile(net, backend="eager"), lambda net: net][seed](net)
    optimizer = torch.optim.AdamW(model.parameters())
    own, chance, noise = torch.Generator().manual_seed(seed), random.Random(seed), numpy.random.default_rng(seed)
    total = numpy.zeros(1)

    def step():
        loss = net(torch.randn(8, 4, generator=own) * chance.random() + noise.normal()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total[0] += loss.item()
        return loss.item()

    state = {"model": model, "optimizer": optimizer, "own": own, "more": {"of": [chance, noise]}, "total": total}
    return state, step, lambda: (weights_of(net), total.tolist())


def with_lora(base_seed, seed):
    torch.manual_seed(base_seed)
    base = GPT2LMHeadModel(
        GPT2Config(vocab_size=4000, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.3, fan_in_fan_out=True)).train()


def run_lora(seed):
    model = with_lora(0, seed)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)

    def step():
        tokens = torch.randint(4000, (2, 8))
        loss = model(tokens).logits.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            if weight.requires_grad:  # frozen, but changed, and through `data`, which leaves no trace
                mean.data.lerp_(weight.data, 0.1)
        return loss.item()

    state = {"model": model, "average": average, "optimizer": optimizer}
    return state, step, lambda: weights_of(model, average), {"trainable_only": True}


def check_lora_is_small_and_refuses_another_base():
    env = nbenv.setup("p", show=False, record=False)
    sizes = [
        (
            env.checkpoints({"model": with_lora(0, 0)}, folder=f"lora-{only}", trainable_only=only).save(1).path
            / "nbenv-state.pt"
        )
        .stat()
        .st_size
        for only in (False, True)
    ]
    assert sizes[1] < sizes[0] / 50
    other = with_lora(1, 1)
    before = weights_of(other)
    with pytest.raises(nbenv.NbenvError, match=r"on another base: .*wte.weight has other values"):
        env.checkpoints({"model": other}, folder="lora-True", trainable_only=True).restore()
    assert weights_of(other) == before
    compiled = torch.compile(with_lora(0, 1), backend="eager")
    assert env.checkpoints({"model": compiled}, folder="lora-True").restore() == 1
    assert weights_of(compiled) == weights_of(with_lora(0, 0))


harness.main(globals())
