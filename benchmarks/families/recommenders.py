"""Embedding bags, ranking and retrieval."""

import numpy as np

from benchmarks.families.model import Model, normal, save_module, seeded_torch

_TABLES, _CANDIDATES = 8, 128
_query = normal(query=(1, 64))


def _bags(rng, lengths, items, suffix=""):
    indices = rng.integers(0, items, lengths.sum())
    return {f"indices{suffix}": indices, f"offsets{suffix}": lengths.cumsum() - lengths}


def embedding_bag(path):
    """The TorchScript exporter writes a Loop over the bags. Some are empty."""
    bag = seeded_torch().nn.EmbeddingBag(50_000, 64, mode="sum")
    save_module(bag, _bag_inputs, path, {"indices": 0, "offsets": 0})


def _bag_inputs(rng):
    return _bags(rng, rng.integers(0, 40, 256), 50_000)


def dlrm(path):
    """Eight embedding bags, their pairwise products, and the ten best candidates."""
    torch = seeded_torch()
    nn = torch.nn

    class Dlrm(nn.Module):
        def __init__(self):
            super().__init__()
            modes = ["sum", "mean"] * (_TABLES // 2)
            self.bags = nn.ModuleList(nn.EmbeddingBag(10_000, 32, mode=mode) for mode in modes)
            self.pairs = torch.tril_indices(_TABLES + 1, _TABLES + 1, -1)
            self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
            self.top = nn.Sequential(nn.Linear(32 + self.pairs.shape[1], 256), nn.ReLU(), nn.Linear(256, 1))

        def forward(self, dense, *sparse):
            x = self.bottom(dense)
            pooled = [bag(*sparse[2 * i : 2 * i + 2]) for i, bag in enumerate(self.bags)]
            features = torch.stack([x, *pooled], 1)
            products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
            return self.top(torch.cat([x, products], 1))[:, 0].topk(10)

    save_module(Dlrm(), _dlrm_inputs, path, {f"indices{i}": 0 for i in range(_TABLES)})


def _dlrm_inputs(rng):
    feed = {"dense": rng.standard_normal((_CANDIDATES, 13), np.float32)}
    for table in range(_TABLES):
        feed |= _bags(rng, rng.integers(1, 10, _CANDIDATES), 10_000, table)
    return feed


def retrieval(path):
    """The top 100 of 200,000 scores after a Linear."""

    class Retrieval(seeded_torch().nn.Linear):
        def forward(self, query):
            return super().forward(query).topk(100)

    save_module(Retrieval(64, 200_000), _query, path)


MODELS = [
    Model("embedding_bag", embedding_bag, _bag_inputs),
    Model("dlrm", dlrm, _dlrm_inputs, ranks=True),
    Model("retrieval", retrieval, _query, ranks=True),
]
