"""Several feature maps from one fused pass."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from .. import private
from . import dispatch
from .known import DROPOUT, OTHER, RELU, known
from .memo import Stage
from .reader import Children, Reader
from .runs import named
from .side_branches import SideBranches
from .stock import has_stock_forward, is_stock_method
from .taps import find_tapped_runs


def containers_of(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        parent = name.rpartition(".")[0]
        while parent:
            found.add(parent)
            parent = parent.rpartition(".")[0]
    return found


def never_writes_its_input(module: nn.Module) -> bool:
    if known(type(module)).role != OTHER:
        return known(type(module)).role not in (RELU, DROPOUT)
    kind = known(type(module)).kind
    if kind in ("sequence", "single_run"):
        first = next(module.children(), None)
        return first is not None and never_writes_its_input(first)
    return kind in ("block", "norm_act")


def ends_with_relu(module: nn.Module) -> bool:
    kind = known(type(module)).kind
    if kind in ("sequence", "single_run"):
        children = private.children_of(module)
        return len(children) > 0 and ends_with_relu(children[-1][1])
    return kind == "norm_act" or type(module) is nn.ReLU


def in_stages(stretches: dict[str, Children]) -> list[list[str]]:
    """The names of the maps, in groups. One goes on past a ReLU's map, unless the next layer could overwrite that."""
    stages: list[list[str]] = []
    before: Children = []
    for name, children in stretches.items():
        if before and children and ends_with_relu(before[-1][1]) and never_writes_its_input(children[0][1]):
            stages[-1].append(name)
        else:
            stages.append([name])
        before = children
    return stages


def joined(stretches: dict[str, Children], names: list[str]) -> Children:
    return [child for name in names for child in stretches[name]]


def in_order(prefix: str, module: nn.Module, opened: set[str]) -> Iterator[tuple[str, nn.Module | None]]:
    """The calls that `module` makes, and those inside the `opened` ones, whose ends None marks."""
    entry = known(type(module))
    if entry.kind not in ("sequence", "single_run", "classifier"):
        raise ValueError(
            f"FeatureExtractor cannot stop inside {prefix or 'the model'}, a {type(module).__name__}. "
            "Name whole children of an nn.Sequential, such as the model's `features`"
        )
    helpers_replaced = [name for name in entry.methods[1:] if not is_stock_method(type(module), name, name)]
    if Reader().overridden(module) or helpers_replaced or not has_stock_forward(type(module)):
        raise ValueError(
            f"FeatureExtractor cannot stop inside {prefix or 'the model'}, whose forward has been replaced"
        )
    registry = private.child_registry(module)
    children = [(name, registry[name]) for name in entry.calls] if entry.calls else list(registry.items())
    for name, child in named(prefix, children):
        if name in opened:
            yield from in_order(name, child, opened)
            yield name, None
        else:
            yield name, child


class FeatureExtractor(nn.Module):
    """Returns `{name: feature map}` for the named layers of `model`, and runs nothing after the last.

    The gradient of a later map with respect to an earlier one may be refused, since the layers between them are fused.

    Args:
        model: a sequence of layers, or a DenseNet or VGG of ours, torchvision's or timm's. It is shared, not copied, as
            `self.model`.
        names: the layers whose outputs to return, as `model.named_modules()` names them, down to the children of
            a sequence or a transition.
    """

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        super().__init__()
        self.model = model
        self.names = [names] if isinstance(names, str) else [str(name) for name in names]
        self.training = model.training
        reachable = [name for name, _ in in_order("", model, containers_of(self.names))]
        if not self.names or not set(self.names) <= set(reachable):
            unknown = [name for name in self.names if name not in reachable]
            raise ValueError(f"The model has no feature map named {unknown or 'at all'}; expected some of {reachable}")

    def _stretches(self) -> dict[str, Children]:
        """For each map in the order of the calls, the children that lead to it from the map before."""
        stretches: dict[str, Children] = {}
        children: Children = []
        wanted = {f"model.{name}": name for name in self.names}
        for path, child in in_order("model", self.model, containers_of(wanted)):
            if child is not None:
                children.append((path, child))
            if path in wanted:
                stretches[wanted[path]] = children
                children = []
        return stretches

    def _children_of(self, names: list[str]) -> Children:
        return joined(self._stretches(), names)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        call = dispatch.ContainerCall(self)
        maps = call.maps
        pending_format: torch.memory_format | None = None
        branches = SideBranches()
        stretches = self._stretches()
        for names in in_stages(stretches):
            children = joined(stretches, names)
            if children and not never_writes_its_input(children[0][1]) and any(x is kept for kept in maps.values()):
                x = x.clone()
            if dispatch.bypassed(x):
                for name in names:
                    for _, child in stretches[name]:
                        x = child(x)
                    maps[name] = x
            else:
                # Between stages the image stays channels-last, and only what is returned is converted.
                taps = {stretches[name][-1][0]: name for name in names[:-1]}
                stage = Stage(self, " ".join(names), partial(self._children_of, names), partial(find_tapped_runs, taps))
                x, pending_format = call.stage(stage, children, x, pending_format)
                for name in names[:-1]:
                    maps[name] = branches.guarded(maps[name])
                    if name in call.side_maps:
                        branches.add(name, maps[name])
                x = branches.guarded(x)
                maps[names[-1]] = dispatch.formatted(x, pending_format)
                if maps[names[-1]] is not x:
                    branches.add(names[-1], maps[names[-1]])
        return {name: maps[name] for name in self.names}
