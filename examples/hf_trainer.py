"""Hugging Face's Trainer on distilgpt2: padded batches, accumulation, evaluation, saving and generation."""

import tempfile

import torch
import transformers
from side_by_side import compare, gradients

import checkmate_py as cm

NAME = "distilbert/distilgpt2"
SENTENCE = "A schedule says what to keep, what to compute again, and which algorithm each operation should use. "


def train(planned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    ids = tokenizer(SENTENCE * 5)["input_ids"]
    data = [{"input_ids": ids[at : at + length]} for at, length in enumerate((64, 50, 41, 57, 30, 30, 48, 22))]
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    if planned:
        cm.optimize(model, budget="480MiB", drop_logits=True, time_limit=3)  # 312 MiB of it are the gradients

    seen = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.append({"gradients": gradients(model)})

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1, optim="sgd",
            learning_rate=0.01, train_sampling_strategy="sequential", use_cache=model.config.use_cache,
            save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, arguments, collate, data, data[:2], callbacks=[Watch()])
        losses = torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
        model.save_pretrained(folder)
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder).transformer.wpe.weight.detach().clone()
    text = model.generate(torch.tensor([ids[:6]], device=model.device), max_new_tokens=8, do_sample=False)
    return model, [*seen, {"losses": losses, "saved weights": saved, "generated tokens": text}]


if __name__ == "__main__":
    compare(train, tolerance=1e-4)
