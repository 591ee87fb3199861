"""What one call of a backward pass is given and asked for, which may be less than its op was built for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import private


class Demand(NamedTuple):
    unused: tuple[int, ...] = ()  # the outputs that have no gradient, by their numbers in `Outline.outputs`
    unasked: tuple[Any, ...] = ()  # the inputs that require a gradient but are to get none: "x", or slots


EVERYTHING = Demand()


def unasked_inputs(ctx: Any, names: Sequence[Any]) -> tuple[Any, ...]:
    """Those that the running `autograd.grad` or `backward(inputs=...)` has no use for. `names` begins with x.

    `ctx.needs_input_grad` cannot tell, since it is fixed in the forward pass.
    """
    if private.backward_reaches_every_leaf():
        return ()
    nodes = [(name, node) for name, (node, _) in zip(names, ctx.next_functions, strict=True) if node is not None]
    weights = [node for name, node in nodes if name != "x"]
    # A yes is slow to get for a weight, so the first and the last speak for all when both say yes.
    if weights and private.engine_needs(weights[0]) and private.engine_needs(weights[-1]):
        nodes = [(name, node) for name, node in nodes if name == "x"]
    return tuple(name for name, node in nodes if not private.engine_needs(node))
