"""The workloads: real weights by name, float32, in eval mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_TOKENS = "SmolLM2, 16 tokens at a time"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SUITE = ("MiniLM 4x32", "ResNet-50", "distilgpt2 1x32")


@dataclass(eq=False)
class Workload:
    model: nn.Module
    args: tuple[torch.Tensor, ...]
    dynamic: bool | None = None

    def compiled(self, compile: Callable[..., Any]) -> Callable[[], torch.Tensor]:
        run = compile(self.model)
        return lambda: run(*self.args)


class Generation(Workload):
    def compiled(self, compile: Callable[..., Any]) -> Callable[[], torch.Tensor]:
        self.model.forward = compile(self.model.forward)
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        mask = torch.ones_like(self.args[0])
        return lambda: self.model.generate(*self.args, attention_mask=mask, **options)


class FirstOutput(nn.Module):
    """Tensors in and one tensor out, which every contender can take."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


class DecodeStep(nn.Module):
    """One new token after a cache of earlier ones, which comes as plain tensors."""

    def __init__(self, model: nn.Module, cache_type: type) -> None:
        super().__init__()
        self.model, self.cache_type = model, cache_type

    def forward(self, token: torch.Tensor, *past: torch.Tensor) -> torch.Tensor:
        cache = self.cache_type()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        return self.model(token, past_key_values=cache).logits


class PackedLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(384, 128, 2, dropout=0.1, batch_first=True, bidirectional=True)

    def forward(self, x: torch.Tensor, n: torch.Tensor, *state: torch.Tensor) -> Any:
        packed = rnn.pack_padded_sequence(x, n.cpu(), batch_first=True, enforce_sorted=False)
        out, (h, c) = self.lstm(packed, state)
        return rnn.pad_packed_sequence(out, batch_first=True, total_length=n.max())[0], h, c


def ragged_batch(batch: int) -> tuple[torch.Tensor, ...]:
    """Inputs of PackedLSTM. The longest sequence has 63 steps, and the rest have 1 to 63."""
    lengths = torch.cat([torch.tensor([63]), torch.randint(1, 64, (batch - 1,))])
    return torch.randn(batch, 63, 384), lengths, *(torch.randn(4, batch, 128) for _ in "hc")


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 20000, shape)


def plain(depth: int) -> Workload:
    layers = [m for _ in range(depth) for m in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
    return Workload(nn.Sequential(*layers).eval(), (torch.randn(32, 256),))


def load(name: str) -> Workload:
    torch.manual_seed(0)
    if name == "plain module":
        return plain(12)
    if name == "3.3 GB of linear layers":
        layers = [nn.Linear(4096, 4096) for _ in range(49)]
        return Workload(nn.Sequential(*layers).eval(), (torch.randn(1, 4096),))

    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def language_model(name: str = DISTILGPT2) -> nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    match name:
        case "MiniLM 4x32" | "MiniLM 16x128 dynamic":
            model = FirstOutput(transformers.AutoModel.from_pretrained(MINILM)).eval()
            if name.endswith("dynamic"):
                return Workload(model, (tokens(16, 128),), dynamic=True)
            return Workload(model, (tokens(4, 32),))
        case "BERT-base 1x128":
            model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
            return Workload(FirstOutput(model).eval(), (tokens(1, 128),))
        case "ResNet-50":
            net = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
            return Workload(FirstOutput(net).eval(), (torch.randn(1, 3, 224, 224),))
        case "distilgpt2 1x32":
            return Workload(FirstOutput(language_model(), use_cache=False).eval(), (tokens(1, 32),))
        case "distilgpt2 decode step" | "SmolLM2 decode step":
            model = language_model(SMOLLM2 if "Smol" in name else DISTILGPT2)
            with torch.no_grad():
                layers = model(tokens(1, 32)).past_key_values.layers
            past = [t.contiguous() for layer in layers for t in (layer.keys, layer.values)]
            step = DecodeStep(model, transformers.DynamicCache).eval()
            return Workload(step, (tokens(1, 1), *past))
        case "distilgpt2 generate":
            return Generation(language_model(), (tokens(1, 12),))
        case "SmolLM2 generate":
            return Generation(language_model(SMOLLM2), (tokens(1, 12),))
    raise KeyError(name)
