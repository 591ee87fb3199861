"""The classes whose `forward` we vouch for, by qualified name, and the roles that they play."""

from dataclasses import dataclass

from torch import nn

CONV, NORM, RELU, MAX_POOL, AVERAGE_POOL, GLOBAL_POOL, BLOCK, DROPOUT, OTHER = "CNRMAGBD?"

#: A subclass of one of these plays its role in a run, but keeps that run from being fused.
LEAF_ROLES: dict[type[nn.Module], str] = {
    nn.Conv2d: CONV,
    nn.BatchNorm2d: NORM,
    nn.ReLU: RELU,
    nn.MaxPool2d: MAX_POOL,
    nn.AvgPool2d: AVERAGE_POOL,
    nn.AdaptiveAvgPool2d: GLOBAL_POOL,
}


@dataclass(frozen=True)
class Known:
    """`kind` is one of:

    - "sequence": calls its children in order.
    - "unit": likewise, and they are one run, which falls back whole.
    - "block": a dense block of "layer" children.
    - "layer": calls `calls`, or else all its children, and then drops out at `drop_rate`.
    - "classifier": begins by calling `calls` on its input.
    - "norm_act": a BatchNorm2d that then calls its children `drop` and `act`.
    """

    kind: str
    becomes: str | None = None  # the class in bbkernels.nn that `accelerate` gives it
    calls: tuple[str, ...] = ()
    recompute: str | None = None  # the attribute that asks to trade time for memory
    concatenates: bool = False  # the layer, rather than its block, joins old and new features


BOTTLENECK = ("norm1", "relu1", "conv1", "norm2", "relu2", "conv2")
SEQUENCE = Known("sequence", "FusedSequential")
UNIT, TRANSITION = Known("unit"), Known("unit", "Transition")
CLASSIFIER = Known("classifier", calls=("features",))

KNOWN = {
    "torch.nn.modules.container.Sequential": SEQUENCE,
    "bbkernels.nn.sequential.FusedSequential": Known("sequence"),
    "bbkernels.nn.sequential.BNReLUConv2d": UNIT,
    "bbkernels.nn.sequential.Transition": UNIT,
    "bbkernels.nn.dense.DenseBlock": Known("block"),
    "bbkernels.nn.dense.SequentialDenseBlock": Known("block", concatenates=True),
    "bbkernels.nn.dense.DenseLayer": Known("layer", calls=BOTTLENECK, recompute="memory_efficient"),
    "bbkernels.nn.dense.PlainLayer": Known("layer", calls=BOTTLENECK[:3], recompute="memory_efficient"),
    "torchvision.models.densenet._DenseBlock": Known("block", "DenseBlock"),
    "torchvision.models.densenet._DenseLayer": Known("layer", calls=BOTTLENECK, recompute="memory_efficient"),
    "torchvision.models.densenet._Transition": TRANSITION,
    "torchvision.models.densenet.DenseNet": CLASSIFIER,
    "torchvision.models.vgg.VGG": CLASSIFIER,
    "timm.layers.norm_act.BatchNormAct2d": Known("norm_act"),
    "timm.models.densenet.DenseBlock": Known("block", "DenseBlock"),
    "timm.models.densenet.DenseLayer": Known(
        "layer", calls=("norm1", "conv1", "norm2", "conv2"), recompute="grad_checkpointing"
    ),
    "timm.models.densenet.DenseTransition": TRANSITION,
    "monai.networks.nets.densenet._DenseBlock": Known("block", "SequentialDenseBlock", concatenates=True),
    "monai.networks.nets.densenet._DenseLayer": Known("layer", calls=("layers",), concatenates=True),
    "monai.networks.nets.densenet._Transition": TRANSITION,
    "torchxrayvision.models._DenseBlock": Known("block", "SequentialDenseBlock", concatenates=True),
    "torchxrayvision.models._DenseLayer": Known("layer", concatenates=True),
    "torchxrayvision.models._Transition": TRANSITION,
}
UNKNOWN = Known("unknown")


def known(kind: type) -> Known:
    if kind.__module__.startswith("bbkernels.models."):
        return CLASSIFIER
    return KNOWN.get(f"{kind.__module__}.{kind.__name__}", UNKNOWN)
