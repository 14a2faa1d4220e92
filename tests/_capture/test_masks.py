"""A traced transformers model takes the shortcuts that eager takes, and only those."""

import copy
import random

import pytest
import torch
from checks import QUICK, assert_same, assert_trains_as_eager
from models import Lambda
from torch.utils._python_dispatch import TorchDispatchMode

import checkmate_py as cm

transformers = pytest.importorskip("transformers")

LENGTH = 24


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).train()


def bart():
    config = transformers.BartConfig(
        vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, use_cache=False,
    )  # fmt: skip
    return transformers.BartForConditionalGeneration(config).train()


def tokens(length=LENGTH):
    return torch.randint(3, 50, (2, length))


def mask(real=LENGTH, length=LENGTH):
    return (torch.arange(length) < torch.tensor([[real], [length]])).long()


class Attention(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "attention" in str(op) and "backward" not in str(op):
            self.kernels.add((tuple(args[1].shape), (kwargs or {}).get("attn_mask") is not None))
        return op(*args, **(kwargs or {}))


def step(model, **batch):
    """The loss, and for each attention kernel the keys' shape and whether it had a mask."""
    with Attention() as attention:
        loss = model(**batch).loss
        loss.backward()
    return loss, sorted(attention.kernels)


def is_masked(result):
    return {masked for _, masked in result[1]} == {True}


def test_padded_and_unpadded_batches_take_turns():
    def script(model):
        shapes = (LENGTH, LENGTH), (9, LENGTH), (LENGTH, LENGTH), (20, 20), (5, 20), (17, 17)
        results = [
            step(model, input_ids=(ids := tokens(n)), labels=ids, attention_mask=mask(real, n)) for real, n in shapes
        ]
        assert list(map(is_masked, results)) == [real < n for real, n in shapes]
        return results

    ours = assert_trains_as_eager(llama(), script, budget="150%")
    assert len(cm.schedules(ours)) == 2


def test_packed_sequences_keep_their_mask_and_no_mask_needs_none():
    def script(model):
        ids, packed = tokens(), torch.arange(LENGTH).expand(2, -1) % 10
        given = [{}, {"position_ids": packed}, {"position_ids": torch.arange(LENGTH).repeat(2, 1)}]
        results = [step(model, input_ids=ids, labels=ids, **each) for each in given]
        assert list(map(is_masked, results)) == [False, True, False]
        return results

    assert_trains_as_eager(llama(), script, budget="150%")


def test_an_encoder_and_its_decoder_are_asked_apart():
    def script(model):
        ids = tokens()
        result = step(model, input_ids=ids, attention_mask=mask(7), labels=ids[:, :11].clone())
        assert {masked for _, masked in result[1]} == {True, False}
        return result

    assert_trains_as_eager(bart(), script, budget="150%")


def test_a_mask_that_the_model_makes_in_place_and_pythons_generator():
    def forward(self, ids):
        made = torch.ones_like(ids)
        made.masked_fill_(ids == 0, 0)
        embedded = self.net.get_input_embeddings()(ids) * random.uniform(0.5, 1)
        return self.net(inputs_embeds=embedded, attention_mask=made, labels=ids)

    def script(model):
        random.seed(0)
        results = [step(model, ids=tokens() * mask(real)) for real in (9, LENGTH)]
        assert list(map(is_masked, results)) == [True, False]
        return results, random.random()

    assert_trains_as_eager(Lambda(forward, net=llama()), script, 1e-6, budget="150%")


def test_a_mask_that_is_drawn_is_always_built():
    def forward(self, ids):
        return self.net(ids, attention_mask=torch.rand(ids.shape) < 0.8, labels=ids)

    assert_trains_as_eager(Lambda(forward, net=llama()), lambda model: step(model, ids=tokens()), budget="150%")


def test_a_schedule_for_an_unpadded_batch_serves_a_padded_one_in_its_budget(caplog):
    eager, ids = llama(), tokens()
    batch = {"input_ids": ids, "labels": ids}
    schedule = cm.plan(eager, (), batch | {"attention_mask": mask()}, "120%", time_limit=QUICK)
    ours = cm.optimize(copy.deepcopy(eager), schedule=schedule, time_limit=QUICK)
    for real in (9, LENGTH, 5):
        assert_same(*(step(model, **batch, attention_mask=mask(real)) for model in (ours, eager)), 1e-6)
    assert [found.budget_bytes for found in cm.schedules(ours)] == [schedule.budget_bytes] * 2
    assert caplog.text.count("Planning again in its budget") == 1


def test_a_padded_batch_that_does_not_fit_says_so(caplog):
    model, ids = llama(), tokens(512)
    batches = [{"input_ids": ids, "labels": ids, "attention_mask": mask(real, 512)} for real in (512, 9)]
    ours = cm.optimize(copy.deepcopy(model), "min", time_limit=QUICK)
    for batch in batches:
        ours(**batch)
    unpadded, padded = cm.schedules(ours)
    assert unpadded.budget_bytes < padded.budget_bytes and "Working the budget out anew" in caplog.text
    with pytest.raises(cm.BudgetTooSmall, match="as a padded batch") as refusal:
        cm.optimize(model, schedule=unpadded, time_limit=QUICK)(**batches[1])
    assert refusal.value.smallest == padded.budget_bytes


def test_the_users_own_compile_is_as_before():
    model, ids = llama(), tokens()
    cm.plan(model, (), {"input_ids": ids, "labels": ids}, "200%", time_limit=QUICK)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for real in (LENGTH, 9):
        assert_same(*(m(ids, attention_mask=mask(real), labels=ids).loss for m in (compiled, model)), 1e-6)
