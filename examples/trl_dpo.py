"""TRL's DPOTrainer. Its loss function calls two models, so it is that function which is planned."""

import copy
import tempfile

import datasets
import trl
from side_by_side import compare
from trl_sft import run, settings, small_model, text

import checkmate_py as cm


def train(planned):
    model, tokenizer = small_model()
    pairs = [
        {"prompt": text(at, 2), "chosen": " " + text(at + 2, 3 + at), "rejected": " " + text(0, 4)} for at in range(6)
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.DPOTrainer(
            model, copy.deepcopy(model), trl.DPOConfig(**settings(folder)),
            train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer,
        )  # fmt: skip
        if planned:
            trainer.compute_loss = cm.optimize(trainer.compute_loss, budget="60%", time_limit=2)
        return trainer.compute_loss, run(trainer)


if __name__ == "__main__":
    compare(train, tolerance=0)
