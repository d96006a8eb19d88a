"""Write the tiny models in `exports/`, with both of PyTorch's exporters: `python tests/tools/export.py`.

It needs torch, onnxscript and transformers. The tests do not, since the files are committed.
"""

import warnings
from pathlib import Path

import onnx
import torch
import transformers
from torch import nn

FOLDER = Path(__file__).with_name("exports")


class Cnn(nn.Module):
    """A stem, an inverted residual block with squeeze and excitation, a small pyramid, and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.expand = nn.Sequential(
            nn.Conv2d(8, 24, 1), nn.ReLU6(), nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.Hardswish()
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Sigmoid())
        self.project = nn.Conv2d(24, 8, 1)
        self.coarse = nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1), nn.LeakyReLU(0.1))
        self.merge = nn.Conv2d(16, 12, 3, 2, 1)
        self.classify = nn.Linear(12, 10)

    def forward(self, image):
        x = self.stem(image)
        wide = self.expand(x)
        x = x + self.project(wide * self.excite(wide))
        features = self.merge(torch.cat([x, nn.functional.interpolate(self.coarse(x), x.shape[2:])], 1))
        return features, self.classify(features.mean((2, 3))).softmax(-1)


class Transformer(nn.Module):
    """One layer of BERT, whose patterns ONNX Runtime's fusions know."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50, "max_position_embeddings": 32}
        config = transformers.BertConfig(
            num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3, **sizes
        )
        self.bert = transformers.BertModel(config)

    def forward(self, tokens, mask):
        result = self.bert(tokens, attention_mask=mask)
        return result.last_hidden_state, result.pooler_output


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(10, 12, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(24, 9, batch_first=True)
        self.tag = nn.Linear(9, 7)

    def forward(self, frames):
        states, last = self.gru(self.lstm(frames)[0])
        return self.tag(states).log_softmax(-1), last


class Audio(nn.Module):
    """A strided encoder, a gated and dilated residual layer, and a decoder back to samples."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv1d(1, 12, 10, 5),
            nn.GroupNorm(3, 12),
            nn.GELU(),
            nn.Conv1d(12, 16, 3, 2, 1, padding_mode="reflect"),
            nn.PReLU(16),
        )
        self.gate = nn.Sequential(nn.Conv1d(16, 32, 3, padding=2, dilation=2), nn.GLU(1))
        self.mix = nn.Sequential(nn.Conv1d(16, 16, 5, padding=2, groups=16), nn.BatchNorm1d(16), nn.SiLU())
        self.decode = nn.Sequential(nn.ConvTranspose1d(16, 1, 8, 4, 2), nn.Tanh())

    def forward(self, samples):
        x = self.encode(samples)
        x = x + self.mix(self.gate(x))
        return x, self.decode(x)


def models():
    """Yield each model's name and module, its example inputs by name, and their dynamic axes."""
    tokens = {"tokens": torch.randint(50, (2, 9)), "mask": torch.ones(2, 9, dtype=torch.int64)}
    tokens["mask"][1, -2:] = 0
    yield "cnn", Cnn(), {"image": torch.randn(2, 3, 24, 32)}, {0: "batch", 2: "height", 3: "width"}
    yield "transformer", Transformer(), tokens, {0: "batch", 1: "length"}
    yield "recurrent", Recurrent(), {"frames": torch.randn(2, 9, 10)}, {0: "batch", 1: "length"}
    yield "audio", Audio(), {"samples": torch.randn(2, 1, 400)}, {0: "batch", 2: "length"}


def strip(graph):
    """Remove the notes of the exporter, which hold stack traces and paths."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            strip(attribute.g)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    for name, module, inputs, axes in models():
        for parameter in module.eval().parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # Zeros and ones would hide faults.
        automatic = dict.fromkeys(axes, torch.export.Dim.AUTO)
        exporters = {
            "dynamo": {"dynamo": True, "dynamic_shapes": [automatic] * len(inputs), "external_data": False},
            "torchscript": {
                "dynamo": False,
                "dynamic_axes": dict.fromkeys(inputs, axes),
                "opset_version": 17,
            },
        }
        for exporter, options in exporters.items():
            path = FOLDER / f"{name}-{exporter}.onnx"
            torch.onnx.export(module, tuple(inputs.values()), path, input_names=list(inputs), **options)
            model = onnx.load(path)
            strip(model.graph)
            onnx.save(model, path)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
