"""Four whole programs, traced and built but never run, so they need no weights.

As a program under standin.py, this prints their build times beside those for a CPU.
"""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
import transformers

import stoker
from stoker._native.variants import Loaded
from stoker._store import Store
from stoker._supply import resolver

MINILM = {"hidden_size": 384, "intermediate_size": 1536}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}


class Built(BaseException):
    """Ends a call that has got its code."""


def empty(kind, config, device, dtype=torch.float32):
    with torch.device("meta"):
        model = kind(config).to(dtype).eval()
    return model.to_empty(device=device)


def tokens(device, *sizes):
    return torch.ones(sizes, dtype=torch.int64).to(device)


def minilm(device, layers=6):
    config = transformers.BertConfig(**MINILM, num_hidden_layers=layers)
    model = empty(transformers.BertModel, config, device, torch.float16)
    with torch.no_grad():
        yield model, True, [tokens(device, 16, 128), tokens(device, 16, 128)], {}


def resnet50(device, depths=(3, 4, 6, 3)):
    config = transformers.ResNetConfig(depths=list(depths))
    model = empty(transformers.ResNetForImageClassification, config, device)
    with torch.no_grad(), torch.autocast(device):
        yield model, None, [torch.empty(8, 3, 224, 224, device=device)], {}


def smollm2(device, layers=30):
    config = transformers.LlamaConfig(**SMOLLM2, num_hidden_layers=layers)
    model = empty(transformers.LlamaForCausalLM, config, device, torch.bfloat16)
    for length, past in ((12, 0), (1, 12)):
        cache = transformers.DynamicCache(config=config)
        for layer in range(layers * bool(past)):
            pair = (torch.empty(1, 3, past, 64, dtype=model.dtype, device=device) for _ in "kv")
            cache.update(*pair, layer)
        with torch.no_grad():
            yield model, None, [tokens(device, 1, length)], {"past_key_values": cache}


def training(device, layers=6):
    """MiniLM's loss in float32, with its dropout."""
    config = transformers.BertConfig(**MINILM, num_hidden_layers=layers)
    model = empty(transformers.BertForSequenceClassification, config, device).train()
    given = [tokens(device, 8, 64), tokens(device, 8, 64)]
    yield model, None, given, {"labels": tokens(device, 8)}


def servers_store():
    return Store(Path(os.environ["SERVER_HOME"]), 10**12)


def variants_of(calls):
    """By each graph's name, as the server keeps them. Each is traced in the background."""
    found, known = {}, set(resolver._shared)
    for model, dynamic, args, kwargs in calls:
        options = {"policy": "sync", "verify": False}
        compiled = stoker.compile(model, dynamic=dynamic, options=options)
        with mock.patch.object(Loaded, "run", side_effect=Built), contextlib.suppress(Built):
            compiled(*args, **kwargs)
            raise AssertionError(f"it ran without native code:\n{stoker.stats()}")
        assert stoker.wait() and not stoker.stats().failures, stoker.stats()
        assert "traced in this process" not in str(stoker.stats())
        for each in (each for name, each in resolver._shared.items() if name not in known):
            [found[each.row.name]] = servers_store().variants(each.parts.key)
    return found


if __name__ == "__main__":
    for device in ("cuda", "cpu"):
        # What a worker compiles once for all graphs is left out.
        variants_of(resnet50(device, (1, 1, 1, 1))), variants_of(smollm2(device, 1))
    for program in (minilm, resnet50, smollm2, training):
        on_gpu, on_cpu = (variants_of(program(device)) for device in ("cuda", "cpu"))
        for name, variant in on_gpu.items():
            ours, theirs = variant.seconds, on_cpu[name].seconds
            print(
                f"{name}: {ours:.1f} s, for a CPU {theirs:.1f} s, {ours / theirs:.2f}x", flush=True
            )
