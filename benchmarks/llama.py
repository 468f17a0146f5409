"""llama.cpp as a peer: a Llama of transformers written as GGUF, and greedy decoding with it."""

import ctypes
import logging
import re
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy
import torch

from benchmarks.probes import clock

FORMATS = {"full": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_K_M"}


def write(model: Any, kind: str, path: Path) -> None:
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if re.search("[qk]_proj", name):
            # llama.cpp rotates neighbouring pairs, where transformers rotates the two halves.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().float().numpy(), stored)
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def quantize(source: Path, kind: str, path: Path) -> None:
    """With llama.cpp's own choice of a format for each weight, and without calibration data."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings))


class Peer:
    """With llama.cpp's defaults, among them a float16 cache, but for the choice of attention."""

    def __init__(self, path: Path, flash_attention: bool, positions: int = 1280) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = positions, int(flash_attention)
        self.context = llama.llama_init_from_model(model, settings)
        self.words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(self, prompt: torch.Tensor, count: int) -> tuple[list[int], float]:
        """The new tokens, and the time at which the first was known."""
        self._reset()
        tokens, first = [self._after(prompt[0].tolist())], clock()
        while len(tokens) < count:
            tokens.append(self._after(tokens[-1:]))
        return tokens, first

    def logits(self, text: torch.Tensor) -> torch.Tensor:
        """After each token."""
        self._reset()
        count = text.numel()
        batch = llama.llama_batch_get_one(given := (ctypes.c_int32 * count)(), count)
        given[:] = text[0].tolist()
        batch.logits = (ctypes.c_int8 * count)(*[1] * count)
        assert not llama.llama_decode(self.context, batch)
        found = numpy.ctypeslib.as_array(llama.llama_get_logits(self.context), (count, self.words))
        return torch.tensor(found)[None]

    def _reset(self) -> None:
        llama.llama_set_n_threads(self.context, torch.get_num_threads(), torch.get_num_threads())
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)

    def _after(self, tokens: list[int]) -> int:
        given = (ctypes.c_int32 * len(tokens))(*tokens)
        assert not llama.llama_decode(self.context, llama.llama_batch_get_one(given, len(tokens)))
        logits = llama.llama_get_logits_ith(self.context, -1)
        return int(numpy.ctypeslib.as_array(logits, (self.words,)).argmax())
