"""Trains ResNet-50 on one batch of random images, in 40% of the memory that eager PyTorch needs."""

import argparse

import torch
import torchvision
from torch import nn

import checkmate_py as cm


class Classifier(nn.Module):
    """The loss is inside, so that the budget covers it too."""

    def __init__(self, name):
        super().__init__()
        self.net = torchvision.models.get_model(name)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.net(images), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="a torchvision classifier")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--budget", default="40%")
    parser.add_argument("--time-limit", type=float, default=10, help="for the solver, in seconds")
    options = parser.parse_args()

    torch.manual_seed(0)
    batch = torch.randn(options.batch, 3, options.side, options.side), torch.randint(1000, (options.batch,))
    model = cm.optimize(Classifier(options.model), options.budget, time_limit=options.time_limit)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    print("The first step plans, which can take a few minutes. Later runs use the cache.", flush=True)
    for step in range(1, 9):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    print(cm.schedules(model)[0])
    print(cm.verify(model, batch))


if __name__ == "__main__":
    main()
