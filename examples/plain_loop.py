"""A torchvision model in a plain loop, with GradScaler, gradient clipping and an EMA copy."""

import torch
import torch.nn.functional as F
import torchvision
from side_by_side import compare, gradients
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import checkmate_py as cm


def train(planned):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10)
    if planned:
        cm.optimize(model, budget="85%", exact=True, time_limit=3)

    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True).eval()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), torch.amp.GradScaler("cpu")
    seen = []
    for batch in (16, 16, 5):
        images, labels = torch.randn(batch, 3, 128, 128), torch.randint(10, (batch,))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)
        with torch.no_grad():
            seen.append({"loss": loss.detach(), "gradients": gradients(model), "EMA's output": average(images)})
    return model, seen


if __name__ == "__main__":
    compare(train, tolerance=0)
