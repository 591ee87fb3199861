"""What the benchmarks measure."""

import random
from dataclasses import replace

from bbkernels.cli.measure import DTYPES, MODELS, Case

DENSENET, VGG = Case("densenet121", batch=256), Case("vgg16", batch=128)
DENSENET_TRAINING, VGG_TRAINING = replace(DENSENET, task="training"), replace(VGG, task="training")

#: The shapes that the rules were tuned to.
TUNED = [
    DENSENET,
    replace(DENSENET, batch=32),
    replace(DENSENET, batch=1),
    DENSENET_TRAINING,
    replace(DENSENET_TRAINING, batch=64),
    VGG,
    replace(VGG, batch=1),
    VGG_TRAINING,
    replace(VGG_TRAINING, model="vgg16_bn"),
    Case("vgg16", "perceptual", 8, 256, 256),
]
UNTUNED = [
    Case("densenet121", "inference", 24, 512, 384),
    Case("densenet121", "training", 48, 320, 320, "fp16"),
    Case("vgg19", "inference", 40, 200, 300, "fp16"),
    Case("vgg13", "training", 96, 160, 160),
]
#: These race the compiled peer.
RACED = TUNED + UNTUNED
OTHERS = [
    replace(DENSENET_TRAINING, memory_efficient=True),
    *(replace(case, dtype="fp32", channels_last=False) for case in (DENSENET, DENSENET_TRAINING)),
]
#: Pairs of which the second has ten times the pixels.
SCALING = [
    (replace(case, batch=16, height=200, width=250), replace(case, batch=16, height=500, width=1000))
    for case in (DENSENET, DENSENET_TRAINING, VGG, VGG_TRAINING)
]

BATCHES = (1, 2, 5, 16, 48, 128, 512)
SIZES = ((32, 32), (64, 64), (75, 101), (128, 128), (224, 224), (299, 299), (240, 427), (512, 512), (1024, 1024))
MOST_PIXELS = {"inference": 2**23, "training": 2**21, "input-gradient": 2**21}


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
