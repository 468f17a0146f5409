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

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SMOLLM2 = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}


class Built(BaseException):
    """Ends a call that has got its code."""


def empty(kind, config, device, dtype=torch.float32):
    with torch.device("meta"):
        model = kind(config).to(dtype).eval()
    return model.to_empty(device=device)


def tokens(device, *sizes):
    return torch.ones(sizes, dtype=torch.int64).to(device)


def minilm(device):
    model = empty(transformers.BertModel, transformers.BertConfig(**MINILM), device, torch.float16)
    with torch.no_grad():
        yield model, {"dynamic": True}, [tokens(device, 16, 128), tokens(device, 16, 128)], {}


def resnet50(device):
    model = empty(transformers.ResNetForImageClassification, transformers.ResNetConfig(), device)
    with torch.no_grad(), torch.autocast(device):
        yield model, {}, [torch.empty(8, 3, 224, 224, device=device)], {}


def smollm2(device):
    config = transformers.LlamaConfig(**SMOLLM2)
    model = empty(transformers.LlamaForCausalLM, config, device, torch.bfloat16)
    for length, past in ((12, 0), (1, 12)):
        cache = transformers.DynamicCache(config=config)
        for layer in range(config.num_hidden_layers * bool(past)):
            pair = (torch.empty(1, 3, past, 64, dtype=model.dtype, device=device) for _ in "kv")
            cache.update(*pair, layer)
        with torch.no_grad():
            yield model, {}, [tokens(device, 1, length)], {"past_key_values": cache}


def training(device):
    """MiniLM's loss in float32, with its dropout."""
    kind, config = transformers.BertForSequenceClassification, transformers.BertConfig(**MINILM)
    model = empty(kind, config, device).train()
    yield model, {}, [tokens(device, 8, 64), tokens(device, 8, 64)], {"labels": tokens(device, 8)}


PROGRAMS = (minilm, resnet50, smollm2, training)


def servers_store():
    return Store(Path(os.environ["SERVER_HOME"]), 10**12)


def variants_of(program, device):
    """By each graph's name, as the server keeps them."""
    found, options = {}, {"policy": "sync", "verify": False}
    for model, arguments, args, kwargs in program(device):
        compiled = stoker.compile(model, options=options, **arguments)
        with mock.patch.object(Loaded, "run", side_effect=Built), contextlib.suppress(Built):
            compiled(*args, **kwargs)
            raise AssertionError(f"it ran without native code:\n{stoker.stats()}")
        assert stoker.wait() and not stoker.stats().failures, stoker.stats()

        for each in list(resolver._shared.values()):
            if compiled.__class__ and each.users:
                [found[each.row.name]] = servers_store().variants(each.parts.key)
    return found


if __name__ == "__main__":
    import gc, sys, time

    for program in PROGRAMS:
      if program.__name__ in sys.argv[2:] or len(sys.argv) < 3:
        for device in sys.argv[1].split(","):
            t = time.time()
            found = variants_of(program, device)
            print(program.__name__, device, {n: (v.seconds, v.parts.key[:8]) for n, v in found.items()}, round(time.time() - t), flush=True)
            gc.collect()
