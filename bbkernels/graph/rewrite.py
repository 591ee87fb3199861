"""Replaces each chain of a graph with one node, and notes why any other convolution stays."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from .. import private
from ..nn.advice import LARGE_WEIGHT, NO_RELU
from ..nn.chain import Chain
from ..nn.known import CONV, NORM
from ..nn.survey import CONVOLUTIONS
from ..nn.taps import TappedRun
from .blocks import DenseBlock
from .channels import Order, inverse, is_consecutive, memory_format_of
from .effects import Effects, is_opaque, why_not_graph
from .frozen import join_frozen_norms
from .fused import FusedChain, Result, run_as_operators
from .layers import Layer, read_layers
from .nodes import function_name, value_of
from .sequences import Member, find_chains, layers_in
from .tidy import tidy


@dataclass
class Rewriting:
    """What became of a graph."""

    chains: dict[Node, FusedChain] = field(default_factory=dict)
    #: Why each node that convolves is left to Inductor.
    reasons: dict[Node, str] = field(default_factory=dict)
    #: Those of them that strict mode refuses, and that auto mode warns of.
    refused: list[Node] = field(default_factory=list)

    def refuse(self, node: Node, reason: str) -> None:
        self.reasons[node] = reason
        if reason != LARGE_WEIGHT:
            self.refused.append(node)


def order_of(block: DenseBlock, node: Node) -> Order | None:
    """Where each channel of a prefix lies in the buffer, or None if each is in its place."""
    return None if is_consecutive(block.pieces[node]) else block.channels_of(node)


def input_orders(members: Sequence[Member]) -> tuple[dict[Layer, Order | None], dict[Node | None, Order | None]]:
    """Of each layer's input, and of each member's result. An order lasts from a block to the next convolution."""
    inputs: dict[Layer, Order | None] = {}
    results: dict[Node | None, Order | None] = {}

    def follow(layers: Sequence[Layer], order: Order | None) -> Order | None:
        for layer in layers:
            inputs[layer] = order
            order = None if layer.role == CONV else order
        return order

    order = None
    for member in members:
        if isinstance(member, Layer):
            order = follow([member], order)
        else:
            for path in member.paths:
                follow(path, order_of(member, path[0].image))
            order = None if member.node is None else order_of(member, member.node)
        results[member.node] = order
    return inputs, results


def traceable(chain: FusedChain) -> Callable[..., list[Tensor]]:
    """FX wants a function, with a name."""

    def fused_chain(x: Tensor, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        return chain.compute(run_as_operators, x, tensors)

    return fused_chain


class Rewriter:
    def __init__(self, module: GraphModule, layers: Mapping[Node, Layer], rewriting: Rewriting) -> None:
        self._graph = module.graph
        self._layers = layers
        self._effects = Effects(module.graph, layers)
        self._rewriting = rewriting
        self._replacements: dict[Node, Node] = {}
        #: Of a chain's result, the same values as they lie, which the next chain can read without a conversion.
        self._as_they_lie: dict[Node, Node] = {}
        self._obsolete: list[Node] = []

    def run(self) -> None:
        found = find_chains(self._layers, self._effects)
        fused_layers = {layer for _, members in found for layer in layers_in(members)}
        for layer in self._layers.values():
            if layer.role == CONV and not layer.reason and layer not in fused_layers:
                self._rewriting.reasons[layer.node] = NO_RELU
        self._effects.forget_writes([layer for layer in fused_layers if layer.in_place])
        # The old nodes stay until the end, since the effects and the members speak of them.
        plans = [(members, *self._plan(chain, members)) for chain, members in found]
        for members, fused, operands, values in sorted(plans, key=lambda plan: self._first(plan[0])[0]):
            self._insert(members, fused, operands, values)
        for old, new in self._replacements.items():
            old.replace_all_uses_with(new)
        for node in sorted(self._obsolete, key=self._effects.position.__getitem__, reverse=True):
            self._graph.erase_node(node)

    def _first(self, members: Sequence[Member]) -> tuple[int, Node]:
        return min((self._effects.position[node], node) for node in members[0].nodes)

    def _result(self, node: Node, output: int, channels: Order | None, shares_memory: bool) -> Result:
        image = value_of(node)
        memory_format = memory_format_of(image)
        assert memory_format is not None
        copied = shares_memory or self._effects.is_written_later(node)
        return Result(output, channels, image.dtype, memory_format, copied)

    def _plan(self, chain: Chain, members: list[Member]) -> tuple[FusedChain, list[Node | None], list[Node]]:
        """The function, the node that gives each slot, and the node for which each result stands."""
        by_module: dict[nn.Module, Any] = {member.module: member for member in [*members, *layers_in(members)]}
        inputs, outputs = input_orders(members)
        operands = []
        orders = {}
        sources: list[Any] = chain.tensors()
        for slot, (module, name) in enumerate(sources):
            layer = by_module[module]
            operands.append(layer.operands.get(name))
            by_input_channel = name != "num_batches_tracked" if layer.role == NORM else name == "weight"
            if by_input_channel and (order := inputs[layer]):
                orders[slot] = inverse(order)

        tapped = [by_module[run.parts[-1].module].node for run in chain.runs[:-1] if isinstance(run, TappedRun)]
        last = members[-1]
        whole = tapped if last.node is None else [*tapped, last.node]
        results = {node: self._result(node, output, outputs[node], False) for output, node in enumerate(whole)}
        if isinstance(last, DenseBlock) and last.node is None:
            results |= {node: self._result(node, -1, last.channels_of(node), True) for node in last.exposed}
        copies_input = self._effects.is_written(members[0].image, self._first(members)[0])
        return FusedChain(chain, list(results.values()), orders, copies_input), operands, list(results)

    def _insert(
        self, members: list[Member], fused: FusedChain, operands: list[Node | None], values: list[Node]
    ) -> None:
        first = self._first(members)[1]
        for operand in operands:
            if operand is not None and operand.op == "get_attr" and operand > first:
                first.prepend(operand)
        image = members[0].image
        with self._graph.inserting_before(first):
            call = self._graph.call_function(traceable(fused), (self._as_they_lie.get(image, image), operands))
            self._rewriting.chains[call] = fused
            for number, old in enumerate(values):
                self._replacements[old] = self._graph.call_function(operator.getitem, (call, number))
                self._replacements[old].meta = dict(old.meta)
            last = members[-1].node
            if last is not None and self._can_skip_conversion(last, fused.results[-1]):
                self._as_they_lie[last] = self._graph.call_function(operator.getitem, (call, len(values)))
        self._obsolete += [node for member in members for node in member.nodes]

    def _can_skip_conversion(self, node: Node, result: Result) -> bool:
        """Not if the program changes the value, or may hook it."""
        return result.channels is None and not result.copied and not any(map(is_opaque, node.users))


def convolves(node: Node) -> bool:
    return function_name(node) in CONVOLUTIONS


def why_inside(node: Node) -> str:
    return f"it is inside {function_name(node)}, which is compiled as a whole"


def rewrite(module: GraphModule, inputs: Sequence[Any]) -> Rewriting:
    """Changes the graph in place."""
    rewriting = Rewriting()
    graph = module.graph
    if reason := private.WHY_UNSUPPORTED or why_not_graph(graph, inputs):
        for node in filter(convolves, graph.nodes):
            rewriting.refuse(node, reason)
        return rewriting
    join_frozen_norms(graph)
    layers, unread = read_layers(graph)
    tidy(graph, layers)
    for node in graph.nodes:
        if convolves(node) and (reason := layers[node].reason if node in layers else unread.get(node)):
            rewriting.refuse(node, reason)
        elif convolves(node) and node not in layers:
            rewriting.reasons[node] = f"it is a call of {function_name(node)}, which the backend does not fuse"
        elif convolutions_within(module, node):
            rewriting.refuse(node, why_inside(node))
    Rewriter(module, layers, rewriting).run()
    graph.lint()
    module.recompile()
    return rewriting


def convolutions_within(module: GraphModule, node: Node) -> list[Node]:
    """Those of a graph that it takes, as a checkpoint does. Of several, such as a forward and a backward, the first."""
    for taken in node.all_input_nodes:
        inner = getattr(module, str(taken.target), None) if taken.op == "get_attr" else None
        if isinstance(inner, GraphModule):
            found = list(filter(convolves, inner.graph.nodes))
            found += [deeper for each in inner.graph.nodes for deeper in convolutions_within(inner, each)]
            if found:
                return found
    return []
