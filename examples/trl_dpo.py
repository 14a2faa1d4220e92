"""TRL's DPOTrainer. Its loss comes from two models, so it is the function that computes it which is planned.

TRL's own function has a custom backward and logs with `.item()`, so it is captured live. The same loss in plain PyTorch
is traced, and its logits and MLPs run in slices. Each is compared with the trainer as it comes.
"""

import copy
import tempfile
from functools import partial

import datasets
import torch
import torch.nn.functional as F
import trl
from side_by_side import compare
from trl_sft import run, settings, small_model, text

import checkmate_py as cm


def completion_scores(model, batch):
    """The log-probability of each row's completion."""
    tokens = batch["input_ids"]
    logits = model(input_ids=tokens, attention_mask=batch["attention_mask"], use_cache=False).logits
    each = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)
    return (each * batch["completion_mask"][:, 1:]).sum(1)


def dpo_loss(model, reference, batch, beta):
    with torch.no_grad():
        before = completion_scores(reference, batch)
    chosen, rejected = (completion_scores(model, batch) - before).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def plan_its_own_loss(trainer):
    trainer.compute_loss = cm.optimize(trainer.compute_loss, budget="60%", time_limit=2)
    return trainer.compute_loss


def plan_a_plain_loss(trainer):
    planned = cm.optimize(dpo_loss, budget="20%", time_limit=2)
    trainer.compute_loss = lambda model, batch, **_: planned(model, trainer.ref_model, batch, trainer.beta)
    return planned


def train(plan, planned, **sizes):
    model, tokenizer = small_model(**sizes)
    pairs = [
        {"prompt": text(at, 2), "chosen": " " + text(at + 2, 3 + at), "rejected": " " + text(0, 4)} for at in range(6)
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.DPOTrainer(
            model, copy.deepcopy(model), trl.DPOConfig(**settings(folder)),
            train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer,
        )  # fmt: skip
        return planned and plan(trainer), run(trainer)


if __name__ == "__main__":
    compare(partial(train, plan_a_plain_loss, vocab_size=8192, num_hidden_layers=2), tolerance=1e-2)  # in bfloat16
    compare(partial(train, plan_its_own_loss), tolerance=0)
