"""What each node of a graph reads, writes or switches, and so whether a layer may be computed earlier."""

import bisect
import inspect
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import private
from .layers import Layer
from .nodes import function_name, memory_of, tensors_of, value_of

#: Their public functions do nothing but compute, and say by their names and arguments when that is in place.
TRUSTED_PACKAGES = ("torch", operator.add.__module__, "math", "builtins")
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
ASSIGNMENTS = ("setitem", *(f"i{name}" for name in ARITHMETIC))
#: Functions with one of these in their name may write any argument but the first.
QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
#: After one of these, the value that Dynamo noted for the tensor no longer has the shape that it had before.
RESHAPERS = (
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "resize_",
    "resize_as_",
)
NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def is_opaque(node: Node) -> bool:
    """Whether it may do anything: switch autocast or gradients, hook a tensor, or run code that we cannot see."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    name = function_name(node)
    if node.op == "call_module" or private.is_higher_order(node.target):
        return True
    if node.op == "call_function":
        package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
        if package not in TRUSTED_PACKAGES or name.startswith("_"):
            return True
    computes = tensors_of(node) or isinstance(value_of(node), NUMBERS)
    return not computes and name.strip("_") != "setitem"


def asks_for_in_place(node: Node) -> bool:
    name = function_name(node)
    if name.strip("_") in ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
        return True
    if inspect.isfunction(node.target):
        by_position = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
        return bool((by_position | dict(node.kwargs)).get("inplace"))
    return bool(node.kwargs.get("inplace"))


def written_by(node: Node) -> list[Node]:
    """The arguments that it may write, if it is no layer."""
    if is_opaque(node) or private.is_mutating_operator(node.target):
        return node.all_input_nodes
    written = nodes_in(node.kwargs.get("out"))
    if asks_for_in_place(node):
        written += nodes_in(node.args[:1] or node.kwargs)
    if any(word in function_name(node) for word in QUIET_WRITERS):
        written += nodes_in((node.args[1:], node.kwargs))
    return written


def why_not_graph(graph: Graph, inputs: Sequence[Any]) -> str | None:
    """Why no layer of it can be fused."""
    for value in inputs:
        # Dynamo notes a plain tensor for most subclasses, which then spread through the graph as it runs.
        if isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter) and not private.is_plain_fake(value):
            return f"the graph takes a {type(value).__name__}, which needs to see PyTorch's own operators"
    names = set(map(function_name, graph.nodes))
    if private.is_transforming() or not names.isdisjoint(private.TRANSFORM_ENTRIES):
        return "torch.func and forward-mode AD need PyTorch's own operators"
    if any(node.target in (torch.autograd.grad, torch.autograd.backward, "backward") for node in graph.nodes):
        return "the graph takes gradients itself, which needs PyTorch's own operators"
    if "set_" in names:
        return "the graph gives a tensor other memory, by set_ or by assigning to .data"
    return None


class Effects:
    """Of the graph as it is when this is made. Time is a node's position in it."""

    def __init__(self, graph: Graph, layers: Mapping[Node, Layer]) -> None:
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self._end = len(self.position)
        self._opaque: list[int] = []
        self._reads: dict[Hashable, list[int]] = defaultdict(list)
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._holders: dict[Hashable, list[Node]] = defaultdict(list)
        self._reshaped: set[Hashable] = set()
        for node, position in self.position.items():
            if layer := layers.get(node):
                written = [layer.image] if layer.in_place else layer.updated
            else:
                written = written_by(node)
                if is_opaque(node):
                    self._opaque.append(position)
            for memory in memory_of(node.all_input_nodes):
                self._reads[memory].append(position)
            for memory in memory_of(written):
                self._writes[memory].append(position)
            for memory in memory_of([node]):
                self._holders[memory].append(node)
            if function_name(node) in RESHAPERS:
                self._reshaped |= memory_of([node])

    def forget_writes(self, layers: list[Layer]) -> None:
        """Of layers that worked in place, and are now fused."""
        for layer in layers:
            for memory in memory_of([layer.image]):
                self._writes[memory].remove(self.position[layer.node])

    def is_reshaped(self, node: Node) -> bool:
        return not self._reshaped.isdisjoint(memory_of([node]))

    def is_written(self, value: Node, start: int, stop: int | None = None) -> bool:
        """Whether a node from `start` up to `stop`, or to the end, may write its memory."""
        stop = self._end if stop is None else stop
        return any(any_within(self._writes[memory], start, stop) for memory in memory_of([value]))

    def is_written_later(self, value: Node) -> bool:
        return self.is_written(value, self.position[value] + 1)

    def is_interrupted(self, start: int, stop: int) -> bool:
        return any_within(self._opaque, start, stop)

    def reads_unchanged(self, reader: Node, value: Node, start: int) -> bool:
        """Whether `reader` finds `value` as it was at `start`, or as it was made if that is later."""
        return not self.is_written(value, max(start, self.position[value] + 1), self.position[reader])

    def is_seen_after(self, layer: Layer) -> bool:
        """Whether what a layer writes in place can be read later, other than through the layer's own result."""
        now = self.position[layer.node]
        holders = [holder for memory in memory_of([layer.image]) for holder in self._holders[memory]]
        earlier = [holder for holder in holders if self.position[holder] < now]
        return any(self.position[user] > now for holder in earlier for user in holder.users)

    def can_move(self, layer: Layer, start: int) -> bool:
        """Whether the layer gives the same results, and leaves the same state, when it is computed at `start`."""
        stop = self.position[layer.nodes[0]]
        if self.is_interrupted(start, stop) or not self.reads_unchanged(layer.node, layer.image, start):
            return False
        for operand in layer.operands.values():
            is_there = operand.op in ("placeholder", "get_attr") or self.position[operand] < start
            if not is_there or self.is_written(operand, start, stop):
                return False
        return not any(any_within(self._reads[memory], start, stop) for memory in memory_of(layer.updated))


def any_within(positions: list[int], start: int, stop: int) -> bool:
    """`positions` are in order."""
    return bisect.bisect_left(positions, start) < bisect.bisect_left(positions, stop)
