"""Finds the runs among a container's children, and says why one cannot be fused."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .known import (
    AVERAGE_POOL,
    BLOCK,
    CONV,
    DROPOUT,
    GLOBAL_POOL,
    LEAF_ROLES,
    MAX_POOL,
    NORM,
    OTHER,
    RELU,
    known,
)
from .reader import MUTABLE, Children, Reader
from .stock import why_not_stock

#: Longest first. The letters are the roles.
PATTERNS = ("NRCA", "CNRM", "NRC", "NRM", "NRG", "CNR", "CRM", "NR", "CN", "CR", "N", "C", "M", "A", "G", "B")
LAYER_PATTERNS = ("NRCNRC", "NRC", "NRCNRCD", "NRCD")
#: Kernel size, stride and padding.
CONV_SHAPES = ((1, 1, 0), (3, 1, 1), (7, 2, 3))
POOL_SHAPES = {MAX_POOL: ((2, 2, 0), (3, 2, 1)), AVERAGE_POOL: ((2, 2, 0),)}
LABELS = {
    CONV: "conv",
    NORM: "BN",
    RELU: "ReLU",
    MAX_POOL: "max pool",
    AVERAGE_POOL: "average pool",
    GLOBAL_POOL: "global pool",
    BLOCK: "dense block",
}


@dataclass(frozen=True)
class Part:
    role: str
    name: str
    module: Any
    reason: str | None = None
    inner: bool = False  # called by the part before it


@dataclass(frozen=True)
class DenseLayerParts:
    parts: list[Part]
    dropout: float
    drops_channels: bool
    recompute: bool


@dataclass(frozen=True)
class Run:
    """Children that are fused together or not at all. One that we do not know is a run by itself."""

    parts: list[Part]
    reason: str | None
    layers: list[DenseLayerParts] | None = None

    @property
    def roles(self) -> str:
        return "".join([part.role for part in self.parts])

    @property
    def recognised(self) -> bool:
        return self.layers is not None or self.roles in PATTERNS or len(self.parts) > 1

    @property
    def description(self) -> str:
        return "-".join([LABELS.get(part.role) or type(part.module).__name__ for part in self.parts])


def square(value: Any) -> Any:
    """3 for 3 or (3, 3); anything else as it is."""
    return value[0] if isinstance(value, tuple) and len(value) in (1, 2) and value[0] == value[-1] else value


def geometry(module: nn.Module, reader: Reader) -> tuple[Any, ...]:
    size, stride, padding = [square(reader.setting(module, name)) for name in ("kernel_size", "stride", "padding")]
    if isinstance(padding, str) and isinstance(size, int):
        padding = size // 2 if padding == "same" else 0
    return size, stride, padding


def why_not_plain(name: str, module: nn.Module, reader: Reader) -> str | None:
    if reader.hooked(module):
        return f"{name} has a hook"
    if method := reader.overridden(module):
        return f"{name} has its own {method}"
    return why_not_stock(type(module))


def why_not_configured(role: str, name: str, module: nn.Module, reader: Reader) -> str | None:
    usual: dict[str, Any] = {}
    if role == CONV:
        usual = {"dilation": 1, "groups": 1, "padding_mode": "zeros"}
    elif role == MAX_POOL:
        usual = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    elif role == AVERAGE_POOL:
        usual = {"ceil_mode": False, "divisor_override": None}
    elif role == NORM:
        mean, variance, counter = [
            reader.tensor(module, key) is not None for key in ("running_mean", "running_var", "num_batches_tracked")
        ]
        if mean != variance or (mean and not counter and reader.get(module, "training")):
            return f"{name} has only some of its running statistics"
        if type(reader.setting(module, "eps")) not in (int, float):
            return f"{name} has an eps that is not a number"
    for key, value in usual.items():
        if square(reader.setting(module, key)) != value:
            return f"{name} has {key}={reader.setting(module, key)!r}"
    shapes = CONV_SHAPES if role == CONV else POOL_SHAPES.get(role)
    if shapes and geometry(module, reader) not in shapes:
        return f"{name} has size, stride and padding {geometry(module, reader)}; the kernels take one of {shapes}"
    return None


def parts_of(name: str, module: nn.Module, reader: Reader) -> list[Part]:
    kind = reader.kind(module)
    if known(kind).kind == "block":
        # With a hook of its own a block is called as it is, and then fuses itself.
        return [Part(OTHER if why_not_plain(name, module, reader) else BLOCK, name, module)]
    if known(kind).kind == "norm_act":
        return norm_act_parts(name, module, reader)
    for base, role in LEAF_ROLES.items():
        if issubclass(kind, base) and (role != GLOBAL_POOL or square(reader.setting(module, "output_size")) == 1):
            reason = None if kind is base else f"{name} is a {kind.__name__}, not exactly a {base.__name__}"
            reason = reason or why_not_plain(name, module, reader) or why_not_configured(role, name, module, reader)
            return [Part(role, name, module, reason)]
    return [Part(OTHER, name, module)]


def norm_act_parts(name: str, module: nn.Module, reader: Reader) -> list[Part]:
    reason = why_not_plain(name, module, reader) or why_not_configured(NORM, name, module, reader)
    activation = []
    for key, child in reader.children(module):
        reason = reason or why_not_plain(f"{name}.{key}", child, reader)
        if key == "act" and reader.kind(child) is nn.ReLU:
            activation = [Part(RELU, f"{name}.{key}", child, inner=True)]
        elif reader.kind(child) is not nn.Identity:
            reason = reason or f"{name}.{key} is a {reader.kind(child).__name__}"
    return [Part(NORM, name, module, reason), *activation]


def named(prefix: str, children: Children) -> Children:
    return [(f"{prefix}.{name}" if prefix else name, child) for name, child in children]


def first_reason(parts: list[Part]) -> str | None:
    for part in parts:
        if part.reason:
            return part.reason
    for part in parts:
        if part.role == OTHER:
            return f"{part.name} is a {type(part.module).__name__}"
    return None


def layer_parts(children: Children, reader: Reader) -> list[Part]:
    parts = []
    for name, child in children:
        if known(reader.kind(child)).kind == "sequence" and not why_not_plain(name, child, reader):
            parts += layer_parts(named(name, reader.children(child)), reader)
        elif reader.kind(child) in (nn.Dropout, nn.Dropout2d):
            parts.append(Part(DROPOUT, name, child, why_not_plain(name, child, reader)))
        else:
            parts += parts_of(name, child, reader)
    return parts


def dense_layer(name: str, layer: nn.Module, concatenates: bool, reader: Reader) -> DenseLayerParts | str:
    """The layer's parts, or why it cannot be fused."""
    entry = known(reader.kind(layer))
    if entry.kind != "layer" or entry.concatenates != concatenates:
        return f"{name} is a {reader.kind(layer).__name__}, whose forward bbkernels does not know"
    children = dict(reader.children(layer))
    if not all(key in children for key in entry.calls):
        return f"{name} lacks one of {', '.join(entry.calls)}"
    called = [(key, children[key]) for key in entry.calls or children]
    parts = layer_parts(named(name, called), reader)
    if reason := why_not_plain(name, layer, reader) or first_reason(parts):
        return reason
    if "".join([part.role for part in parts]) not in LAYER_PATTERNS:
        return f"{name} is not BN-ReLU-conv, once or twice"
    for part in parts:
        if part.role == CONV and (
            reader.tensor(part.module, "bias") is not None or geometry(part.module, reader)[1] != 1
        ):
            return f"{part.name} has a bias or a stride"
    if parts[-1].role == DROPOUT:
        dropper = parts.pop().module
        rate = reader.setting(dropper, "p") or 0.0
    else:
        dropper = layer
        rate = reader.setting(layer, "drop_rate") or 0.0
    if rate == MUTABLE or not 0 <= rate <= 1:
        return f"{name} has a dropout rate of {rate}"
    recompute = entry.recompute is not None and bool(reader.get(layer, entry.recompute))
    rate = rate if rate and reader.get(dropper, "training") else 0.0
    return DenseLayerParts(parts, rate, type(dropper) is nn.Dropout2d, recompute)


def block_run(block: Part, children: Children, concatenates: bool, reader: Reader) -> Run:
    layers = []
    for name, child in named(block.name, children):
        layer = dense_layer(name, child, concatenates, reader)
        if isinstance(layer, str):
            return Run([block], layer, [])
        layers.append(layer)
    return Run([block], None, layers)


def run_length(roles: str) -> int:
    """Of the longest pattern with which `roles` begins. A part that begins none is a run by itself."""
    for pattern in PATTERNS:
        if roles.startswith(pattern):
            return len(pattern)
    return 1


def match(parts: list[Part], reader: Reader) -> list[Run]:
    roles = "".join([part.role for part in parts])
    runs = []
    end = 0
    while end < len(parts):
        start = end
        end += run_length(roles[start:])
        members = parts[start:end]
        first = members[0]
        if first.role == BLOCK:
            concatenates = known(reader.kind(first.module)).concatenates
            runs.append(block_run(first, reader.children(first.module), concatenates, reader))
            continue
        # A convolution or norm on its own has lost the rest of its run to whatever follows.
        suspects = members
        if roles[start:end] in ("C", "N", "CN") and end < len(parts):
            following = parts[end]
            if following.role == OTHER and known(type(following.module)).kind in ("unknown", "leaf"):
                suspects = [*members, following]
        reason = first_reason(suspects)
        runs.append(Run(members, None if first.role == OTHER else reason))
    return runs


def find_runs(children: Children, whole: bool, reader: Reader) -> list[Run]:
    """The runs of a sequence, those of sequences inside it included.

    With `whole`, the children are meant to be one run, so a stranger among them spoils it.
    """
    runs: list[Run] = []
    parts: list[Part] = []
    for name, child in children:
        kind = known(reader.kind(child)).kind
        if kind in ("sequence", "single_run") and not why_not_plain(name, child, reader):
            runs += match(parts, reader) + find_runs(named(name, reader.children(child)), kind == "single_run", reader)
            parts = []
        else:
            parts += parts_of(name, child, reader)
    if whole and not runs and any(part.role == OTHER for part in parts):
        return [Run(parts, first_reason(parts))]
    return runs + match(parts, reader)
