"""Export a PyTorch model, with its own answers for a few inputs: `export_torch.py NAME EXPORTER PATH`.

It imports nothing of nnjit, so any Python with torch, torchvision, timm and transformers will do.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers


class Picked(torch.nn.Module):
    """A model whose results are a flat tuple of tensors."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return tuple(self.call(self.model, *inputs))


def images(*shapes):
    """Smooth pictures, since noise looks alike everywhere."""
    coarse = [torch.rand(batch, 3, height // 16, width // 16) for batch, height, width in shapes]
    return [[torch.nn.functional.interpolate(x, scale_factor=16, mode="bicubic").clamp(0, 1)] for x in coarse]


def tokens(*shapes):
    """Identifiers, and a mask that pads the last row."""
    runs = [[torch.randint(3, 999, shape), torch.ones(shape, dtype=torch.int64)] for shape in shapes]
    for _, mask in runs:
        mask[-1, -2:] = 0
    return runs


def lifelike(model):
    """Fresh networks have zeros and ones that would hide faults."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def calibrated(model, part):
    """With batch statistics that keep the signal alive through `part`."""
    for module in part.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    part.train()(images((4, 160, 160))[0][0])
    return model


def logits(model, *inputs):
    return [model(*inputs).logits]


def language(model, call=lambda model, ids, mask: [model(ids, attention_mask=mask, use_cache=False).logits]):
    return Picked(model, call), tokens((2, 9), (3, 14), (1, 5)), (0, 1)


def encoder(model):
    return language(
        lifelike(model), lambda model, ids, mask: [model(ids, attention_mask=mask).last_hidden_state]
    )


def classifier(name, size=224):
    model = lifelike(timm.create_model(name))
    return (
        Picked(calibrated(model, model) if size == 160 else model, lambda m, x: [m(x)]),
        images((2, size, size), (1, size, size)),
        (0,),
    )


def detr():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    picked = Picked(model, lambda model, x: [(y := model(x)).logits, y.pred_boxes])
    return picked, images((1, 256, 320), (1, 352, 240)), (2, 3)


def mask_rcnn():
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
    )
    model = detection.MaskRCNN(
        backbone, 4, min_size=160, max_size=224, rpn_post_nms_top_n_test=30, box_detections_per_img=5
    )
    model.roi_heads.mask_predictor.mask_fcn_logits.weight.data /= 100  # Or else every mask saturates.
    picked = Picked(calibrated(model, backbone), lambda model, x: model([x[0]])[0].values())
    return picked, images((1, 160, 192), (1, 208, 160)), (2, 3)


def raft():
    model = torchvision.models.optical_flow.raft_small()
    runs = [[*a, *b] for a, b in zip(images((1, 128, 160)), images((1, 128, 160)), strict=True)]
    return Picked(model, lambda model, a, b: model(a, b, num_flow_updates=2)[-1:]), runs, ()


def segmenter():
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    picked = Picked(calibrated(model, model), lambda model, x: model(x).values())
    return picked, images((2, 160, 192), (1, 208, 112)), (0, 2, 3)


def wav2vec2():
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2))
    return Picked(lifelike(model), logits), [[torch.randn(1, 8000)], [torch.randn(1, 13001)]], (1,)


def recurrent():
    layers = torch.nn.ModuleList([torch.nn.LSTM(24, 40, 2, bidirectional=True), torch.nn.GRU(80, 33)])
    picked = Picked(layers, lambda layers, x: layers[1](layers[0](x)[0]))
    return picked, [[torch.randn(7, 2, 24)], [torch.randn(31, 3, 24)]], (0, 1)


SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}

# Each gives the model, the inputs of each run, and the inputs' open axes.
MODELS = {
    "distilgpt2": lambda: language(transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")),
    "vit": lambda: (
        Picked(transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), logits),
        images((2, 224, 224), (1, 224, 224)),
        (0,),
    ),
    "detr": detr,
    "convnext": lambda: classifier("convnextv2_atto"),
    "deberta": lambda: encoder(
        transformers.DebertaV2Model(
            transformers.DebertaV2Config(
                **SMALL, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8
            )
        )
    ),
    "llama": lambda: language(
        lifelike(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2)))
    ),
    "mask_rcnn": mask_rcnn,
    "mobilevit": lambda: classifier("mobilevit_xxs", 160),
    "raft": raft,
    "recurrent": recurrent,
    "roberta": lambda: encoder(transformers.RobertaModel(transformers.RobertaConfig(**SMALL))),
    "segmenter": segmenter,
    "swin": lambda: classifier("swin_tiny_patch4_window7_224"),
    "t5": lambda: encoder(transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")),
    "wav2vec2": wav2vec2,
}


@torch.no_grad()
def export(name, exporter, path):
    torch.manual_seed(0)
    model, runs, dynamic_axes = MODELS[name]()
    model.eval()
    arrays = {}
    for run, inputs in enumerate(runs):
        arrays |= {f"{run}:in:{i}": x.numpy() for i, x in enumerate(inputs)}
        arrays |= {f"{run}:out:{i}": y.numpy() for i, y in enumerate(model(*inputs))}
    names = [f"input{i}" for i in range(len(runs[0]))]
    if exporter == "dynamo":
        shapes = [dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO)] * len(names)
        options = {"dynamo": True, "dynamic_shapes": (tuple(shapes),)}
    else:
        axes = {name: {axis: f"axis{axis}" for axis in dynamic_axes} for name in names}
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(model, tuple(runs[0]), path, input_names=names, **options)
    np.savez(Path(path).with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    export(*sys.argv[1:])
