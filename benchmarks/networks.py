"""The benchmark's models, as PyTorch modules and ONNX files.

The convolutional ones have random weights. MiniLM is downloaded from huggingface.co.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

NAMES = ("resnet18", "mobilenet_v2", "detector", "minilm")
TOKENS = 128


def _convolution(inputs, outputs, kernel, stride=1, groups=1, activation=nn.Identity):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    norm = nn.BatchNorm2d(outputs)
    for statistic in (norm.running_mean, norm.bias.data):
        statistic.normal_(0, 0.1)
    for statistic in (norm.running_var, norm.weight.data):
        statistic.uniform_(0.6, 1.2)
    return nn.Sequential(conv, norm, activation())


class _Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def _classifier(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def resnet18():
    layers, width = [_convolution(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wider // width
        first = _convolution(width, wider, 3, stride, activation=nn.ReLU)
        shortcut = _convolution(width, wider, 1, stride) if stride > 1 else nn.Identity()
        body = nn.Sequential(first, _convolution(wider, wider, 3))
        layers, width = [*layers, _Residual(body, shortcut), nn.ReLU()], wider
    return nn.Sequential(*layers, *_classifier(width))


def mobilenet_v2():
    layers, width = [_convolution(3, 32, 3, 2, activation=nn.ReLU6)], 32
    # Each has an expansion, a width, a count and a stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, wider, count, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for n in range(count):
            inner = width * expansion
            block = nn.Sequential(
                *([_convolution(width, inner, 1, activation=nn.ReLU6)] if expansion > 1 else []),
                _convolution(inner, inner, 3, 1 if n else stride, inner, nn.ReLU6),
                _convolution(inner, wider, 1),
            )
            layers, width = [*layers, _Residual(block, nn.Identity()) if n else block], wider
    last = _convolution(width, 1280, 1, activation=nn.ReLU6)
    return nn.Sequential(*layers, last, *_classifier(1280))


def _silu(inputs, outputs, kernel=1, stride=1, groups=1):
    return _convolution(inputs, outputs, kernel, stride, groups, nn.SiLU)


class _SqueezeAndExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        squeeze, excite = nn.Conv2d(width, width // 12, 1), nn.Conv2d(width // 12, width, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.SiLU(), excite, nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x)


def _inverted(width, wider, kernel, stride):
    """EfficientNet's block."""
    inner = 3 * width
    spatial = _silu(inner, inner, kernel, stride, inner)
    last = _convolution(inner, wider, 1)
    block = nn.Sequential(_silu(width, inner), spatial, _SqueezeAndExcite(inner), last)
    return _Residual(block, nn.Identity()) if (width, stride) == (wider, 1) else block


class _CrossStage(nn.Module):
    """YOLO's block: half of the channels take a residual path, and all are joined again."""

    def __init__(self, width, wider):
        super().__init__()
        half = wider // 2
        self.first, self.last = _silu(width, wider), _silu(3 * half, wider)
        self.path = _Residual(nn.Sequential(*(_silu(half, half, 3) for _ in "12")), nn.Identity())

    def forward(self, x):
        kept, taken = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, taken, self.path(taken)], 1))


class _Pyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = _silu(width, width // 2), _silu(2 * width, width)

    def forward(self, x):
        levels = [self.first(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.last(torch.cat(levels, 1))


class _Detector(nn.Module):
    """The blocks of EfficientNet and YOLO, with channels that are no multiple of 16."""

    def __init__(self):
        super().__init__()
        stem = [_silu(3, 24, 3, 2), _inverted(24, 40, 3, 2), _CrossStage(40, 40)]
        self.fine = nn.Sequential(*stem, _silu(40, 72, 3, 2), _inverted(72, 72, 5, 1))
        self.coarse = nn.Sequential(_silu(72, 116, 3, 2), _inverted(116, 116, 3, 1), _Pyramid(116))
        self.head = nn.Sequential(_CrossStage(116 + 72, 72), nn.Conv2d(72, 85, 1))

    def forward(self, x):
        fine = self.fine(x)
        coarse = nn.functional.interpolate(self.coarse(fine), scale_factor=2)
        return self.head(torch.cat([coarse, fine], 1))


detector = _Detector


@dataclass(frozen=True)
class Network:
    path: Path
    inputs: dict[str, np.ndarray]
    module: nn.Module


def _minilm():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    ids = np.random.default_rng(0).integers(1000, 30000, (1, TOKENS))
    mask = (np.arange(TOKENS) < TOKENS - 9).astype("int64")[None]
    return Network(
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids},
        AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(),
    )


def network(name, folder):
    if name == "minilm":
        return _minilm()
    torch.manual_seed(0)
    module, path = globals()[name]().eval(), Path(folder, f"{name}.onnx")
    image = torch.randn(1, 3, 224, 224)
    # Without folding, the file keeps its batch norms.
    options = {"dynamo": False, "do_constant_folding": False, "input_names": ["image"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (image,), path, **options)
    return Network(path, {"image": image.numpy()}, module)
