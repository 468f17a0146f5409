"""One model of each family. Their weights are random, and are scaled as trained ones are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.models import MINILM, FirstOutput, Workload, tokens


class Embeds(nn.Module):
    """The mean of a text's tokens, as sentence-transformers takes it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states, shown = self.model(ids, attention_mask=mask)[0], mask[..., None].float()
        return (states * shown).sum(1) / shown.sum(1).clamp(min=1e-9)


class Denoises(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(*args, return_dict=False)[0]


def made(name: str, head: str = "ForImageClassification", **settings: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{name}Config")(**settings)
    return getattr(transformers, name + head)(config)


def _on_image(model: nn.Module, side: int = 224) -> Workload:
    return Workload(FirstOutput(model), (torch.randn(1, 3, side, side),))


def _efficient() -> Workload:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model = made("EfficientNet", image_size=224, **sizes)
    # Its own is a window of 1280x1280, which OpenVINO refuses and stock takes a second over.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return _on_image(model)


def _detector() -> Workload:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return _on_image(made("Detr", "ForObjectDetection", backbone_config=backbone), 320)


def _unet() -> Workload:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128, 256, 256), cross_attention_dim=256
    )
    args = torch.randn(1, 4, 32, 32), torch.tensor([500.0]), torch.randn(1, 77, 256)
    return Workload(Denoises(model), args)


def _ragged() -> Workload:
    import transformers

    lengths = torch.tensor([64, 9, 31, 17, 48, 12, 23, 40])
    mask = (torch.arange(64) < lengths[:, None]).long()
    return Workload(Embeds(transformers.AutoModel.from_pretrained(MINILM)), (tokens(8, 64), mask))


def _small_vit() -> Workload:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return _on_image(made("ViT", **sizes))


FAMILIES: dict[str, Callable[[], Workload]] = {
    "MobileNetV2": lambda: _on_image(made("MobileNetV2")),
    "EfficientNet-B0": _efficient,
    "ConvNeXt-T": lambda: _on_image(made("ConvNext", layer_scale_init_value=0.1)),
    "RegNetY-4GF": lambda: _on_image(made("RegNet")),
    "Swin-T": lambda: _on_image(made("Swin")),
    "ViT-S": _small_vit,
    "DETR 320x320": _detector,
    "SegFormer-B0 384x384": lambda: _on_image(made("Segformer", "ForSemanticSegmentation"), 384),
    "wav2vec2, 2 s": lambda: Workload(
        FirstOutput(made("Wav2Vec2", "Model")), (torch.randn(1, 32000),)
    ),
    "HiFi-GAN, 0.5 s": lambda: Workload(made("SpeechT5HifiGan", ""), (torch.randn(1, 32, 80),)),
    "U-Net 32x32": _unet,
    "MPNet 1x64": lambda: Workload(FirstOutput(made("MPNet", "Model")), (tokens(1, 64),)),
    "MiniLM, ragged 8x64": _ragged,
}


@torch.no_grad()
def load(name: str) -> Workload:
    torch.manual_seed(0)
    workload = FAMILIES[name]()
    workload.model.eval()
    # Some initialisations shrink the values at each layer until they are subnormal, and so slow.
    for layer in workload.model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d):
            layer.reset_parameters()
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
            layer.train()
    workload.model(*workload.args)
    workload.model.eval()
    return workload
