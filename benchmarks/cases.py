"""What the benchmarks measure."""

import random
from dataclasses import replace

from bbkernels.cli.measure import DTYPES, MODELS, Case

DENSENET, VGG = Case("densenet121", batch=256), Case("vgg16", batch=128)
DENSENET_TRAINING, VGG_TRAINING = replace(DENSENET, task="training"), replace(VGG, task="training")

CHARTED = [DENSENET, DENSENET_TRAINING, VGG, VGG_TRAINING]
#: The README's table, the most valuable first. The rules were tuned to these shapes and to the next two.
HEADLINE = [
    *CHARTED,
    replace(DENSENET_TRAINING, batch=64),
    replace(DENSENET, batch=32),
    replace(DENSENET, batch=1),
    replace(VGG_TRAINING, model="vgg16_bn"),
    replace(DENSENET_TRAINING, memory_efficient=True),
]
MORE_TUNED = [replace(VGG, batch=1), Case("vgg16", "perceptual", 8, 256, 256)]
UNTUNED = [
    Case("densenet121", "inference", 24, 512, 384),
    Case("densenet121", "training", 48, 320, 320, "fp16"),
    Case("vgg19", "inference", 40, 200, 300, "fp16"),
    Case("vgg13", "training", 96, 160, 160),
]
#: From networks.py: other ranks, norms and geometries.
OTHER_NETWORKS = [
    Case("densenet121-3d", "training", 8, 96, 96, depth=96),
    Case("densenet121-frozen", "training", 16, 512, 512),
    Case("ssd300", "inference", 32, 300, 300),
    Case("adain", "training", 8, 256, 256),
    Case("alexnet", "input-gradient", 64, 256, 256),
]
#: These are timed beside eager PyTorch only.
UNRACED = [
    replace(case, dtype="fp32", channels_last=False)
    for case in (DENSENET, DENSENET_TRAINING, replace(DENSENET_TRAINING, batch=64))
]
#: Pairs of which the second has ten times the pixels.
SCALING = [
    (replace(case, batch=16, height=200, width=250), replace(case, batch=16, height=500, width=1000))
    for case in CHARTED
]

BATCHES = (1, 2, 5, 16, 48, 128, 512)
SIZES = ((32, 32), (64, 64), (75, 101), (128, 128), (224, 224), (299, 299), (240, 427), (512, 512), (1024, 1024))
MOST_PIXELS = {"inference": 2**23, "training": 2**21, "input-gradient": 2**21}


def title(case: Case) -> str:
    """Such as "VGG-16-BN training"."""
    model = case.model.replace("densenet", "DenseNet-").replace("vgg", "VGG-").replace("_bn", "-BN")
    return f"{model} {case.task}" + (", `memory_efficient`" if case.memory_efficient else "")


def wide() -> list[Case]:
    """A seeded sample of the grid: every model at every task, under PyTorch's default settings."""
    draw, cases = random.Random(0), []
    for model in MODELS:
        for task, most in MOST_PIXELS.items():
            shapes = [(batch, *size) for batch in BATCHES for size in SIZES if batch * size[0] * size[1] <= most]
            shape = draw.choice([shape for shape in shapes if shape != (1, 32, 32) or task != "training"])
            cases.append(
                Case(model, task, *shape, draw.choice(list(DTYPES)), draw.random() < 0.5, cudnn_benchmark=False)
            )
    return cases
