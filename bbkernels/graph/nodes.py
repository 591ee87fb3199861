"""What Dynamo has noted on the nodes of its graph."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from .. import private
from ..nn.known import layer_base

CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def value_of(node: Node) -> Any:
    """The fake tensor or symbolic number that Dynamo computed for it, or None."""
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(value_of(node)) if isinstance(leaf, Tensor)]


def memory_of(nodes: Iterable[Node]) -> set[Hashable]:
    """A key for each storage that their values lie in. Views of one tensor have the same."""
    tensors = [tensor for node in nodes for tensor in tensors_of(node)]
    return {tensor.untyped_storage() if private.has_storage(tensor) else id(tensor) for tensor in tensors}


def is_on_a_stream(node: Node) -> bool:
    """Whether the program chose a stream for it. Dynamo notes that on the node, and adds none that switches."""
    return "stream" in node.meta.get("custom", {})


def function_name(node: Node) -> str:
    """Of the function or method that it calls, without an operator's overload."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name: str = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def module_name(node: Node) -> str:
    """The innermost module that was running, by its path from the compiled one."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    if not paths:
        return ""
    # Dynamo spells a path as the expression that reaches the module, such as L['self'].features._modules['0'].
    _, _, *words = re.findall(r"\w+", paths[-1].replace("getattr(", ""))
    return ".".join(word for word in words if word not in (private.CHILD_REGISTRY, private.COMPILED_CHILD))


def is_layer(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    of_pytorch = [base for base in kind.__mro__ if base.__module__.startswith("torch.nn.") and base not in CONTAINERS]
    return bool(of_pytorch or layer_base(kind))


def name_of(node: Node) -> str:
    """The layer of PyTorch's that made the call, or else the function after the module that called it."""
    kinds = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
    module = module_name(node)
    if module and is_layer(kinds[-1]):
        return module
    return f"{module}.{function_name(node)}()".lstrip(".")
