"""Transcribe up to 30 s of English speech with Whisper. It needs the `hub` and `generate` extras.

python examples/transcribe.py speech.wav
"""

import argparse
import json
import wave

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nnjit

RATE, WINDOW, HOP, FRAMES, BANDS = 16000, 400, 160, 3000, 80


def log_mel(samples):
    """Whisper's features, with Slaney's mel scale, which is linear up to 1 kHz."""
    padded = np.pad(np.pad(samples, (0, FRAMES * HOP - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)[:, None]
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    levels = np.log10((filters * 2 / (high - low) @ power.T).clip(1e-10))
    return (np.maximum(levels, levels.max() - 8)[None].astype(np.float32) + 4) / 4


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sound")
parser.add_argument("--repository", default="Xenova/whisper-tiny", help="as Optimum exports it")
args = parser.parse_args()

with wave.open(args.sound) as sound:
    if (sound.getframerate(), sound.getnchannels(), sound.getsampwidth()) != (RATE, 1, 2):
        parser.error("the sound must be 16 kHz, mono and 16-bit")
    features = log_mel(np.frombuffer(sound.readframes(FRAMES * HOP), "<i2") / 32768)

with open(hf_hub_download(args.repository, "tokenizer.json"), encoding="utf-8") as file:
    definition = json.load(file)
special = {token["content"].strip("<|>"): token["id"] for token in definition["added_tokens"]}
tokenizer = Tokenizer.from_str(json.dumps(definition))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0 on.
encoder, decoder = (
    nnjit.load(f"hf://{args.repository}/onnx/{name}.onnx")
    for name in ("encoder_model", "decoder_model_merged")
)

# The first run reads the prompt, and gives the keys and values of both the text and the sound.
prompt = [[special[name] for name in ("startoftranscript", "en", "transcribe", "notimestamps")]]
heard = encoder.run(features)["last_hidden_state"]
caches = {
    info.name.replace("past_key_values", "present"): info for info in decoder.inputs if "past" in info.name
}
empty = {info.name: np.zeros((1, info.shape[1], 1, info.shape[3]), np.float32) for info in caches.values()}
inputs = {"input_ids": prompt, "encoder_hidden_states": heard, "use_cache_branch": [False]}
outputs = decoder.run(inputs | empty)

# Those of the text grow with each token, and are carried from run to run.
tokens = []
with decoder.execution(
    carry={name: info.name for name, info in caches.items() if ".decoder." in name}
) as execution:
    for name, info in caches.items():
        execution.set_input(info.name, outputs[name])
    execution.set_input("encoder_hidden_states", heard)
    execution.set_input("use_cache_branch", np.array([True]))
    while (token := int(outputs["logits"][0, -1].argmax())) != special["endoftext"] and len(tokens) < 440:
        tokens.append(token)
        execution.set_input("input_ids", np.array([[token]]))
        outputs = execution.run()
print(tokenizer.decode(tokens).strip())
