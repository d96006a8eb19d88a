"""Exports a large model into a folder, with inputs and PyTorch's float64 answers to them.

It runs as a script and imports nothing of nnjit, so any Python with PyTorch will do.
"""

import os
import sys
import warnings
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.export import disturb_vectors, save


class Picked(torch.nn.Module):
    """Calls a model with named inputs, and returns the named results."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs):
        results = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(getattr(results, name) for name in self.outputs)


def picked(model, inputs, *outputs):
    return Picked(model, list(inputs), outputs), dict(inputs), list(outputs)


def corpus_input(name):
    return Path(os.environ["NNJIT_CORPUS"], "inputs", name)


def photo(width, height):
    pixels = np.asarray(Image.open(corpus_input("cats_and_dogs.jpg")).convert("RGB").resize((width, height)))
    return torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None].contiguous()


def speech():
    with wave.open(str(corpus_input("jfk.wav"))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


def encoder(repository, batch):
    """Paragraphs of Python's language reference, cut or padded to 128 tokens."""
    texts = [text for text in topics["assignment"].split("\n\n") if len(text) > 400][:batch]
    tokenize = transformers.AutoTokenizer.from_pretrained(repository)
    inputs = tokenize(texts, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False)
    return picked(model, inputs, "last_hidden_state")


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return picked(model, {"pixel_values": photo(224, 224)}, "logits")


def whisper():
    features = transformers.WhisperFeatureExtractor()(speech(), sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperModel.from_pretrained("openai/whisper-base").encoder
    return picked(model, features, "last_hidden_state")


def wav2vec2():
    sound = torch.tensor(speech()[None, : 5 * 16000])
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return picked(model, {"input_values": (sound - sound.mean()) / sound.std()}, "logits")


def detr():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return picked(model, {"pixel_values": photo(640, 480)}, "logits", "pred_boxes")


def lstm(batch):
    class Outputs(torch.nn.LSTM):
        def forward(self, x):
            return (super().forward(x)[0],)

    return Outputs(256, 256, num_layers=2), {"sequence": torch.randn(100, batch, 256)}, ["outputs"]


def unet():
    """Stable Diffusion's architecture at half its width, on the latents of a picture of 256 × 256."""
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(160, 320, 640, 640), cross_attention_dim=768, attention_head_dim=4
    )
    disturb_vectors(model)
    inputs = {
        "sample": torch.randn(1, 4, 32, 32),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 77, 768),
    }
    return Picked(model, list(inputs), ["sample"]), inputs, ["noise"]


MODELS = {
    "minilm_text": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2", 1),
    "bert_base": lambda: encoder("google-bert/bert-base-uncased", 8),
    "vit_b16": vit,
    "whisper_base_encoder": whisper,
    "wav2vec2_base": wav2vec2,
    "detr": detr,
    "lstm_1": lambda: lstm(1),
    "lstm_16": lambda: lstm(16),
    "unet": unet,
}


def with_outliers(x):
    """One float in a thousand becomes a hundred times as large."""
    return torch.where(torch.rand(x.shape) < 1e-3, 100 * x, x) if x.is_floating_point() else x


@torch.no_grad()
def export(name, folder):
    torch.manual_seed(0)
    model, inputs, outputs = MODELS[name]()
    folder.mkdir()
    save(model, inputs, outputs, folder / "model.onnx")
    for kind, given in {
        "real": inputs,
        "outliers": {name: with_outliers(x) for name, x in inputs.items()},
    }.items():
        answers = model.double()(*(x.double() if x.is_floating_point() else x for x in given.values()))
        np.savez(folder / f"{kind}_inputs.npz", **given)
        np.savez(folder / f"{kind}_answers.npz", **dict(zip(outputs, answers, strict=True)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    export(sys.argv[1], Path(sys.argv[2]))
