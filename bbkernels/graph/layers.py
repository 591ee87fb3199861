"""Turns nodes into stand-ins for PyTorch's modules, so that `nn/runs.py` matches them as it matches children."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols, is_concrete_int

from .. import private
from ..kernels.backend import Precision
from ..kernels.operands import pixels
from ..kernels.runtime.gpu import why_no_kernels
from ..nn.advice import LARGE_WEIGHT
from ..nn.known import CONV, OTHER
from ..nn.obstacles import MOST_PIXELS, lies_densely, why_promoted
from ..nn.reader import Reader
from ..nn.runs import layer_parts
from .channels import memory_format_of
from .forms import FORMS, Form
from .frozen import FrozenStandIn
from .nodes import function_name, is_on_a_stream, name_of, value_of

Module = TypeVar("Module", bound=nn.Module)
SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(eq=False)
class Layer:
    """A node that computes what `module` would. That has the node's settings, and fake tensors."""

    node: Node
    name: str
    module: nn.Module
    image: Node
    operands: dict[str, Node]  # the module's tensors, by their names
    role: str = OTHER
    reason: str | None = None  # why it cannot be fused
    increment: Node | None = None  # of a BN's counter, which is a node of its own
    updated: list[Node] = field(default_factory=list)  # the operands that it writes

    @property
    def in_place(self) -> bool:
        return bool(getattr(self.module, "inplace", False))

    @property
    def nodes(self) -> list[Node]:
        return [self.node] if self.increment is None else [self.increment, self.node]


class GraphReader(Reader):
    """Hooks and patches are no obstacle here: Dynamo has traced them, so they are in the graph."""

    def hooked(self, module: nn.Module) -> bool:
        return False

    def why_not_stock(self, module: nn.Module) -> str | None:
        return None

    def source(self, module: nn.Module, name: str) -> tuple[Any, str]:
        """So a chain's tensors are pairs of a stand-in and a name."""
        value = getattr(module, name)
        return {name: (module, name) if isinstance(value, Tensor) else value}, name


def stand_in(kind: type[Module], attributes: dict[str, Any]) -> Module:
    """Its constructor is not called, since that would make weights and draw random numbers."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


class NotConstant(Exception):
    """A setting is known only when the graph runs."""


def constant(argument: Any) -> Any:
    """An argument as a form takes it. Under dynamic shapes Dynamo makes a module's floats symbolic."""
    if isinstance(argument, list | tuple):
        return tuple(map(constant, argument))
    if not isinstance(argument, Node):
        return argument
    value = value_of(argument)
    if value is None or (isinstance(value, SYMBOLIC) and has_free_unbacked_symbols(value)):
        raise NotConstant
    if isinstance(value, Tensor):
        return argument
    if isinstance(value, torch.SymInt) and not is_concrete_int(value):
        raise NotConstant  # a guard on it would compile the graph again for every size
    return guard_scalar(value)


def outer_precision(graph: Graph, x: Tensor) -> Precision:
    """With the autocast that the graph is called under, unless it has autocast regions of its own."""
    switches = any("autocast" in function_name(node) for node in graph.nodes)
    return Precision(x.dtype) if switches else Precision.of(x)


def why_not_values(layer: Layer, rank: int | None) -> str | None:
    """What `nn/obstacles.py` checks on each call of a container. Here Dynamo's guards keep it true."""
    x, out = value_of(layer.image), value_of(layer.node)
    weights = list(map(value_of, layer.operands.values()))
    for tensor in (x, *weights):
        if not private.is_plain_fake(tensor):
            return f"{layer.name} takes a {type(tensor).__name__}, which needs to see PyTorch's own operators"
        if tensor.layout != torch.strided or (tensor is not x and not lies_densely(tensor)):
            return f"{layer.name} takes a tensor that is not dense"
    if x.dim() not in ((3, 4, 5) if rank is None else (rank + 2,)) or x.numel() == 0:
        return f"the input of {layer.name} is not a batch of images, or is empty"
    if is_on_a_stream(layer.node):
        return f"{layer.name} runs on a stream that is chosen inside the graph"
    if any(weight.device != x.device for weight in weights):
        return f"{layer.name} has a weight on another device than the input"
    if reason := why_no_kernels(x.device, out.dtype) or why_no_kernels(x.device, x.dtype):
        return reason
    if pixels(x.shape) > MOST_PIXELS:
        return "the batch has more than 2^30 pixels"
    if isinstance(layer.module, FrozenStandIn):
        if reason := why_promoted(weights, x, outer_precision(layer.node.graph, x)):
            return reason
    elif layer.role != CONV and out.dtype != x.dtype:
        return f"autocast computes {layer.name} in {out.dtype}"
    if memory_format_of(out) is None:
        return f"the output of {layer.name} is neither contiguous nor channels-last"
    return None


def increment_before(norm: Node) -> Node | None:
    """The `num_batches_tracked.add_(1)` with which a BN module begins."""
    node = norm.prev
    while function_name(node) == "item":  # reads a symbolic momentum or eps
        node = node.prev
    if node.target != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
        return None
    counter = value_of(node.all_input_nodes[0])
    fits = private.is_plain_fake(counter) and counter.shape == () and counter.dtype == torch.int64
    return node if fits and counter.device == value_of(norm).device else None


def layer_of(node: Node, form: Form) -> Layer:
    operands = {name: value for name, value in form.attributes.items() if isinstance(value, Node)}
    module = stand_in(form.kind, form.attributes | {name: value_of(operand) for name, operand in operands.items()})
    layer = Layer(node, name_of(node), module, form.image, operands)
    if module.training and "running_mean" in operands:
        layer.increment = increment_before(node)
        if layer.increment is not None:
            operands["num_batches_tracked"] = layer.increment.all_input_nodes[0]
        # The kernel counts in any case. Without such an operand, `FusedChain` gives it a counter to throw away.
        vars(module)["num_batches_tracked"] = torch.empty((), dtype=torch.int64, device="meta")
    if module.training:
        layer.updated = [operands[name] for name in RUNNING_STATISTICS if name in operands]
    (part,) = layer_parts([(layer.name, module)], GraphReader())
    layer.role = part.role
    if part.role == OTHER:
        layer.reason = LARGE_WEIGHT if "weight" in operands else f"no kernel takes {layer.name}"
    elif layer.updated and not (isinstance(module.momentum, int | float) and module.momentum >= 0):
        layer.reason = f"{layer.name} has a momentum that is negative, or no number"
    else:
        layer.reason = part.reason or why_not_values(layer, form.rank)
    return layer


def read_layers(graph: Graph) -> tuple[dict[Node, Layer], dict[Node, str]]:
    """The layers by their nodes, and the reason for each node that calls a layer's function but is none."""
    layers = {}
    unread = {}
    for node in graph.nodes:
        if not function_name(node) or node.target not in FORMS:
            continue
        if not isinstance(value_of(node), Tensor):
            unread[node] = f"{name_of(node)} returns more than an image"
            continue
        try:
            keywords = {name: constant(argument) for name, argument in node.kwargs.items()}
            layers[node] = layer_of(node, FORMS[node.target](*constant(node.args), **keywords))
        except NotConstant:
            unread[node] = f"{name_of(node)} has a size or a setting that is known only when the graph runs"
    return layers, unread
