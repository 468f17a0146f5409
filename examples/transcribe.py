"""Speech to text with Whisper: python examples/transcribe.py [16 kHz mono 16-bit WAV file]"""

import sys
import wave

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import stoker

NAME = "openai/whisper-tiny"

if sys.argv[1:]:
    with wave.open(sys.argv[1]) as file:
        samples = bytearray(file.readframes(file.getnframes()))
    audio = torch.frombuffer(samples, dtype=torch.int16) / 2**15
else:
    audio = torch.sin(torch.arange(32000) * 0.17) / 4

processor = WhisperProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
features = processor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features


def transcribe():
    return model.generate(features, language="en", max_new_tokens=24)


expected = transcribe()

# `generate` runs the encoder by itself, and that is most of a short transcription.
model.model.encoder.forward = stoker.compile(model.model.encoder.forward)
model.forward = stoker.compile(model.forward)
transcribe()
assert stoker.wait(), stoker.stats()

before = stoker.stats()
tokens = transcribe()
assert torch.equal(tokens, expected)
assert stoker.stats().native_calls > before.native_calls
assert stoker.stats().eager_calls == before.eager_calls, stoker.stats()
print(processor.decode(tokens[0], skip_special_tokens=True))
print(stoker.stats())
