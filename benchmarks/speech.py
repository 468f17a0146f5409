"""Whisper's `generate()` beside CTranslate2, on 30 seconds of sound and a text of fixed length."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import stoker
from benchmarks.probes import interleaved, main, until_native

BEAMS, TOKENS = (1, 5), 48
# CTranslate2's name for each precision.
TYPES = {"full": "float32", "int8": "int8"}


def _peer(folder: str, precision: str, features: torch.Tensor, prompt: list[int], **given: Any):
    import ctranslate2

    threads = torch.get_num_threads()
    model = ctranslate2.models.Whisper(folder, compute_type=TYPES[precision], intra_threads=threads)
    sound = ctranslate2.StorageView.from_array(features.numpy())
    # It makes at most half of `max_length` tokens.
    options = {"max_length": 2 * TOKENS, "suppress_blank": False, **given}
    return lambda beams: model.generate(sound, [prompt], beam_size=beams, **options)[
        0
    ].sequences_ids[0]


@torch.no_grad()
def speed(name: str, precision: str, rounds: int) -> dict[int, dict[str, list[float]]]:
    """Milliseconds on 1 and 2 threads. Neither side may end its text, so both do equal work."""
    import ctranslate2
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor, seconds = transformers.AutoProcessor.from_pretrained(name), torch.arange(480_000)
    sound = torch.sin(seconds / 8 + 300 * torch.sin(seconds / 1800)).numpy()
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    run = stoker.compile(model.generate, options={"freeze": True, "precision": precision})
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}

    def ours(beams: int) -> list[int]:
        return run(features, language="en", num_beams=beams, **lengths)[0].tolist()

    for beams in BEAMS:
        ours(beams), until_native(functools.partial(ours, beams))
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt, found = processor.tokenizer.convert_tokens_to_ids(words), {}
    ending, before = [-1, processor.tokenizer.eos_token_id], stoker.stats().eager_calls
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            theirs = _peer(folder, precision, features, prompt, suppress_tokens=ending)
            calls: dict[str, Callable[[], list[int]]] = {
                f"{label} {beams}": functools.partial(each, beams)
                for beams in BEAMS
                for label, each in (("stoker", ours), ("CTranslate2", theirs))
            }
            assert threads > 1 or {len(call()) for call in calls.values()} == {TOKENS}
            stoker.wait()
            found[threads] = interleaved(calls, rounds)
    assert stoker.stats().eager_calls == before, stoker.stats()
    return found


if __name__ == "__main__":
    main(globals())
