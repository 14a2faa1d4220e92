"""Real architectures, each at a budget halfway between "min" and eager's peak.

    python benchmarks/breadth.py [NAME ...] [--seeds N]

Weights are random. Inputs are small, and the transformers are narrow and two layers deep, to suit a small CPU.
Each model is planned once, and verified with the weights and inputs of each seed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers

import checkmate_py as cm
from checkmate_py._core.budget import format_bytes
from checkmate_py._measure.trainee import Trainee

VOCABULARY, TOKENS = 1000, (4, 128)
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
BOTH = {"d_model": 64, "decoder_start_token_id": 1} | {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}


def vision(name: str, shape: tuple[int, ...] = (8, 3, 128, 128), **options: Any) -> Trainee:
    return Trainee(torchvision.models.get_model(name, **options), (torch.randn(shape),), {})


def from_timm(name: str, side: int = 128, **options: Any) -> Trainee:
    return Trainee(timm.create_model(name, **options), (torch.randn(8, 3, side, side),), {})


def fpn() -> Trainee:
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    return Trainee(backbone, (torch.randn(2, 3, 256, 256),), {})


def hugging_face(kind: str, inputs: dict[str, tuple[int, ...]] | None = None, **config: Any) -> Trainee:
    architecture = getattr(transformers, kind)
    model = architecture(architecture.config_class(**TEXT, **config, use_cache=False))
    if inputs:
        kwargs = {name: torch.randn(shape) for name, shape in inputs.items()}
    else:
        mask = (torch.arange(TOKENS[1]) < 100).long().repeat(TOKENS[0], 1)
        kwargs = {"input_ids": torch.randint(3, VOCABULARY, TOKENS), "attention_mask": mask}
    labels = {} if kind.endswith(("Wav2Vec2Model", "Encoder")) else {"labels": torch.randint(3, VOCABULARY, TOKENS)}
    return Trainee(model, (), kwargs | labels)


MODELS: dict[str, Callable[[], Trainee]] = {
    "resnet18": partial(vision, "resnet18"),
    "squeezenet1_1": partial(vision, "squeezenet1_1"),
    "shufflenet_v2_x0_5": partial(vision, "shufflenet_v2_x0_5"),
    "mobilenet_v3_small": partial(vision, "mobilenet_v3_small"),
    "efficientnet_b0": partial(vision, "efficientnet_b0", (4, 3, 128, 128)),
    "regnetx_002": partial(from_timm, "regnetx_002"),
    "convnext_atto": partial(from_timm, "convnext_atto", drop_path_rate=0.1),
    "resnet18_fpn": fpn,
    "yolo_darknet": partial(from_timm, "cs3darknet_s", features_only=True),
    "lraspp_mobilenet_v3": partial(vision, "lraspp_mobilenet_v3_large", (2, 3, 160, 160), weights_backbone=None),
    "r3d_18": partial(vision, "r3d_18", (1, 3, 8, 64, 64)),
    "deit_tiny": partial(from_timm, "deit_tiny_patch16_224", img_size=128, depth=4),
    "swin_tiny": partial(from_timm, "swin_tiny_patch4_window7_224", 224, depths=(2, 2), embed_dim=24, num_heads=(2, 4)),
    "mlp_mixer": partial(from_timm, "mixer_s32_224", 224),
    "bert": partial(hugging_face, "BertForMaskedLM", **ENCODER),
    "roberta": partial(hugging_face, "RobertaForMaskedLM", **ENCODER),
    "deberta_v2": partial(hugging_face, "DebertaV2ForMaskedLM", **ENCODER, relative_attention=True),
    "gpt2": partial(hugging_face, "GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=4),
    "llama": partial(hugging_face, "LlamaForCausalLM", **ENCODER, num_key_value_heads=2),
    "gemma2": partial(hugging_face, "Gemma2ForCausalLM", **ENCODER, num_key_value_heads=2, head_dim=16),
    "opt": partial(hugging_face, "OPTForCausalLM", **ENCODER, ffn_dim=128, word_embed_proj_dim=64),
    "t5": partial(
        hugging_face, "T5ForConditionalGeneration", d_model=64, d_ff=128, num_layers=2, decoder_start_token_id=1
    ),
    "bart": partial(hugging_face, "BartForConditionalGeneration", **BOTH),
    "whisper": partial(
        hugging_face,
        "WhisperForConditionalGeneration",
        {"input_features": (4, 80, 400)},
        **BOTH,
        max_source_positions=200,
    ),
    "wav2vec2": partial(hugging_face, "Wav2Vec2Model", {"input_values": (2, 16000)}, **ENCODER, conv_dim=(64,) * 7),
    "conformer": partial(
        hugging_face,
        "ParakeetEncoder",
        {"input_features": (4, 400, 80)},
        **ENCODER,
        layerdrop=0.0,
        subsampling_conv_channels=32,
    ),
}


def drawn(name: str, seed: int) -> Trainee:
    torch.manual_seed(seed)
    return MODELS[name]()


def run(name: str, time_limit: float, seeds: int) -> bool:
    trainee, start = drawn(name, 0), time.perf_counter()
    model, verdicts = trainee.model.train(), []
    eager = trainee.peak_bytes()
    try:
        least = cm.plan(model, trainee.args, trainee.kwargs, budget="min").budget_bytes
        cm.optimize(model, (least + eager) // 2, time_limit=time_limit)
        for seed in range(seeds):
            other = drawn(name, seed) if seed else trainee
            model.load_state_dict(other.model.state_dict())
            verdicts.append(cm.verify(model, other.args, other.kwargs))
    except cm.CheckmateError as refusal:
        print(f"{name:21}refused: {refusal}", flush=True)
        return False
    figures = (nbytes / eager for nbytes in (least, (least + eager) / 2, max(v.peak_bytes for v in verdicts)))
    shares = "min x{:.2f}  budget x{:.2f}  measured x{:.2f}".format(*figures)
    faults = [f"FAULT at seed {seed}: {v.worst if v.drift > 1 else 'peak'}" for seed, v in enumerate(verdicts) if not v]
    outcome = f"drift {max(v.drift for v in verdicts):.2f}  {', '.join(faults) or 'works'}"
    capture, seconds = cm.schedules(model)[-1].capture, time.perf_counter() - start
    print(f"{name:21}{capture:7}eager {format_bytes(eager):>10}  {shares}  {outcome}  {seconds:.0f} s", flush=True)
    return not faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--time-limit", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"there is no model {', '.join(unknown)}. Choose from {', '.join(MODELS)}.")
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, found {options.seeds}.")
    working = sum(run(name, options.time_limit, options.seeds) for name in options.names)
    print(f"{working} of {len(options.names)} work")
