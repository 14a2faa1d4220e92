"""torchvision's Faster R-CNN. It samples proposals and takes pictures of any size, so no two steps are alike."""

import torch
from side_by_side import compare, gradients
from torchvision.models import detection

import checkmate_py as cm


def batch(side):
    pictures = [torch.rand(3, side, 256), torch.rand(3, 256, side)]
    corners = [40 * torch.rand(count, 2) for count in (1, 3)]
    boxes = [torch.cat([each, each + 40], 1) for each in corners]
    return pictures, [{"boxes": each, "labels": torch.randint(1, 4, (len(each),))} for each in boxes]


def train(planned):
    torch.manual_seed(0)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=4, min_size=256, max_size=320, box_batch_size_per_image=16
    )
    if planned:
        cm.optimize(model, budget="125MiB", time_limit=2)  # 72 MiB of it are the gradients
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.005), []
    for side in (256, 288, 256):
        optimizer.zero_grad()
        loss = sum(model(*batch(side)).values())
        loss.backward()
        seen.append({"loss": loss.detach(), "gradients": gradients(model)})
        optimizer.step()
    return model, seen


if __name__ == "__main__":
    compare(train, tolerance=0)
