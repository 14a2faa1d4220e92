"""PEFT's LoRA adapters on a frozen distilgpt2. No `enable_input_require_grads` is needed."""

import peft
import torch
import transformers
from side_by_side import compare, gradients

import checkmate_py as cm


def train(planned):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).train()
    if planned:
        cm.optimize(model, budget="40%", drop_logits=True, time_limit=3)

    optimizer, seen = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), []
    for _ in range(3):
        ids = torch.randint(5000, (2, 64))
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        seen.append({"loss": loss.detach(), "gradients": gradients(model)})
        optimizer.step()
        optimizer.zero_grad()
    return model, seen


if __name__ == "__main__":
    compare(train, tolerance=1e-4)
