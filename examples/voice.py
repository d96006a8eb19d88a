"""Find the speech in a 16 kHz mono WAV file with Silero VAD, 32 ms at a time, as from a microphone.

python examples/voice.py silero_vad.onnx speech.wav
"""

import argparse
import wave

import numpy as np

import nnjit

RATE, CHUNK, CONTEXT = 16000, 512, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("sound")
args = parser.parse_args()

window = np.zeros((1, CONTEXT + CHUNK), np.float32)
with (
    nnjit.load(args.model, threads=1) as net,
    net.execution(carry={"stateN": "state"}) as ex,
    wave.open(args.sound) as sound,
):
    if (sound.getframerate(), sound.getnchannels(), sound.getsampwidth()) != (RATE, 1, 2):
        parser.error("the sound must be 16 kHz, mono and 16-bit")
    # Bound once: each run reads what the arrays then hold.
    ex.set_input("input", window)
    ex.set_input("sr", np.array(RATE))
    began = None
    for index in range(sound.getnframes() // CHUNK):
        window[0, :CONTEXT] = window[0, -CONTEXT:]
        window[0, CONTEXT:] = np.frombuffer(sound.readframes(CHUNK), "<i2") / 32768
        probability = ex.run()["output"]
        if began is None and probability > 0.5:
            began = index * CHUNK / RATE
        elif began is not None and probability < 0.35:
            print(f"speech from {began:.2f} to {index * CHUNK / RATE:.2f} s")
            began = None
    if began is not None:
        print(f"speech from {began:.2f} to {sound.tell() / RATE:.2f} s")
