"""`generate()` of Whisper and T5 beside CTranslate2, for a text of fixed length."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import stoker
from benchmarks.probes import interleaved, main, until_native
from benchmarks.programs import TEXTS

BEAMS, TOKENS = (1, 5), 48
# CTranslate2's name for each precision.
TYPES = {"full": "float32", "int8": "int8"}


# Each takes the number of beams, and gives the tokens.
Search = Callable[[int], list[Any]]
# Makes CTranslate2's search from its folder and its options.
Peer = Callable[..., Search]


def _whisper(name: str) -> tuple[Any, dict[str, Any], Peer]:
    """On 30 seconds of a tone."""
    import ctranslate2
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor, seconds = transformers.AutoProcessor.from_pretrained(name), torch.arange(480_000)
    sound = torch.sin(seconds / 8 + 300 * torch.sin(seconds / 1800)).numpy()
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = processor.tokenizer.convert_tokens_to_ids(words)
    # It makes at most half of `max_length` tokens.
    options = {"max_length": 2 * TOKENS, "suppress_blank": False}
    options["suppress_tokens"] = [-1, processor.tokenizer.eos_token_id]

    def peer(folder: str, **given: Any) -> Search:
        theirs = ctranslate2.models.Whisper(folder, **given)
        view = ctranslate2.StorageView.from_array(features.numpy())
        search = functools.partial(theirs.generate, view, [prompt], **options)
        return lambda beams: search(beam_size=beams)[0].sequences_ids[0]

    return model, {"input_features": features, "language": "en"}, peer


def _t5(name: str) -> tuple[Any, dict[str, Any], Peer]:
    """Translating a few sentences."""
    import ctranslate2
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(f"translate English to German: {' '.join(TEXTS)}").input_ids
    lengths = {"min_decoding_length": TOKENS, "max_decoding_length": TOKENS}

    def peer(folder: str, **given: Any) -> Search:
        theirs, text = ctranslate2.Translator(folder, **given), tokenizer.convert_ids_to_tokens(ids)
        search = functools.partial(theirs.translate_batch, [text], **lengths)
        return lambda beams: search(beam_size=beams)[0].hypotheses[0]

    return model, {"input_ids": torch.tensor([ids])}, peer


@torch.no_grad()
def speed(name: str, precision: str, rounds: int) -> dict[int, dict[str, list[float]]]:
    """Milliseconds on 1 and 2 threads. Neither side may end its text, so both do equal work."""
    import ctranslate2

    model, given, peer = (_whisper if "whisper" in name else _t5)(name)
    run = stoker.compile(model.generate, options={"freeze": True, "precision": precision})
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}

    def ours(beams: int) -> list[int]:
        return run(**given, num_beams=beams, **lengths)[0, -TOKENS:].tolist()

    for beams in BEAMS:
        ours(beams), until_native(functools.partial(ours, beams))
    found, before = {}, stoker.stats().eager_calls
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            theirs = peer(folder, compute_type=TYPES[precision], intra_threads=threads)
            calls = {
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
