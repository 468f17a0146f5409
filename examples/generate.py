"""Text generation: python examples/generate.py [--static] [MODEL]"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--static", action="store_true", help="use a KV cache of fixed size")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
prompt = tokenizer("The lighthouse keeper opened the door and", return_tensors="pt")


def generate():
    return model.generate(
        **prompt,
        max_new_tokens=16,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        cache_implementation="static" if options.static else None,
    )


expected = generate()

# `generate` calls `forward` once for the prompt and once for each new token.
model.forward = stoker.compile(model.forward)
generate()
assert stoker.wait(), stoker.stats()

before = stoker.stats()
tokens = generate()
assert torch.equal(tokens, expected)
assert stoker.stats().native_calls - before.native_calls == 16, stoker.stats()
print(tokenizer.decode(tokens[0]))
print(stoker.stats())
