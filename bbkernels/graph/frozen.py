"""Finds the arithmetic of a frozen BN, as torchvision and timm write it, and makes it one node."""

import operator
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from .nodes import function_name, value_of

PER_CHANNEL = (1, -1, 1, 1)


class FrozenStandIn(nn.Module):
    """`nn/known.py` lists it."""


def frozen_batch_norm(
    input: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor, eps: float
) -> Tensor:
    """It computes the layer wherever that is not fused."""
    scale = weight.reshape(PER_CHANNEL) * (running_var.reshape(PER_CHANNEL) + eps).rsqrt()
    shift = bias.reshape(PER_CHANNEL) - running_mean.reshape(PER_CHANNEL) * scale
    return input * scale + shift


#: A call is a target and its arguments. A string among those names an argument of `frozen_batch_norm`.
SCALE = (
    operator.mul,
    ("reshape", "weight", *PER_CHANNEL),
    ("rsqrt", (operator.add, ("reshape", "running_var", *PER_CHANNEL), "eps")),
)
SHIFT = (
    operator.sub,
    ("reshape", "bias", *PER_CHANNEL),
    (operator.mul, ("reshape", "running_mean", *PER_CHANNEL), SCALE),
)
FROZEN_NORM = (operator.add, (operator.mul, "input", SCALE), SHIFT)


def matches(pattern: Any, value: Any, arguments: dict[str, Any], calls: set[Node]) -> bool:
    """Fills in `arguments`, and adds the nodes that match to `calls`."""
    if isinstance(pattern, str):
        return bool(arguments.setdefault(pattern, value) == value)
    if not isinstance(pattern, tuple):
        return bool(pattern == value)
    target, *inner = pattern
    if not isinstance(value, Node) or value.target != target or value.kwargs or len(value.args) != len(inner):
        return False
    calls.add(value)
    return all(matches(each, argument, arguments, calls) for each, argument in zip(inner, value.args, strict=True))


def stand_together(last: Node, calls: set[Node]) -> list[Node]:
    """The calls, last first. Nothing, if anything else runs among them or takes a value of theirs."""
    found: list[Node] = []
    node = last
    while len(found) < len(calls):
        if node in calls and (node is last or calls.issuperset(node.users)):
            found.append(node)
        elif node.op != "get_attr" and function_name(node) != "item":  # which reads a symbolic eps
            return []
        node = node.prev
    return found


def has_vectors(arguments: dict[str, Any]) -> bool:
    """Whether it has a value for each channel of a batch of images. The arithmetic would broadcast other shapes."""
    x, *vectors = (arguments[name] for name in ("input", "weight", "bias", "running_mean", "running_var"))
    if not isinstance(x, Node) or not isinstance(image := value_of(x), Tensor) or image.dim() != 4:
        return False
    fixed = [value_of(vector) for vector in vectors]
    return all(vector.shape == image.shape[1:2] and not vector.requires_grad for vector in fixed)


def join_frozen_norms(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=operator.add):
        arguments: dict[str, Any] = {}
        calls: set[Node] = set()
        if not matches(FROZEN_NORM, node, arguments, calls) or not has_vectors(arguments):
            continue
        if found := stand_together(node, calls):
            with graph.inserting_after(node):
                joined = graph.call_function(frozen_batch_norm, kwargs=arguments)
            node.replace_all_uses_with(joined, propagate_meta=True)
            for call in found:
                graph.erase_node(call)
