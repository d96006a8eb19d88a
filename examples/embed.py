"""Rank sentences by how near their meaning is to the first. Needs the `hub` extra and `tokenizers`.

python examples/embed.py "How do I bake bread?" "Knead the dough." "The train is late."
"""

import argparse

import numpy as np
from tokenizers import Tokenizer

import nnjit

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="+")
sentences = parser.parse_args().sentences

tokenizer = Tokenizer.from_pretrained(REPOSITORY)
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0 on.
encodings = tokenizer.encode_batch(sentences)
ids, mask = np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])
ids, mask = ids[:, mask.any(axis=0)], mask[:, mask.any(axis=0)]  # The tokenizer pads to 128.

net = nnjit.load(f"hf://{REPOSITORY}/onnx/model.onnx")  # One compilation serves every batch and length.
outputs = net.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
vectors = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences[1:], strict=True), reverse=True):
    print(f"{similarity:5.2f}  {sentence}")
