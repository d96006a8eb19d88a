"""The models of the GPU benchmark. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks import export

VOCABULARY = 30000


@dataclass(frozen=True)
class Design:
    """The sizes of a transformer. A `gate` brings rotary embeddings and RMS norms too, as in Llama."""

    layers: int
    width: int
    heads: int
    key_heads: int
    inner: int
    is_causal: bool
    gate: Callable | None = None

    def norm(self):
        return RootMeanSquare(self.width) if self.gate else nn.LayerNorm(self.width)


class RootMeanSquare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Block(nn.Module):
    """A decoder's block normalises before each of its halves, and an encoder's after."""

    def __init__(self, design):
        super().__init__()
        self.design, width, linear = design, design.width, partial(nn.Linear, bias=not design.gate)
        self.head = width // design.heads
        self.widths = [width, *[design.key_heads * self.head] * 2]
        self.qkv, self.merge = linear(width, sum(self.widths)), linear(width, width)
        self.up, self.down = linear(width, design.inner), linear(design.inner, width)
        self.gate = linear(width, design.inner) if design.gate else None
        self.first, self.second = design.norm(), design.norm()

    def forward(self, x, cos, sin):
        if self.design.is_causal:
            x = x + self.attend(self.first(x), cos, sin)
            return x + self.feed(self.second(x))
        x = self.first(x + self.attend(x, cos, sin))
        return self.second(x + self.feed(x))

    def attend(self, x, cos, sin):
        batch, length, _ = x.shape
        q, k, v = (
            y.view(batch, length, -1, self.head).transpose(1, 2) for y in self.qkv(x).split(self.widths, -1)
        )
        if self.gate:
            half = self.head // 2
            q, k = (y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin for y in (q, k))
        group = self.design.heads // self.design.key_heads
        if group > 1 and torch.onnx.is_in_onnx_export():
            k, v = (y[:, :, None].expand(-1, -1, group, -1, -1).reshape(q.shape) for y in (k, v))
        y = functional.scaled_dot_product_attention(
            q,
            k,
            v,
            is_causal=self.design.is_causal,
            enable_gqa=group > 1 and not torch.onnx.is_in_onnx_export(),
        )
        return self.merge(y.transpose(1, 2).reshape(batch, length, -1))

    def feed(self, x):
        if self.gate:
            return self.down(self.design.gate(self.gate(x)) * self.up(x))
        return self.down(functional.gelu(self.up(x), approximate="tanh" if self.design.is_causal else "none"))


class Transformer(nn.Module):
    """From tokens to the last hidden state. It needs no mask, so PyTorch takes its fastest attention."""

    def __init__(self, design, length):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCABULARY, design.width), design.norm()
        self.positions = None if design.gate else nn.Parameter(torch.randn(length, design.width))
        self.blocks = nn.ModuleList(Block(design) for _ in range(design.layers))
        angles = torch.arange(length)[:, None] * 1e4 ** -torch.arange(0, 1, 2 * design.heads / design.width)
        self.register_buffer("cos", angles.repeat(1, 2).cos())
        self.register_buffer("sin", angles.repeat(1, 2).sin())
        export.disturb_vectors(self)

    def forward(self, input_ids):
        x = self.tokens(input_ids)
        x = x if self.positions is None else x + self.positions
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.norm(x)


class MiniLM(nn.Module):
    """The architecture of all-MiniLM-L6-v2. It widens its own mask, which a CUDA graph can capture."""

    def __init__(self):
        super().__init__()
        self.model = export.random_minilm("sdpa")

    def forward(self, input_ids, attention_mask, token_type_ids):
        dtype = self.model.dtype
        mask = (1 - attention_mask[:, None, None, :].to(dtype)) * torch.finfo(dtype).min
        mask = mask.expand(-1, -1, input_ids.shape[1], -1)
        return self.model(input_ids, mask, token_type_ids).last_hidden_state


class WhisperEncoder(nn.Module):
    """The encoder of Whisper base."""

    def __init__(self):
        from transformers import WhisperConfig, WhisperModel

        super().__init__()
        sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
        self.model = WhisperModel(
            WhisperConfig(**sizes, decoder_layers=0, attn_implementation="sdpa")
        ).encoder
        export.disturb_vectors(self)

    def forward(self, features):
        return self.model(features).last_hidden_state


def _vision(name, batch):
    import timm

    model = timm.create_model(name)
    export.make_lifelike(model, (3, 224, 224))
    return model, {"image": torch.rand(batch, 3, 224, 224)}


def _text(design, batch, length):
    return Transformer(design, length), {"input_ids": torch.randint(VOCABULARY, (batch, length))}


def padded_text(batch, length):
    ids = torch.randint(VOCABULARY, (batch, length))
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    return MiniLM(), {"input_ids": ids, "attention_mask": mask.long(), "token_type_ids": ids % 2}


def _speech(batch):
    return WhisperEncoder(), {"features": torch.randn(batch, 80, 3000)}


class Case(NamedTuple):
    build: Callable[[], tuple[nn.Module, dict[str, torch.Tensor]]]
    """Returns the model and its inputs."""
    is_held_out: bool = False
    """Whether the model has been kept out of all tuning."""


LLAMA = Design(4, 2048, 16, 4, 5632, is_causal=True, gate=functional.silu)
GEMMA = Design(3, 2048, 8, 1, 8192, is_causal=True, gate=partial(functional.gelu, approximate="tanh"))
BERT = Design(12, 768, 12, 12, 3072, is_causal=False)
GPT2 = Design(12, 768, 12, 12, 3072, is_causal=True)

CASES = {
    "llama-2x1024": Case(partial(_text, LLAMA, 2, 1024)),
    "bert-8x512": Case(partial(_text, BERT, 8, 512)),
    "vit-64": Case(partial(_vision, "vit_base_patch16_224", 64)),
    **{f"minilm-{n}x128": Case(partial(padded_text, n, 128)) for n in (1, 32)},
    **{f"resnet50-{n}": Case(partial(_vision, "resnet50", n)) for n in (1, 32)},
    **{f"mobilenetv2-{n}": Case(partial(_vision, "mobilenetv2_100", n)) for n in (1, 32)},
    "gemma-1x2048": Case(partial(_text, GEMMA, 1, 2048), is_held_out=True),
    "gpt2-1x128": Case(partial(_text, GPT2, 1, 128), is_held_out=True),
    "gpt2-4x1024": Case(partial(_text, GPT2, 4, 1024), is_held_out=True),
    "whisper-4": Case(partial(_speech, 4), is_held_out=True),
    "swin-32": Case(partial(_vision, "swin_tiny_patch4_window7_224", 32), is_held_out=True),
    **{f"convnext-{n}": Case(partial(_vision, "convnext_tiny", n), is_held_out=True) for n in (1, 32)},
    **{f"efficientnet-{n}": Case(partial(_vision, "efficientnet_b0", n), is_held_out=True) for n in (1, 32)},
}


def case_named(name):
    model, _, batch = name.rpartition("-")
    return CASES.get(name) or Case(partial(_vision, model, int(batch)), is_held_out=True)
