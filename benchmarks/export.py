"""Makes the benchmark's ONNX files from PyTorch models.

It runs as a script and imports nothing of nnjit, so any Python with PyTorch will do.
"""

import argparse
import warnings

import torch


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        ).last_hidden_state


def save(model, inputs, outputs, path, dynamic_axes=None):
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )


@torch.no_grad()
def disturb_vectors(model):
    """Fresh networks start with zeros and ones that an exporter would merge and an engine could skip."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)


@torch.no_grad()
def make_lifelike(model, size):
    """Disturb the vectors, and give each batch normalisation the statistics of one batch."""
    disturb_vectors(model)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(torch.rand(8, *size))


def export_timm(name, path, batch, random_weights):
    import timm

    model = timm.create_model(name, pretrained=not random_weights)
    size = model.default_cfg["input_size"]
    if random_weights:
        make_lifelike(model, size)
    save(model, {"image": torch.rand(batch, *size)}, ["scores"], path)


def random_minilm(attention):
    """The architecture of all-MiniLM-L6-v2, with random weights."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    model = BertModel(BertConfig(**sizes, attn_implementation=attention), add_pooling_layer=False)
    disturb_vectors(model)
    return model


def export_minilm(path):
    names = ["input_ids", "attention_mask", "token_type_ids"]
    inputs = {name: torch.ones(2, 16, dtype=torch.int64) for name in names}
    inputs["attention_mask"][1, 8:] = 0  # With no padding, the trace would leave the mask out.
    axes = {name: {0: "batch", 1: "length"} for name in [*names, "last_hidden_state"]}
    save(Encoder(random_minilm("eager")), inputs, ["last_hidden_state"], path, axes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="minilm, or a model of timm")
    parser.add_argument("path")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if args.name == "minilm":
        export_minilm(args.path)
    else:
        export_timm(args.name, args.path, args.batch, args.random_weights)


if __name__ == "__main__":
    main()
