"""Speech models with their front ends, and text to speech."""

import numpy as np

from benchmarks.families.model import Model, normal, save_module, seeded_torch

_noisy_inputs = normal(audio=(1, 64000))


def log_mel_speech(path):
    """An encoder as in NeMo and Whisper: an STFT of 400, log-mel, and separable convolutions."""
    torch = seeded_torch()
    nn = torch.nn

    def block():
        return nn.Sequential(
            nn.Conv1d(128, 128, 13, padding=6, groups=128), nn.Conv1d(128, 128, 1), nn.ReLU()
        )

    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(400))
            self.register_buffer("filters", torch.rand(80, 201) ** 20)
            blocks = [block() for _ in range(4)]
            self.layers = nn.Sequential(
                nn.Conv1d(80, 128, 5, 2, 2), nn.ReLU(), *blocks, nn.Conv1d(128, 29, 1)
            )

        def forward(self, audio):
            power = torch.stft(audio, 400, 160, window=self.window, return_complex=False).pow(2).sum(-1)
            mel = (self.filters @ power + 1e-6).log()
            features = (mel - mel.mean(2, keepdim=True)) / (mel.std(2, keepdim=True) + 1e-5)
            return self.layers(features).log_softmax(1)

    save_module(Speech(), _speech_inputs, path, {"audio": 1})


def _speech_inputs(rng):
    return {"audio": rng.standard_normal((1, rng.integers(32000, 96000)), np.float32)}


def denoiser(path):
    """An STFT of 512, a mask from two convolutions, and the inverse STFT."""
    torch = seeded_torch()
    nn = torch.nn

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(512).sqrt())
            self.mask = nn.Sequential(
                nn.Conv1d(257, 128, 3, padding=1), nn.ReLU(), nn.Conv1d(128, 257, 3, padding=1), nn.Sigmoid()
            )

        def forward(self, audio):
            spectrum = torch.fft.rfft(audio.unfold(1, 512, 256) * self.window)
            mask = self.mask(spectrum.abs().log1p().transpose(1, 2)).transpose(1, 2)
            masked = torch.view_as_complex(torch.view_as_real(spectrum) * mask[..., None])
            frames = torch.fft.irfft(masked, 512) * self.window
            return (frames[:, 1:, :256] + frames[:, :-1, 256:]).flatten(1)

    save_module(Denoiser(), _noisy_inputs, path, dynamo=True, opset_version=None, external_data=False)


def small_tts(path):
    """As FastSpeech and iSTFTNet: predicted durations, a harmonic source and its STFT, and a vocoder."""
    torch = seeded_torch()
    nn, functional = torch.nn, torch.nn.functional

    class Speaker(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.encode = nn.Embedding(80, 128), nn.Conv1d(128, 128, 5, padding=2)
            self.duration, self.pitch = nn.Conv1d(128, 1, 3, padding=1), nn.Conv1d(128, 1, 3, padding=1)
            self.up = nn.Sequential(
                nn.ConvTranspose1d(128, 64, 16, 8, 4), nn.LeakyReLU(0.1), nn.ConvTranspose1d(64, 32, 16, 8, 4)
            )
            self.source, self.refine = nn.Conv1d(9, 32, 1), nn.Conv1d(32, 32, 7, padding=9, dilation=3)
            self.spectrum = nn.Conv1d(32, 18, 7, padding=3)
            self.synthesis = nn.ConvTranspose1d(18, 1, 16, 4, 6)
            self.register_buffer("window", torch.hann_window(16))

        def forward(self, tokens, speed):
            x = self.encode(self.embed(tokens).transpose(1, 2)).relu()
            ends = (self.duration(x).sigmoid()[0, 0] * 8 / speed).round().clamp(min=1).long().cumsum(0)
            x = x[:, :, (torch.arange(ends[-1])[:, None] >= ends).sum(1)]
            phase = functional.interpolate(self.pitch(x).sigmoid().cumsum(2), scale_factor=256, mode="linear")
            source = torch.stft(phase.sin()[0], 16, 4, window=self.window, return_complex=False)
            y = self.up(x) + self.source(source.pow(2).sum(-1).sqrt()[:, :, :-1])
            size, angle = self.spectrum(y + self.refine(functional.leaky_relu(y, 0.1))).chunk(2, 1)
            return self.synthesis(torch.cat([size.exp() * angle.cos(), size.exp() * angle.sin()], 1))

    save_module(Speaker(), _tts_inputs, path, {"tokens": 1})


def _tts_inputs(rng):
    tokens = rng.integers(0, 80, (1, rng.integers(20, 60)))
    return {"tokens": tokens, "speed": rng.uniform(0.8, 1.2, 1).astype(np.float32)}


def repeat_interleave(path):
    """The length regulator of a text-to-speech model."""

    class Regulator(seeded_torch().nn.Linear):
        def forward(self, x, durations):
            return super().forward(x.repeat_interleave(durations, 0))

    save_module(Regulator(64, 64), _regulator_inputs, path, {"x": 0, "durations": 0})


def _regulator_inputs(rng):
    count = rng.integers(30, 60)
    return {"x": rng.standard_normal((count, 64), np.float32), "durations": rng.integers(1, 9, count)}


MODELS = [
    Model("log_mel_speech", log_mel_speech, _speech_inputs),
    Model("denoiser", denoiser, _noisy_inputs),
    Model("small_tts", small_tts, _tts_inputs),
    Model("repeat_interleave", repeat_interleave, _regulator_inputs),
]
