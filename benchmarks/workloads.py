"""Models with their loss inside, and inputs sized for a small CPU. `scale` multiplies the batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Workload = tuple[nn.Module, tuple[Tensor, ...]]

BLOCKS = (
    "Bottleneck", "Inception", "InvertedResidual", "_DenseBlock", "VggStage", "DoubleConv", "EncoderBlock", "GPT2Block",
    "LlamaDecoderLayer", "MixtralDecoderLayer", "Wav2Vec2EncoderLayer", "Wav2Vec2NoLayerNormConvLayer",
    "Wav2Vec2GroupNormConvLayer", "LSTM",
)  # fmt: skip
"""The classes that one would wrap in torch.utils.checkpoint by hand."""


class WithCrossEntropy(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(images), labels)


class NextTokenLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, labels=tokens, use_cache=False).loss


class PreferenceLoss(NextTokenLoss):
    """As in DPO, each even row should be likelier than the row after it. It also notes the accuracy, as trainers do."""

    def forward(self, tokens: Tensor) -> Tensor:
        logits, following = self.net(tokens, use_cache=False).logits[:, :-1], tokens[:, 1:]
        self.accuracy = logits.argmax(dim=2).eq(following).float().mean()
        likelihoods = F.log_softmax(logits, dim=2).gather(2, following.unsqueeze(2)).flatten(1).sum(1)
        chosen, rejected = likelihoods.view(-1, 2).unbind(1)
        return F.softplus(0.01 * (rejected - chosen)).mean()


class DoubleConv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for channels in (inputs, outputs):
            self.extend(
                [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
            )


class Level(nn.Module):
    """One level of a U-Net (Ronneberger et al. 2015), with all the levels below it."""

    def __init__(self, inputs: int, width: int, below: int) -> None:
        super().__init__()
        self.encode = DoubleConv(inputs, width)
        self.inner = Level(width, 2 * width, below - 1) if below > 1 else DoubleConv(width, 2 * width)
        self.widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.decode = DoubleConv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.encode(x)
        return self.decode(torch.cat([skip, self.widen(self.inner(F.max_pool2d(skip, 2)))], dim=1))


class VggStage(nn.Sequential):
    pass


def _classifier(net: nn.Module, batch: int, side: int = 224) -> Workload:
    return WithCrossEntropy(net), (torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))


def _torchvision(name: str, scale: int = 1, batch: int = 16, **options: bool) -> Workload:
    import torchvision

    return _classifier(torchvision.models.get_model(name, **options), batch * scale)


def resnet50_frozen(scale: int = 1) -> Workload:
    """With its norms in evaluation mode, as in detection and fine-tuning."""
    model, inputs = resnet50(scale)
    return model.eval(), inputs


def vit(scale: int = 1) -> Workload:
    """ViT-Tiny."""
    import torchvision

    sizes = {"num_layers": 12, "num_heads": 3, "hidden_dim": 192, "mlp_dim": 768}
    net = torchvision.models.VisionTransformer(image_size=224, patch_size=16, **sizes)
    net.heads.head.reset_parameters()  # it starts at zero, and no gradient would pass it
    return _classifier(net, 24 * scale)


def _vgg16_in_stages() -> nn.Module:
    import torchvision

    net = torchvision.models.vgg16()
    ends = [at + 1 for at, layer in enumerate(net.features) if isinstance(layer, nn.MaxPool2d)]
    net.features = nn.Sequential(*(VggStage(*net.features[a:b]) for a, b in zip([0, *ends], ends, strict=False)))
    return net


def vgg16(scale: int = 1) -> Workload:
    return _classifier(_vgg16_in_stages(), 12 * scale)


def vgg16_trunk(scale: int = 1) -> Workload:
    """Without the dense layers, whose gradients are a large part of VGG-16's peak."""
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return _classifier(nn.Sequential(_vgg16_in_stages().features, *head), 24 * scale, side=96)


def unet(scale: int = 1) -> Workload:
    net = nn.Sequential(Level(3, 32, below=4), nn.Conv2d(32, 2, 1))
    return WithCrossEntropy(net), (torch.randn(4 * scale, 3, 192, 192), torch.randint(2, (4 * scale, 192, 192)))


def gpt2(scale: int = 1) -> Workload:
    """GPT-2's twelve layers, at a third of its width."""
    import transformers

    config = transformers.GPT2Config(vocab_size=8192, n_embd=256, n_head=4, bos_token_id=0, eos_token_id=0)
    return NextTokenLoss(transformers.GPT2LMHeadModel(config).train()), (torch.randint(8192, (4 * scale, 512)),)


def _llama(scale: int = 1, *, batch: int, length: int, loss: type[nn.Module] = NextTokenLoss, **sizes: int) -> Workload:
    import transformers

    config = transformers.LlamaConfig(max_position_embeddings=length, **sizes)
    tokens = torch.randint(config.vocab_size, (batch * scale, length))
    return loss(transformers.LlamaForCausalLM(config).train()), (tokens,)


def mixtral(scale: int = 1) -> Workload:
    """Python loops over the experts, and gives each the tokens that chose it."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=2048, num_hidden_layers=8, num_local_experts=4, experts_implementation="eager", **sizes
    )
    return NextTokenLoss(transformers.MixtralForCausalLM(config).train()), (torch.randint(2048, (8 * scale, 512)),)


class Transcriber(WithCrossEntropy):
    def forward(self, sound: Tensor, letters: Tensor) -> Tensor:
        return self.net(sound, labels=letters).loss


def wav2vec2(scale: int = 1) -> Workload:
    """Six seconds of sound. It skips layers at random, and NumPy draws its masks."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "conv_dim": [128] * 7}
    net = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=8, **sizes))
    return Transcriber(net.train()), (torch.randn(4 * scale, 6 * 16000), torch.randint(1, 32, (4 * scale, 40)))


class Detector(WithCrossEntropy):
    def forward(self, images: Tensor, boxes: Tensor) -> Tensor:
        targets = [{"boxes": each, "labels": torch.ones_like(each[:, 0], dtype=torch.long)} for each in boxes]
        return sum(self.net(list(images), targets).values())


def faster_rcnn(scale: int = 1) -> Workload:
    """The number of its proposals differs from step to step."""
    import torchvision

    sizes = {"num_classes": 5, "min_size": 320, "max_size": 320, "box_batch_size_per_image": 32}
    net = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, **sizes)
    corners = 200 * torch.rand(4 * scale, 4, 2)
    return Detector(net), (torch.rand(4 * scale, 3, 320, 320), torch.cat([corners, corners + 60], dim=2))


class ResidualLstm(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = x + layer(x)[0]
        return x.square().mean()


def lstm(scale: int = 1) -> Workload:
    return ResidualLstm(nn.LSTM(128, 128) for _ in range(6)), (torch.randn(200, 32 * scale, 128),)


# The logits set the first one's peak. The second has a long sequence, where one block's MLP does.
llama = partial(
    _llama, batch=4, length=512, num_hidden_layers=12, hidden_size=256, intermediate_size=688, num_attention_heads=4,
    vocab_size=32000,
)  # fmt: skip
llama_long = partial(
    _llama, batch=2, length=4096, num_hidden_layers=4, hidden_size=128, intermediate_size=1024, num_attention_heads=2,
    vocab_size=256,
)  # fmt: skip
llama_preference = partial(llama, loss=PreferenceLoss)
densenet121 = partial(_torchvision, "densenet121", batch=8)
resnet50 = partial(_torchvision, "resnet50")
googlenet = partial(_torchvision, "googlenet", aux_logits=False, init_weights=True)
mobilenet_v2 = partial(_torchvision, "mobilenet_v2")

WORKLOADS: dict[str, tuple[Callable[[int], Workload], float]] = {
    "resnet50": (resnet50, 0.4),
    "resnet50_frozen": (resnet50_frozen, 0.4),
    "googlenet": (googlenet, 0.4),
    "mobilenet_v2": (mobilenet_v2, 0.4),
    "densenet121": (densenet121, 0.3),
    "vgg16": (vgg16, 0.8),
    "vgg16_trunk": (vgg16_trunk, 0.6),
    "unet": (unet, 0.55),
    "vit": (vit, 0.3),
    "gpt2": (gpt2, 0.4),
    "llama": (llama, 0.3),
    "llama_long": (llama_long, 0.15),
    "llama_preference": (llama_preference, 0.33),
}
"""Each with the share of eager's peak that it is usually run at."""

LIVE_WORKLOADS: dict[str, tuple[Callable[[int], Workload], float]] = {
    "mixtral": (mixtral, 0.5),
    "wav2vec2": (wav2vec2, 0.6),
    "faster_rcnn": (faster_rcnn, 0.5),
    "lstm": (lstm, 0.5),
    "resnet50": (resnet50, 0.5),
    "gpt2": (gpt2, 0.33),
}
"""The same for live capture. The first four have no trace."""
