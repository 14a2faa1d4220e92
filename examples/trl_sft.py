"""TRL's SFTTrainer with its default settings, which include gradient checkpointing and bfloat16."""

import tempfile

import datasets
import torch
import transformers
import trl
from side_by_side import compare, gradients

import checkmate_py as cm

SENTENCE = "a schedule says what to keep and what to compute again so that the step fits in the memory there is"


def small_model(vocab_size=384, num_hidden_layers=8):
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 8192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_hidden_layers=num_hidden_layers, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config), tokenizer


def text(start, length):
    return " ".join(SENTENCE.split()[start : start + length])


def run(trainer):
    """The gradients of each step, and the mean loss."""
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.append({"gradients": gradients(trainer.model)})

    trainer.add_callback(Watch())
    loss = trainer.train().training_loss
    return [*seen, {"loss": torch.tensor(loss)}]


def settings(folder):
    return {
        "output_dir": folder, "per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no",
        "disable_tqdm": True, "use_cpu": not torch.cuda.is_available(),
    }  # fmt: skip


def train(planned):
    model, tokenizer = small_model()
    if planned:
        cm.optimize(model, budget="60%", time_limit=2)
    data = datasets.Dataset.from_dict({"text": [text(at, length) for at, length in enumerate((14, 9, 12, 5, 16, 7))]})
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig(**settings(folder)), train_dataset=data, processing_class=tokenizer
        )
        return model, run(trainer)


if __name__ == "__main__":
    compare(train, tolerance=0)
