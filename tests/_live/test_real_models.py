"""Architectures from their own libraries that have no trace, with the default capture."""

import copy

import pytest
import torch
import torchvision
import transformers
from checks import QUICK, assert_same
from live_checks import assert_fits, outcome, step_peak
from models import Lambda, loss_of
from torch import nn

import checkmate_py as cm

TEXT = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2,
    "num_hidden_layers": 3, "use_cache": False,
}  # fmt: skip


def on_tokens(**more):
    ids = more.pop("ids", torch.randint(100, (4, 128)))
    return lambda model: model(input_ids=ids, labels=ids, **more).loss


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_local_experts=3, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config), on_tokens(output_router_logits=True)


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=127, image_seq_length=4
    )
    ids = torch.randint(100, (4, 128))
    ids[:, 1:5] = 127
    return transformers.LlavaForConditionalGeneration(config), on_tokens(
        ids=ids, pixel_values=torch.randn(4, 3, 16, 16)
    )


def qwen_vl():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        image_token_id=127, video_token_id=126, vision_start_token_id=125, vision_end_token_id=124,
    )  # fmt: skip
    ids = torch.randint(100, (4, 128))
    ids[:, 0], ids[:, 1:5] = 125, 127
    images = {"pixel_values": torch.randn(64, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 4)}
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return model, on_tokens(ids=ids, mm_token_type_ids=(ids == 127).int(), **images)


def wav2vec2():
    config = transformers.Wav2Vec2Config(
        hidden_size=32, num_hidden_layers=4, num_attention_heads=2, intermediate_size=64, conv_dim=(8, 8),
        conv_stride=(5, 4), conv_kernel=(10, 4), num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2,
        layerdrop=0.3,
    )  # fmt: skip
    sound, labels = torch.randn(4, 3000), torch.randint(1, 32, (4, 10))
    return transformers.Wav2Vec2ForCTC(config), lambda model: model(sound, labels=labels).loss


def whisper():
    config = transformers.WhisperConfig(
        vocab_size=64, d_model=24, encoder_layers=3, decoder_layers=1, encoder_ffn_dim=96, decoder_ffn_dim=24,
        num_mel_bins=16, max_source_positions=200, apply_spec_augment=True, pad_token_id=0, bos_token_id=1,
        eos_token_id=2, decoder_start_token_id=1, use_cache=False,
    )  # fmt: skip
    sound, labels = torch.randn(4, 16, 400), torch.randint(64, (4, 8))
    return transformers.WhisperForConditionalGeneration(config), lambda m: m(sound.clone(), labels=labels).loss


def detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[2, 2], layer_type="basic")
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=64,
        decoder_ffn_dim=32, encoder_attention_heads=2, decoder_attention_heads=2, num_queries=6, num_labels=3,
    )  # fmt: skip
    pictures = torch.randn(4, 3, 96, 96)
    labels = [{"class_labels": torch.tensor([1, 2]), "boxes": 0.2 + torch.rand(2, 4) / 4} for _ in pictures]
    return transformers.DetrForObjectDetection(config), lambda model: model(pictures, labels=labels).loss


def retinanet():
    detection = torchvision.models.detection
    backbone = nn.Sequential(*(nn.Sequential(nn.Conv2d(width, 16, 3, padding=1), nn.SiLU()) for width in (3, 16, 16)))
    backbone.out_channels = 16
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    pictures = list(torch.rand(2, 3, 64, 64))
    targets = [{"boxes": torch.tensor([[8.0, 8, 26, 24]]), "labels": torch.tensor([1])}] * 2
    model = detection.RetinaNet(backbone, 2, 64, 64, anchor_generator=anchors)
    return model, lambda m: sum(m(pictures, targets).values())


def graph_network():
    """Attention over the edges that remain once self-loops are removed, as in GAT."""

    def forward(m, x, edges):
        source, target = edges[:, edges[0] != edges[1]]
        for layer in m.layers:
            x = layer(x)
            weights = (x[source] * x[target]).mean(1, keepdim=True).sigmoid()
            x = torch.zeros_like(x).index_add_(0, target, x.index_select(0, source) * weights).tanh()
        return loss_of(x)

    x, edges = torch.randn(500, 16), torch.randint(500, (2, 1500))
    return Lambda(forward, layers=nn.ModuleList(nn.Linear(16, 16) for _ in range(8))), lambda m: m(x, edges)


@pytest.mark.parametrize("build", [mixtral, llava, qwen_vl, wav2vec2, whisper, detr, retinanet, graph_network])
def test_it_goes_live_by_itself_and_fits(build, caplog):
    model, loss = build()
    assert_fits(model.train(), loss, 0.7, capture="auto")
    assert sum("is captured live" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize("capture", ["trace", "live"])
def test_the_plan_takes_the_place_of_hugging_faces_checkpointing(capture, caplog):
    model, loss = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | {"use_cache": True})), on_tokens()
    ours = cm.optimize(copy.deepcopy(model), "200%", capture=capture, exact=True, time_limit=QUICK)
    for twin in (model, ours):
        twin.train().gradient_checkpointing_enable()  # as a trainer does, after optimize

    def runs_of_a_layer(twin):
        runs = []
        with twin.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1)):
            loss(twin).backward()
        twin.zero_grad()
        return len(runs)

    assert_same(*(outcome(twin, lambda m: loss(m).backward()) for twin in (ours, model)), 0)
    assert runs_of_a_layer(ours) == 1
    assert sum("takes the place" in record.message for record in caplog.records) == 1
    assert runs_of_a_layer(cm.restore(ours)) == 2


def test_qlora(tmp_path):
    import peft

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | {"hidden_size": 64})).save_pretrained(tmp_path)

    def build():
        torch.manual_seed(0)
        quantized = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **quantized)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    eager, loss = build(), on_tokens()
    budget = step_peak(eager, loss) // 2
    ours = cm.optimize(build(), budget, capture="live", time_limit=QUICK)
    assert max(step_peak(ours, loss) for _ in range(2)) <= budget
    assert_same(*(outcome(twin, lambda m: loss(m).backward())[:2] for twin in (ours, eager)), 0)


def test_a_diffusion_model_with_adapters():
    import diffusers
    import peft

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16), layers_per_block=1, cross_attention_dim=16, norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
    ).requires_grad_(False)  # fmt: skip
    unet.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    inputs = torch.randn(4, 4, 24, 24), torch.randint(1000, (4,)), torch.randn(4, 6, 16)
    assert_fits(unet.train(), lambda model: loss_of(model(*inputs).sample), 0.6)
