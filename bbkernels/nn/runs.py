"""Finds the runs among a container's children, and says why one cannot be fused."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..kernels.geometry import HALVING, STEM_POOL, Border, Geometry
from .known import (
    AVERAGE_POOL,
    BLOCK,
    CONV,
    DROPOUT,
    GLOBAL_POOL,
    KNOWN,
    MAX_POOL,
    NORM,
    OTHER,
    PADDING,
    RELU,
    known,
    layer_base,
    qualified_name,
)
from .reader import MUTABLE, Children, Reader
from .settings import Form, Settings, with_border

#: Longest first. The letters are the roles. A padding layer counts as part of the convolution after it.
PATTERNS = ("NRCA", "CNRM", "NRC", "NRM", "NRG", "CNR", "CRM", "NR", "CN", "CR", "N", "C", "M", "A", "G", "B")
LONGEST_RUN = 5  # in layers, with a padding
LAYER_PATTERNS = ("NRCNRC", "NRC", "NRCNRCD", "NRCD")
#: Reordering a weight of this size on every call is a longer pass than any that fusing saves.
TOO_MANY_WEIGHTS = 2**24
LABELS = {
    CONV: "conv",
    NORM: "BN",
    RELU: "ReLU",
    MAX_POOL: "max pool",
    AVERAGE_POOL: "average pool",
    GLOBAL_POOL: "global pool",
    PADDING: "padding",
    BLOCK: "dense block",
}


@dataclass(frozen=True)
class Part:
    role: str
    name: str
    module: Any
    reason: str | None = None
    inner: bool = False  # called by the part before it
    rank: int | None = None  # the spatial axes that it takes; None for any number
    form: Form = None  # a convolution's includes the padding layer before it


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
        return roles_of(self.parts)

    @property
    def recognised(self) -> bool:
        return self.layers is not None or self.roles in PATTERNS or len(self.parts) > 1

    @property
    def description(self) -> str:
        return "-".join([LABELS.get(part.role) or type(part.module).__name__ for part in self.parts])


def roles_of(parts: list[Part]) -> str:
    return "".join([part.role for part in parts if part.role != PADDING])


def is_usual(part: Part) -> bool:
    """Whether it is a layer of a 2-D DenseNet or VGG."""
    if part.role == CONV:
        return part.rank == 2 and isinstance(part.form, Geometry) and part.form.is_usual
    if part.role == NORM:
        return part.rank == 2
    if part.role in (MAX_POOL, AVERAGE_POOL):
        return part.form == HALVING or (part.role == MAX_POOL and part.form == STEM_POOL)
    return part.rank in (2, None)


def is_depthwise(part: Part) -> bool:
    """PyTorch computes such a convolution in any layout, where for the others cuDNN would change the layout itself."""
    return isinstance(part.form, Geometry) and part.form.groups > 1 and part.module.weight.shape[1] == 1


def worth_fusing(runs: list[Run]) -> bool:
    """Of runs that follow one another. Fusing costs a change of layout at each end, which something has to repay."""
    parts = [part for run in runs for part in run.parts]
    roles, usual = roles_of(parts), roles_of([part for part in parts if is_usual(part)])
    repaying = roles_of([part for part in parts if not is_depthwise(part)])
    return BLOCK in roles or CONV in usual or (CONV in repaying and RELU in roles) or usual == roles


def why_not_plain(name: str, module: nn.Module, reader: Reader) -> str | None:
    if reader.hooked(module):
        return f"{name} has a hook"
    if method := reader.overridden(module):
        return f"{name} has its own {method}"
    return reader.why_not_stock(module)


def parts_of(name: str, module: nn.Module, reader: Reader) -> list[Part]:
    kind = reader.kind(module)
    if known(kind).kind == "block":
        # With a hook of its own a block is called as it is, and then fuses itself.
        return [Part(OTHER if why_not_plain(name, module, reader) else BLOCK, name, module)]
    if known(kind).kind == "norm_act":
        return norm_act_parts(layer_part(name, module, reader), reader)
    part = layer_part(name, module, reader)
    return [Part(OTHER, name, module) if part.role == DROPOUT else part]


def layer_part(name: str, module: nn.Module, reader: Reader) -> Part:
    kind = reader.kind(module)
    base = layer_base(kind)
    if not base:
        return Part(OTHER, name, module)
    entry = KNOWN[base]
    if entry.role == GLOBAL_POOL and reader.setting(module, "output_size") not in (1, (1,) * (entry.rank or 1)):
        return Part(OTHER, name, module)
    if base != qualified_name(kind):
        return Part(entry.role, name, module, f"{name} is a {kind.__name__}, not exactly a {base.rpartition('.')[2]}")
    form = why_not_plain(name, module, reader) or Settings(name, module, entry, reader).form()
    if isinstance(form, str):
        return Part(entry.role, name, module, form)
    weight = reader.tensor(module, "weight") if entry.role == CONV else None
    if weight is not None and weight.numel() >= TOO_MANY_WEIGHTS:
        return Part(OTHER, name, module)
    return Part(entry.role, name, module, None, False, entry.rank, form)


def norm_act_parts(norm: Part, reader: Reader) -> list[Part]:
    name, reason = norm.name, norm.reason
    activation = []
    for key, child in reader.children(norm.module):
        reason = reason or why_not_plain(f"{name}.{key}", child, reader)
        if key == "act" and reader.kind(child) is nn.ReLU:
            activation = [Part(RELU, f"{name}.{key}", child, inner=True)]
        elif reader.kind(child) is not nn.Identity:
            reason = reason or f"{name}.{key} is a {reader.kind(child).__name__}"
    return [replace(norm, reason=reason), *activation]


def with_paddings_joined(parts: list[Part]) -> list[Part]:
    """A convolution takes over the border of a padding layer before it. Any other padding layer is a stranger."""
    joined = list(parts)
    for i, part in enumerate(parts):
        if part.role != PADDING:
            continue
        conv = parts[i + 1] if i + 1 < len(parts) else part
        geometry, border = conv.form, part.form
        if (
            isinstance(geometry, Geometry)
            and isinstance(border, Border)
            and not geometry.border
            and conv.rank == part.rank
        ):
            joined[i + 1] = replace(conv, form=with_border(geometry, border))
        else:
            joined[i] = Part(OTHER, part.name, part.module)
    return joined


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
        elif known(reader.kind(child)).role == DROPOUT:
            parts.append(layer_part(name, child, reader))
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
    parts = with_paddings_joined(layer_parts(named(name, called), reader))
    if reason := why_not_plain(name, layer, reader) or first_reason(parts):
        return reason
    if roles_of(parts) not in LAYER_PATTERNS:
        return f"{name} is not BN-ReLU-conv, once or twice"
    for part in parts:
        if isinstance(part.form, Geometry) and (
            reader.tensor(part.module, "bias") is not None or max(part.form.window.stride) > 1
        ):
            return f"{part.name} has a bias or a stride"
    drops_channels = parts[-1].role == DROPOUT and parts[-1].rank is not None
    if drops_channels and parts[-1].rank != parts[-2].rank:
        return f"{parts[-1].name} is for images of another rank"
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
    return DenseLayerParts(parts, rate, drops_channels, recompute)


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


def stands_apart(part: Part) -> bool:
    """A padding or a convolution that is left to PyTorch was never part of the run before it."""
    return known(type(part.module)).role in (PADDING, CONV)


def match(parts: list[Part], reader: Reader) -> list[Run]:
    parts = with_paddings_joined(parts)
    runs = []
    end = 0
    while end < len(parts):
        start = end
        length = run_length(roles_of(parts[start : start + LONGEST_RUN]))
        while len(roles_of(parts[start:end])) < length:
            end += 1
        members = parts[start:end]
        first = members[0]
        if first.role == BLOCK:
            concatenates = known(reader.kind(first.module)).concatenates
            runs.append(block_run(first, reader.children(first.module), concatenates, reader))
            continue
        # A convolution or norm on its own has lost the rest of its run to whatever follows.
        suspects = members
        if roles_of(members) in ("C", "N", "CN") and end < len(parts):
            following = parts[end]
            if (
                following.role == OTHER
                and known(type(following.module)).kind in ("unknown", "leaf")
                and not stands_apart(following)
            ):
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
    if whole and not runs and any(part.role == OTHER and not stands_apart(part) for part in parts):
        return [Run(parts, first_reason(parts))]
    return runs + match(parts, reader)
