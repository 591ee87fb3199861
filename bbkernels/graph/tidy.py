"""Makes a graph's edges say what its layers really read. It computes the same afterwards."""

from torch import Tensor
from torch.fx import Graph, Node

from ..nn.known import DROPOUT
from .blocks import joined_by
from .effects import Effects
from .layers import Layer
from .nodes import value_of

#: Methods that return the tensor itself when it already is as they ask.
CONVERSIONS = ("contiguous", "to", "type", "type_as", "float", "half", "bfloat16", "cuda", "cpu")


def redirect(users: list[Node], old: Node, new: Node, layers: dict[Node, Layer]) -> None:
    for user in users:
        user.replace_input_with(old, new)
        if layer := layers.get(user):
            layer.image = new if layer.image is old else layer.image
            layer.operands = {name: new if node is old else node for name, node in layer.operands.items()}


def input_of(node: Node) -> Node:
    image = node.args[0] if node.args else node.kwargs["input"]
    assert isinstance(image, Node)
    return image


def is_identity(node: Node, layer: Layer | None, effects: Effects) -> bool:
    is_off = layer is not None and layer.role == DROPOUT and not (layer.module.training and layer.module.p)
    if not is_off and not (node.op == "call_method" and node.target in CONVERSIONS):
        return False
    image = input_of(node)
    if isinstance(value_of(node), Tensor) and value_of(node) is value_of(image):
        return True
    # Dynamo may take such a dropout for a copy, and then the effects do not know that the two are one tensor.
    return is_off and not effects.is_written_later(node) and not effects.is_written(image, effects.position[node])


def drop_identities(graph: Graph, layers: dict[Node, Layer]) -> None:
    """A conversion that has nothing to do, or a dropout that is off, would part the layers around it."""
    effects = Effects(graph, layers)
    for node in [node for node in graph.nodes if is_identity(node, layers.get(node), effects)]:
        redirect(list(node.users), node, input_of(node), layers)
        graph.erase_node(node)
        layers.pop(node, None)


def follow_writes(graph: Graph, layers: dict[Node, Layer]) -> None:
    """After `x.relu_()`, whatever takes x takes the ReLU's result, which is the same tensor."""
    position = {node: position for position, node in enumerate(graph.nodes)}
    for node, layer in layers.items():
        if layer.in_place:
            later = [user for user in layer.image.users if position[user] > position[node]]
            redirect(later, layer.image, node, layers)


def refuse_uncertain(layers: dict[Node, Layer], effects: Effects) -> None:
    """A fused run writes no image, so it takes a layer that works in place only if nothing can tell."""
    for node, layer in layers.items():
        if any(map(effects.is_reshaped, [node, *node.all_input_nodes])):
            layer.reason = f"a tensor of {layer.name} has its shape or strides changed in place"
        elif layer.in_place and not layer.reason:
            maker = layers.get(layer.image)
            owns_it = maker is not None and maker.role != DROPOUT and not (maker.in_place and maker.reason)
            interrupted = effects.is_interrupted(effects.position[layer.image], effects.position[node])
            if not owns_it or interrupted or effects.is_seen_after(layer):
                layer.reason = f"{layer.name} writes a tensor that others may read"


def drop_unused(graph: Graph, layers: dict[Node, Layer]) -> None:
    """Inductor would skip the layers after the last feature map that is used, but it cannot look into a chain."""
    for node in reversed(graph.nodes):
        layer = layers.get(node)
        only_computes = layer is not None and not (layer.updated or layer.reason or layer.role == DROPOUT)
        if not node.users and (only_computes or joined_by(node)):
            graph.erase_node(node)
            layers.pop(node, None)


def tidy(graph: Graph, layers: dict[Node, Layer]) -> None:
    """Changes both arguments."""
    drop_identities(graph, layers)
    follow_writes(graph, layers)
    refuse_uncertain(layers, Effects(graph, layers))
    drop_unused(graph, layers)
