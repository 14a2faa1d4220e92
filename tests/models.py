"""Small models, and their inputs."""

import torch
from torch import nn


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Scored(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return loss_of(self.net(x))


def loss_of(output):
    return (output.float() - 0.5).pow(2).mean()


def convnet(depth=4, dropout=0.0, width=8):
    layers = [nn.Conv2d(3, width, 3, padding=1)]
    for _ in range(depth):
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def perceptron(depth=4, width=16):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth))
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Branches(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right, self.join = left, right, nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.join(torch.cat([self.left(x), self.right(x)], 1))


def random_model(rng, depth):
    def conv():
        return nn.Conv2d(4, 4, 3, padding=1, groups=rng.choice([1, 2]), bias=rng.random() < 0.5)

    makers = [
        conv,
        lambda: nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        lambda: nn.Sequential(conv(), rng.choice([nn.GELU, nn.SiLU, nn.Tanh, nn.ReLU6, nn.PReLU])()),
        lambda: nn.Dropout(0.2),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
        lambda: nn.Linear(8, 8),
        lambda: nn.Softmax(1),
        lambda: Lambda(lambda _, x: x.transpose(2, 3)),
        lambda: Lambda(lambda _, x: x + 0.1 * torch.randn_like(x)),
    ]
    if depth > 2:
        makers += [
            lambda: Residual(*random_model(rng, 2)),
            lambda: Branches(random_model(rng, 2), random_model(rng, 1)),
        ] * 2
    return nn.Sequential(conv(), *(rng.choice(makers)() for _ in range(depth)))


def images(batch=8, side=16, device="cpu"):
    return torch.randn(batch, 3, side, side, device=device)


def table(rows=512, device="cpu"):
    return torch.randn(rows, 16, device=device)


def token_model(depth=2, dropout=0.0, width=16, words=256):
    """A small language model, with its loss."""

    def forward(self, ids):
        x = self.embed(ids)
        for attend, mix in zip(self.attend, self.mix, strict=True):
            query, key, value = attend(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + mix(seen.transpose(1, 2).flatten(2))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.roll(-1, 1).flatten())

    def mix():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout))

    attend = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(depth))
    mixes, head = nn.ModuleList(mix() for _ in range(depth)), nn.Linear(width, words, bias=False)
    return Lambda(forward, embed=nn.Embedding(words, width), attend=attend, mix=mixes, head=head)


def tokens(batch=4, length=50, device="cpu"):
    return torch.randint(256, (batch, length), device=device)
