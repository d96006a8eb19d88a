"""A tiny random language model, in the two layouts that exporters write, and the same in NumPy."""

import json

import numpy as np
import onnx

from tests.sample_models import onnx_model

WORDS = [
    "<end>",
    "<user>",
    "<bot>",
    "<?>",
    *["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m", "n", "o", "p", "q", "r", "s", "é"],
]
WIDTH, HEADS, KEY_HEADS, SIZE, CONTEXT = 16, 4, 2, 4, 400
TEMPLATE = (
    "{% for m in messages %}<{{ 'user' if m.role == 'user' else 'bot' }}> {{ m.content }} {% endfor %}<bot>"
)

_RANDOM = np.random.default_rng(3)
_SHAPES = {
    "table": (len(WORDS), WIDTH),
    "places": (CONTEXT, WIDTH),
    "qkv": (WIDTH, 32),
    "head": (WIDTH, len(WORDS)),
}
WEIGHTS = {name: _RANDOM.standard_normal(shape, np.float32) / 2 for name, shape in _SHAPES.items()}
WEIGHTS["head"][:, :4] = 0  # So that it talks.

_PORTS = """float[b, 2, old, d] "past_key_values.0.value", float[b, 2, old, d] "past_key_values.0.key")
    => (float[b, n, 24] logits,
    float[b, 2, total, d] "present.0.key", float[b, 2, total, d] "present.0.value")"""
_EMBEDDING = """words = Gather(table, input_ids)
    spots = Gather(places, position_ids)
    x = Add(words, spots)
    packed = MatMul(x, qkv)"""
_OPENING = "g (int64[b, n] input_ids, int64[b, total] attention_mask, int64[b, n] position_ids,"
_ATTENTIONS = {
    "genai": """count = ReduceSum<keepdims = 0>(attention_mask, axes)
    last = Sub(count, one)
    lengths = Cast<to = 6>(last)
    shape = Shape(attention_mask)
    width = Gather(shape, one)
    all = Cast<to = 6>(width)
    y, "present.0.key", "present.0.value"
        = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
        packed, "", "", "past_key_values.0.key", "past_key_values.0.value", lengths, all)""",
    "optimum": """q, k, v = Split<axis = 2>(packed, widths)
    y, "present.0.key", "present.0.value" = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(
        q, k, v, "", "past_key_values.0.key", "past_key_values.0.value")""",
}


def write_folder(folder, layout="genai"):
    text = (
        f"{_OPENING} {_PORTS} {{ {_EMBEDDING} {_ATTENTIONS[layout]} z = Add(x, y) logits = MatMul(z, head) }}"
    )
    model = onnx_model(text, axes=np.int64([1]), one=np.int64(1), widths=np.int64([16, 8, 8]), **WEIGHTS)
    model.opset_import[0].version = 23
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": word, "special": True, **flags} for i, word in enumerate(WORDS[:3])
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<?>"},
        },
        "tokenizer_config.json": {"eos_token": {"content": "<end>"}, "chat_template": TEMPLATE},
    }
    (folder / "onnx").mkdir(parents=True)
    if layout == "genai":
        decoder = {"filename": "tiny.onnx", "head_size": SIZE}
        files["genai_config.json"] = {"model": {"context_length": CONTEXT, "decoder": decoder}}
    else:
        files["config.json"] = {"max_position_embeddings": CONTEXT}
    onnx.save(model, folder / ("tiny.onnx" if layout == "genai" else "onnx/model.onnx"))
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def logits_after(tokens):
    x = WEIGHTS["table"][tokens].astype(np.float64) + WEIGHTS["places"][: len(tokens)]
    q, k, v = (part.reshape(len(tokens), -1, SIZE) for part in np.split(x @ WEIGHTS["qkv"], [16, 24], 1))
    k, v = (part.repeat(HEADS // KEY_HEADS, 1) for part in (k, v))
    weights = np.exp(np.einsum("hd,thd->ht", q[-1], k) / SIZE**0.5)
    y = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v)
    return (x[-1] + y.ravel()) @ WEIGHTS["head"]


def greedy(tokens, count):
    tokens = [*tokens]
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[-count:]


def numbers(text):
    return [*map(WORDS.index, text.split())]
