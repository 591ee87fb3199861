"""Recognises dense blocks by their concatenations.

A block is made of pieces: piece 0 is its input, and piece n is what its n-th layer adds. A prefix is a concatenation of
pieces 0 to n, in any order, and whether of the pieces themselves or of an earlier prefix.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .. import private
from ..nn.known import CONV, NORM
from ..nn.runs import LAYER_PATTERNS, dense_layer
from .channels import Order, is_consecutive, memory_format_of
from .effects import Effects, is_opaque
from .layers import GraphReader, Layer
from .nodes import is_on_a_stream, module_name, value_of

CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
LONGEST_LAYER = max(map(len, LAYER_PATTERNS)) + 2  # with a padding before each convolution


class BlockStandIn(nn.Module):
    """Its children are the layers. `nn/known.py` lists it."""


class LayerStandIn(nn.Module):
    """Its children are what it calls, in order. `nn/known.py` lists it."""


def joined_by(node: Node) -> list[Node]:
    """What it concatenates along the channels, or nothing if it does anything else."""
    if node.op != "call_function" or node.target not in CONCATENATIONS:
        return []
    arguments = dict(zip(("tensors", "dim"), node.args, strict=False)) | dict(node.kwargs)
    tensors, axis = arguments.get("tensors"), arguments.get("dim", arguments.get("axis", 0))
    out = value_of(node)
    if "out" in arguments or not isinstance(tensors, list | tuple) or not private.is_plain_fake(out):
        return []
    if has_free_unbacked_symbols(out) or is_on_a_stream(node):
        return []
    along_channels = isinstance(axis, int) and out.dim() > 2 and axis % out.dim() == 1
    return list(tensors) if along_channels and memory_format_of(out) is not None else []


@dataclass(eq=False)
class DenseBlock:
    image: Node
    #: If the image is a concatenation, what it joins. A growing list names those again, instead of the image.
    sources: list[Node]
    #: Of each prefix and each layer's result, its pieces in the program's order.
    pieces: dict[Node, tuple[int, ...]]
    widths: list[int]  # the channels of each piece
    paths: list[list[Layer]] = field(default_factory=list)  # what each of its layers calls
    module: nn.Module = field(default_factory=BlockStandIn)

    @property
    def layers(self) -> list[Layer]:
        return [layer for path in self.paths for layer in path]

    @property
    def concatenations(self) -> list[Node]:
        return [node for node in self.pieces if node is not self.image and node.target in CONCATENATIONS]

    @property
    def nodes(self) -> list[Node]:
        return [*self.concatenations, *(node for layer in self.layers for node in layer.nodes)]

    @property
    def name(self) -> str:
        """The module that holds all of its layers."""
        paths = [module_name(layer.node).split(".") for layer in self.layers]
        shared = []
        for words in zip(*paths, strict=False):
            if len(set(words)) > 1:
                break
            shared.append(words[0])
        return ".".join(shared)

    @property
    def exposed(self) -> list[Node]:
        """Its values that something outside it takes."""
        inside = set(self.nodes)
        return [node for node in self.pieces if node is not self.image and not inside.issuperset(node.users)]

    @property
    def node(self) -> Node | None:
        """Its result, if that is all of it that is taken."""
        exposed = self.exposed
        return exposed[0] if len(exposed) == 1 and len(self.pieces[exposed[0]]) == len(self.widths) else None

    def channels_of(self, node: Node) -> Order:
        """Where each channel of one of its values lies in the buffer."""
        starts = [sum(self.widths[:piece]) for piece in range(len(self.widths) + 1)]
        return tuple(channel for piece in self.pieces[node] for channel in range(starts[piece], starts[piece + 1]))


def pieces_of(joined: list[Node], pieces: Mapping[Node, tuple[int, ...]], sources: list[Node]) -> tuple[int, ...]:
    """Nothing, if any of `joined` is foreign to the block."""
    found: list[int] = []
    while joined:
        if sources and joined[: len(sources)] == sources:
            found.append(0)
            joined = joined[len(sources) :]
        elif joined[0] in pieces:
            found += pieces[joined[0]]
            joined = joined[1:]
        else:
            return ()
    return tuple(found)


class BlockFinder:
    def __init__(self, layers: Mapping[Node, Layer], effects: Effects) -> None:
        self._free = {node: layer for node, layer in layers.items() if not layer.reason}
        self._effects = effects
        self._taken: set[Node] = set()  # the concatenations of the blocks found so far

    def find(self) -> list[DenseBlock]:
        blocks = []
        for layer in list(self._free.values()):
            if layer.role == NORM and layer.node in self._free and (block := self._block_from(layer)):
                blocks.append(block)
                self._taken.update(block.concatenations)
        return blocks

    def _block_from(self, norm: Layer) -> DenseBlock | None:
        first = norm.image
        sources = joined_by(first)
        widths = [int(value_of(first).size(1))]
        # Where the pieces that a concatenation joins count as the block's input, they must stay as it found them.
        start = self._effects.position[first if sources else norm.nodes[0]]
        if len(sources) == 1 and first not in self._taken and self._is_certain(first, start):
            block = DenseBlock(sources[0], [], {sources[0]: (0,), first: (0,)}, widths)
        else:
            block = DenseBlock(first, sources, {first: (0,)}, widths)
        candidates = [norm]
        while any(self._grow(block, candidate, start) for candidate in candidates):
            prefixes = [node for node, pieces in block.pieces.items() if len(pieces) == len(block.widths)]
            candidates = [self._free[user] for prefix in prefixes for user in prefix.users if user in self._free]
        return block if block.paths else None

    def _paths_from(self, first: Layer, start: int) -> Iterator[list[Layer]]:
        """Ever longer rows of layers, of which each is all that takes the result of the one before."""
        path: list[Layer] = []
        layer: Layer | None = first
        while layer is not None and len(path) < LONGEST_LAYER and self._effects.can_move(layer, start):
            path = [*path, layer]
            yield path
            users = list(layer.node.users)
            layer = self._free.get(users[0]) if len(users) == 1 else None
            if layer is not None and layer.image is not path[-1].node:
                return

    def _is_certain(self, concatenation: Node, start: int) -> bool:
        """Whether it joins its inputs as they were made, and in the same modes."""
        effects = self._effects
        if effects.is_interrupted(start, effects.position[concatenation]) or effects.is_reshaped(concatenation):
            return False
        return all(effects.reads_unchanged(concatenation, node, start) for node in concatenation.all_input_nodes)

    def _prefixes_with(self, block: DenseBlock, new: Node, start: int) -> dict[Node, tuple[int, ...]]:
        """The concatenations of all the block so far and `new`."""
        pieces = block.pieces | {new: (len(block.widths),)}
        found = {user: pieces_of(joined_by(user), pieces, block.sources) for user in new.users}
        whole = list(range(len(block.widths) + 1))
        return {
            node: order
            for node, order in found.items()
            if sorted(order) == whole and node not in self._taken and self._is_certain(node, start)
        }

    def _grow(self, block: DenseBlock, first: Layer, start: int) -> bool:
        """Adds the dense layer that begins with `first`, if there is one."""
        for path in self._paths_from(first, start):
            new = path[-1].node
            prefixes = self._prefixes_with(block, new, start)
            if not prefixes or value_of(new).shape[2:] != value_of(block.image).shape[2:]:
                continue
            module = LayerStandIn()
            for number, layer in enumerate(path):
                module.add_module(str(number), layer.module)
            if isinstance(dense_layer("", module, False, GraphReader()), str):
                continue
            # A hook on one of its values would miss the gradient that stays inside the block.
            inner = [new, *(node for node in block.pieces if node is not block.image)]
            if any(is_opaque(user) for node in inner for user in node.users):
                return False
            conv = next(layer for layer in path if layer.role == CONV)
            if conv.module.groups != 1 and not is_consecutive(block.pieces[first.image]):
                continue  # a weight cannot be reordered across its groups
            block.module.add_module(str(len(block.paths)), module)
            block.pieces |= {new: (len(block.widths),)} | prefixes
            block.widths.append(int(value_of(new).size(1)))
            block.paths.append(path)
            for layer in path:
                del self._free[layer.node]
            return True
        return False
