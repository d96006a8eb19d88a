"""Detectors with their post-processing, and their parts that sample a feature map."""

from functools import partial

import numpy as np

from benchmarks.families.model import Model, normal, save_module, save_text, seeded_torch, uniform

_YOLO_GRIDS = 80, 40, 20
_yolo_inputs = normal(**{f"map{n}": (1, 64, n, n) for n in _YOLO_GRIDS})
_warped_inputs = uniform(image=(4, 3, 128, 128))


def _torchvision(name: str, architecture: str, size: int, **options) -> Model:
    inputs = uniform(image=(1, 3, size, size))

    def export(path):
        torch = seeded_torch()
        from torchvision.models import get_model

        model = get_model(architecture, weights=None, weights_backbone=None, num_classes=21, **options)
        for layer in model.modules():  # With untrained statistics, the image would hardly reach the scores.
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            features = model.backbone(torch.randn(4, 3, size, size))
            if hasattr(model, "head"):
                model.head(list(features.values()))
        save_module(model, inputs, path)

    return Model(name, export, inputs, ranks=True)


def yolo_head(path):
    """Decode 8,400 boxes of 80 classes, filter them by score, and suppress by class."""
    torch = seeded_torch()
    from torchvision.ops import nms

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Conv2d(64, 64 + 80, 1) for _ in _YOLO_GRIDS)
            cells = [(torch.cartesian_prod(*[torch.arange(n) + 0.5] * 2), 640 / n) for n in _YOLO_GRIDS]
            self.centres = torch.cat([points for points, _ in cells]).T
            self.strides = torch.cat([torch.full((len(points),), stride) for points, stride in cells])

        def forward(self, *maps):
            levels = [layer(x).flatten(2) for layer, x in zip(self.layers, maps, strict=True)]
            sides, scores = torch.cat(levels, 2)[0].split([64, 80])
            sides = (sides.view(4, 16, -1).softmax(1) * torch.arange(16.0)[:, None]).sum(1)
            boxes = (torch.cat([self.centres - sides[:2], self.centres + sides[2:]]) * self.strides).T
            scores, classes = (scores - 3).sigmoid().max(0)
            passes = scores > 0.22
            boxes, scores, classes = boxes[passes], scores[passes], classes[passes]
            kept = nms(boxes + classes[:, None] * 4096.0, scores, 0.45)[:300]
            return boxes[kept], scores[kept], classes[kept]

    save_module(Head(), _yolo_inputs, path)


def roi_head(path):
    """Adaptive RoiAlign of any number of boxes, and two linear layers."""
    nn = seeded_torch().nn
    from torchvision.ops import roi_align

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.neck = nn.Conv2d(64, 128, 1)
            self.layers = nn.Sequential(nn.Flatten(), nn.Linear(128 * 49, 256), nn.ReLU(), nn.Linear(256, 21))

        def forward(self, features, boxes):
            return self.layers(roi_align(self.neck(features), boxes, 7, 1 / 16, aligned=True))

    save_module(Head(), _roi_inputs, path, {"boxes": 0})


def _roi_inputs(rng):
    corners = rng.uniform(0, 500, (rng.integers(50, 200), 2))
    boxes = np.c_[np.zeros(len(corners)), corners, corners + rng.uniform(30, 300, corners.shape)]
    return {"features": rng.standard_normal((1, 64, 50, 50), np.float32), "boxes": boxes.astype(np.float32)}


def deformable_block(path):
    """Two modulated deformable convolutions, as in CenterNet's neck."""
    rng, weights, nodes = np.random.default_rng(0), {}, ""
    for i, depth in enumerate([128, 64]):
        for name, count in [("o", 18), ("m", 9), ("w", 64)]:
            weights[f"{name}{i}"] = rng.standard_normal((count, depth, 3, 3), np.float32) / (3 * depth**0.5)
        nodes += f"""
            offsets{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, o{i})
            logits{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, m{i})
            mask{i} = Sigmoid(logits{i})
            y{i} = DeformConv<pads = [1, 1, 1, 1]>(x{i}, w{i}, offsets{i}, , mask{i})
            x{i + 1} = Relu(y{i})"""
    graph = f"block (float[1, 128, 32, 32] x0) => (float[1, 64, 32, 32] x2) {{ {nodes} }}"
    save_text(graph, weights, path, opset=19)


def spatial_transformer(path):
    """A small network predicts an affine grid, by which the image is warped and then classified."""
    torch = seeded_torch()
    nn, functional = torch.nn, torch.nn.functional

    def network(outputs):
        layers = [(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in [(3, 16), (16, 32), (32, 32)]]
        return nn.Sequential(*sum(layers, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.locate, self.classify = network(6), network(10)

        def forward(self, image):
            theta = self.locate(image).view(-1, 2, 3) + torch.eye(2, 3)
            grid = functional.affine_grid(theta, image.size(), align_corners=False)
            return self.classify(functional.grid_sample(image, grid, align_corners=False))

    save_module(Transformer(), _warped_inputs, path, opset_version=20)


_on_resnet = partial(_torchvision, size=256, min_size=256, max_size=256)

MODELS = [
    _torchvision("ssdlite", "ssdlite320_mobilenet_v3_large", 320),
    _torchvision("faster_rcnn", "fasterrcnn_mobilenet_v3_large_320_fpn", 320),
    _on_resnet("retinanet", "retinanet_resnet50_fpn", score_thresh=0.012),
    _on_resnet("fcos", "fcos_resnet50_fpn", score_thresh=0.07),
    Model("yolo_head", yolo_head, _yolo_inputs, ranks=True),
    Model("roi_head", roi_head, _roi_inputs),
    Model("deformable_block", deformable_block, normal(x0=(1, 128, 32, 32))),
    Model("spatial_transformer", spatial_transformer, _warped_inputs),
]
