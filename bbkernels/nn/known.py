"""The classes whose `forward` we vouch for, by qualified name, and the roles that they play."""

from dataclasses import dataclass, replace

from torch import nn

from .. import private

#: A role is one letter, so that a run's roles spell a pattern.
CONV = "C"
NORM = "N"
RELU = "R"
MAX_POOL = "M"
AVERAGE_POOL = "A"
GLOBAL_POOL = "G"
PADDING = "P"
BLOCK = "B"
DROPOUT = "D"
OTHER = "?"


@dataclass(frozen=True)
class Known:
    """`kind` is one of:

    - "sequence": calls its children in order.
    - "single_run": likewise, and they are one run, which falls back whole.
    - "block": a dense block of "layer" children.
    - "layer": calls `calls`, or else all its children, and then drops out at `drop_rate`.
    - "classifier": begins by calling `calls` on its input.
    - "norm_act": a BN that then calls its children `drop` and `act`.
    - "leaf": one of PyTorch's layers.
    """

    kind: str
    becomes: str | None = None  # the class in bbkernels.nn from which `accelerate` derives its new one
    calls: tuple[str, ...] = ()
    recompute: str | None = None  # the attribute that asks to trade time for memory
    concatenates: bool = False  # the layer, rather than its block, joins old and new features
    # What a call of it runs. It is fused only while none of these has been replaced.
    methods: tuple[str, ...] = ("forward",)
    functions: tuple[str, ...] = ()
    # Of a layer. A subclass that is not listed plays the same role in a run, but keeps that run from being fused.
    role: str = OTHER
    rank: int | None = None  # the spatial axes that it takes; None for any number
    variant: str = ""  # a padding's mode; for a BN, SYNCHRONIZED or FROZEN


SYNCHRONIZED, FROZEN = "synchronized", "frozen"
F = "torch.nn.functional"
BOTTLENECK = ("norm1", "relu1", "conv1", "norm2", "relu2", "conv2")
SEQUENCE = Known("sequence", "FusedSequential")
SINGLE_RUN = Known("single_run")
TRANSITION = Known("single_run", "Transition")
CLASSIFIER = Known("classifier", calls=("features",))
DENSE_BLOCK = Known("block", functions=("torch.cat",))
LAYER = Known("layer", functions=("torch.cat", f"{F}.dropout"))
OUR_LAYER = replace(LAYER, recompute="memory_efficient", methods=("forward", "first_conv", "second_conv"))
CHECKPOINTING_METHODS = ("forward", "any_requires_grad", "call_checkpoint_bottleneck")
TIMM_CLASSIFIER = replace(CLASSIFIER, methods=("forward", "forward_features"))
BATCH_NORM = Known("leaf", role=NORM, functions=(f"{F}.batch_norm", "torch.batch_norm"))
SYNC_NORM = replace(BATCH_NORM, variant=SYNCHRONIZED)
FROZEN_NORM = Known("leaf", role=NORM, rank=2, variant=FROZEN)
RECTIFIER = Known("leaf", role=RELU, functions=(f"{F}.relu", "torch.relu", "torch.relu_"))
ADAPTIVE_POOLS = tuple(f"{F}.adaptive_avg_pool{rank}d" for rank in (1, 2, 3))


def layers_of_rank(rank: int) -> dict[str, Known]:
    def leaf(role: str, *functions: str) -> Known:
        return Known("leaf", role=role, rank=rank, functions=functions)

    padding = leaf(PADDING, f"{F}.pad")
    layers = {
        "conv.Conv": replace(leaf(CONV, f"{F}.conv{rank}d", f"{F}.pad"), methods=("forward", private.CONV_FORWARD)),
        "batchnorm.BatchNorm": replace(BATCH_NORM, rank=rank),
        "pooling.MaxPool": leaf(MAX_POOL, f"{F}.max_pool{rank}d", f"torch.max_pool{rank}d"),
        "pooling.AvgPool": leaf(AVERAGE_POOL, f"{F}.avg_pool{rank}d"),
        "pooling.AdaptiveAvgPool": leaf(GLOBAL_POOL, f"{F}.adaptive_avg_pool{rank}d"),
        "dropout.Dropout": leaf(DROPOUT, f"{F}.dropout{rank}d"),
        "padding.ZeroPad": replace(padding, variant="constant"),
        "padding.ConstantPad": replace(padding, variant="constant"),
        "padding.ReflectionPad": replace(padding, variant="reflect"),
        "padding.ReplicationPad": replace(padding, variant="replicate"),
        "padding.CircularPad": replace(padding, variant="circular"),
    }
    return {f"torch.nn.modules.{name}{rank}d": entry for name, entry in layers.items()}


KNOWN = {
    **layers_of_rank(1),
    **layers_of_rank(2),
    **layers_of_rank(3),
    "torch.nn.modules.batchnorm.SyncBatchNorm": SYNC_NORM,
    "torch.nn.modules.activation.ReLU": RECTIFIER,
    "torch.nn.modules.dropout.Dropout": Known("leaf", role=DROPOUT, functions=(f"{F}.dropout",)),
    "torch.nn.modules.linear.Identity": Known("leaf"),
    "torch.nn.modules.container.Sequential": SEQUENCE,
    "bbkernels.nn.head.HeadReLU": RECTIFIER,
    "bbkernels.nn.head.HeadPool": Known("leaf", role=GLOBAL_POOL, functions=ADAPTIVE_POOLS),
    "bbkernels.nn.sequential.FusedSequential": Known("sequence"),
    "bbkernels.nn.sequential.BNReLUConv2d": SINGLE_RUN,
    "bbkernels.nn.sequential.Transition": SINGLE_RUN,
    "bbkernels.nn.dense.DenseBlock": DENSE_BLOCK,
    "bbkernels.nn.dense.SequentialDenseBlock": Known("block", concatenates=True),
    "bbkernels.nn.dense.DenseLayer": replace(OUR_LAYER, calls=BOTTLENECK),
    "bbkernels.nn.dense.PlainLayer": replace(OUR_LAYER, calls=BOTTLENECK[:3]),
    "bbkernels.graph.frozen.FrozenStandIn": FROZEN_NORM,
    "bbkernels.graph.blocks.BlockStandIn": Known("block"),
    "bbkernels.graph.blocks.LayerStandIn": Known("layer"),
    "torchvision.models.densenet._DenseBlock": replace(DENSE_BLOCK, becomes="DenseBlock"),
    "torchvision.models.densenet._DenseLayer": replace(
        LAYER, calls=BOTTLENECK, recompute="memory_efficient", methods=(*CHECKPOINTING_METHODS, "bn_function")
    ),
    "torchvision.models.densenet._Transition": TRANSITION,
    "torchvision.models.densenet.DenseNet": CLASSIFIER,
    "torchvision.models.vgg.VGG": CLASSIFIER,
    "torchvision.ops.misc.FrozenBatchNorm2d": FROZEN_NORM,
    "timm.layers.norm_act.BatchNormAct2d": replace(BATCH_NORM, kind="norm_act", rank=2),
    "timm.layers.norm_act.SyncBatchNormAct": replace(SYNC_NORM, kind="norm_act"),
    "timm.layers.norm_act.FrozenBatchNormAct2d": replace(FROZEN_NORM, kind="norm_act"),
    "timm.models.densenet.DenseNet": TIMM_CLASSIFIER,
    "timm.models.vgg.VGG": TIMM_CLASSIFIER,
    "timm.models.densenet.DenseBlock": replace(DENSE_BLOCK, becomes="DenseBlock"),
    "timm.models.densenet.DenseLayer": replace(
        LAYER,
        calls=("norm1", "conv1", "norm2", "conv2"),
        recompute="grad_checkpointing",
        methods=(*CHECKPOINTING_METHODS, "bottleneck_fn"),
    ),
    "timm.models.densenet.DenseTransition": TRANSITION,
    "monai.networks.nets.densenet._DenseBlock": Known("block", "SequentialDenseBlock", concatenates=True),
    "monai.networks.nets.densenet._DenseLayer": replace(LAYER, calls=("layers",), concatenates=True),
    "monai.networks.nets.densenet._Transition": TRANSITION,
    "torchxrayvision.models._DenseBlock": Known("block", "SequentialDenseBlock", concatenates=True),
    "torchxrayvision.models._DenseLayer": replace(LAYER, concatenates=True),
    "torchxrayvision.models._Transition": TRANSITION,
}
#: Tensor classes whose `__torch_function__` only wraps an operator's result.
WRAPPING_TENSORS = (
    "torch.Tensor",
    "monai.data.meta_tensor.MetaTensor",
    "torchvision.tv_tensors._tv_tensor.TVTensor",
)
UNKNOWN = Known("unknown")
#: The `__module__` of the classes that `accelerate` makes.
DERIVED_MODULE = "bbkernels.nn.derived"
#: The class attribute in which a container of ours names the class whose `forward` it stands for.
STANDS_FOR = "_stands_for"
#: What a call of an `nn.Sequential` runs, besides `forward`.
SEQUENTIAL_METHODS = ("__call__", private.CALL_IMPLEMENTATION, "__iter__")


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def changes_the_call(base: type) -> bool:
    """A `forward` counts only if the class was written with it. A patch may be undone, so `stock.py` judges that."""
    members = vars(base)
    has_forward = getattr(members.get("forward"), "__qualname__", None) == f"{base.__qualname__}.forward"
    return has_forward or any(name in members for name in SEQUENTIAL_METHODS)


@private.constant_when_compiled
def listed_as(kind: type) -> str:
    """For a class that is not in KNOWN, the name of one that computes the same, or else an empty string."""
    if kind.__module__ == DERIVED_MODULE:
        return qualified_name(kind.__bases__[0])
    # PyTorch's own subclasses are markers, which quantization and FSDP look up by their exact class.
    if not issubclass(kind, nn.Sequential) or kind.__module__.startswith("torch."):
        return ""
    added = [base for base in kind.__mro__ if base not in nn.Sequential.__mro__]
    return "" if any(map(changes_the_call, added)) else qualified_name(nn.Sequential)


def known(kind: type) -> Known:
    if kind.__module__.startswith("bbkernels.models."):
        return CLASSIFIER
    name = qualified_name(kind)
    return KNOWN[name] if name in KNOWN else KNOWN.get(listed_as(kind), UNKNOWN)


@private.constant_when_compiled
def layer_base(kind: type) -> str:
    """The name of the listed layer that a class is or derives from, or else an empty string."""
    names = [qualified_name(base) for base in kind.__mro__]
    return next((name for name in names if KNOWN.get(name, UNKNOWN).role != OTHER), "")
