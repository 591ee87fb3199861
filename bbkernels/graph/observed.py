"""Runs a rewritten graph node by node, so that `explain` and `tune` can follow it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node

from .. import private
from ..kernels.backend import Precision
from ..kernels.runtime.gpu import chip_of
from ..kernels.runtime.recording import Layout
from ..nn.advice import advice_for_run
from ..nn.chain import Chain
from ..nn.dispatch import Observer, ProgramCall
from ..nn.known import OTHER
from ..nn.runs import Part, Run
from ..nn.survey import Row, Survey
from ..ops import library
from ..ops.cache import facts_of
from ..ops.program import Signature
from .nodes import function_name, module_name, name_of, value_of
from .rewrite import Rewriting, convolutions_within, why_inside

CONTAINER_OP = torch.ops.bbkernels.chain.default


@dataclass(frozen=True)
class Place:
    """What a row says of a node."""

    name: str
    reason: str  # if it convolves on PyTorch's operators
    inner_flops: int = 0  # of the convolutions in the graphs that it takes


class GraphSurvey(Survey):
    """A survey under which Dynamo goes on compiling, and whose graphs run through `ObservedRun`."""

    supports_higher_order_operators = True
    _place: Place | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        if place.inner_flops:
            self._add(place, place.inner_flops)
        self._place = place
        try:
            yield
        finally:
            self._place = None

    def _add(self, place: Place, flops: int) -> None:
        advice = advice_for_run(place.reason)
        self.rows.append(Row(place.name, "conv", (), place.reason, advice, (place.name,), flops))

    def _note(self, flops: int, weight: Tensor) -> None:
        if self._place is None:
            super()._note(flops, weight)
        elif not self._place.inner_flops:
            self._add(self._place, flops)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.is_higher_order(operator):
            return operator(*args, **(kwargs or {}))
        return super().__torch_dispatch__(operator, types, args, kwargs)


@dataclass(frozen=True)
class ContainerRuns(Run):
    """Those of one op of our containers. Their modules are not in the graph."""

    @property
    def description(self) -> str:
        return "runs of a fused container"


def flops_when_compiled(convolution: Node) -> int:
    weight, out = value_of(convolution.all_input_nodes[1]), value_of(convolution)
    image = value_of(convolution.all_input_nodes[0]) if "transpose" in function_name(convolution) else out
    return 2 * math.prod(map(private.size_when_compiled, (*image.shape, *weight.shape[1:])))


def run_observed(observer: Observer, chain: Chain, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """As a container would, whose program an observer can look into."""
    signature = chain.signature_cache.compute(tensors)
    program = chain.programs.find(signature, facts_of(x), Precision.of(x), chip_of(x.device), torch.is_grad_enabled())
    call = ProgramCall(program, tensors, program.why_unprepared(), partial(program, x, tensors, chain.momenta()))
    return observer.serves(nn.Module(), chain.runs, call)


def observe_container(observer: Observer, name: str, x: Tensor, tensors: list[Tensor], text: str, draw: Any) -> Any:
    request = library.parse(text)
    described = request.signature_cache.describe(tensors)
    as_one_run = Signature(tuple(replace(step, run=0) for step in request.steps), described)
    program = library.find_program(request, as_one_run, Layout.of(x), x.device, fake=False)
    by_slot: Any = {slot: tensor for (slot, _), tensor in zip(described, tensors, strict=True)}
    call = ProgramCall(program, by_slot, program.why_unprepared(), partial(library.chain, x, tensors, text, draw))
    return observer.serves(nn.Module(), [ContainerRuns([Part(OTHER, name, None)], None)], call)


class ObservedRun:
    """It keeps a copy of the graph, since Inductor changes the one that it is given."""

    def __init__(self, module: GraphModule, rewriting: Rewriting) -> None:
        self.module = module
        self.graph = Graph()
        copies: dict[Node, Node] = {}
        self.graph.output(self.graph.graph_copy(module.graph, copies))
        self.chains = {copies[node]: fused for node, fused in rewriting.chains.items()}
        self.places = {}
        for node, copy in copies.items():
            reason = rewriting.reasons.get(node, why_inside(node))
            name = module_name(node) if node.target is CONTAINER_OP else name_of(node)
            self.places[copy] = Place(name, reason, sum(map(flops_when_compiled, convolutions_within(module, node))))
            copy.meta = {}

    def __call__(self, observer: Observer, inputs: Sequence[Any]) -> Any:
        return ObservedInterpreter(self, observer).run(*inputs)


class ObservedInterpreter(Interpreter):
    def __init__(self, observed: ObservedRun, observer: Observer) -> None:
        super().__init__(observed.module, graph=observed.graph)
        self.extra_traceback = False
        self._observed = observed
        self._observer = observer

    def run_node(self, node: Node) -> Any:
        place = self._observed.places.get(node)
        arguments: Any = self.fetch_args_kwargs_from_env(node)[0]
        if fused := self._observed.chains.get(node):
            return fused.compute(partial(run_observed, self._observer), *arguments)
        if place and node.target is CONTAINER_OP:
            return observe_container(self._observer, place.name, *arguments)
        if place and isinstance(self._observer, GraphSurvey):
            with self._observer.at(place):
                return super().run_node(node)
        return super().run_node(node)
