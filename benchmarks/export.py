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


class Decoder(torch.nn.Module):
    """One step of a language model, with its cache as plain inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, position_ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys, values
        seen = torch.arange(past[0].shape[2] + input_ids.shape[1])
        mask = torch.where(seen <= position_ids[:, None, :, None], 0.0, torch.finfo(torch.float32).min)
        result = self.model(input_ids, past_key_values=cache, attention_mask=mask, position_ids=position_ids)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def save(model, inputs, outputs, path, open_axes=None):
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=open_axes,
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


def export_distilgpt2(path, random_weights):
    from transformers import GPT2Config, GPT2LMHeadModel

    if random_weights:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6, attn_implementation="eager"))
    else:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    inputs = {"input_ids": torch.tensor([[1, 2, 3]]), "position_ids": torch.tensor([[5, 6, 7]])}
    axes = {name: {1: "new"} for name in [*inputs, "logits"]}
    for part in parts:
        inputs[f"past.{part}"] = torch.rand(1, config.n_head, 5, config.n_embd // config.n_head)
        axes |= {f"past.{part}": {2: "past"}, f"present.{part}": {2: "total"}}
    save(Decoder(model), inputs, ["logits", *(f"present.{part}" for part in parts)], path, axes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="minilm, distilgpt2, or a model of timm")
    parser.add_argument("path")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if args.name == "minilm":
        export_minilm(args.path)
    elif args.name == "distilgpt2":
        export_distilgpt2(args.path, args.random_weights)
    else:
        export_timm(args.name, args.path, args.batch, args.random_weights)


if __name__ == "__main__":
    main()
