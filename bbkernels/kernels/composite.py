"""Implementations that launch nothing themselves, and split a problem into simpler ones."""

from dataclasses import replace
from typing import Any

from .builder import Builder
from .chip import Chip
from .problems import ConvBackwardProblem, CorrectProblem, FinishProblem, GroupProblem, StackProblem
from .specs import Problem, Spec

#: The configurations of an implementation that takes a problem, and has nothing to choose.
NO_OPTIONS = [None]


def always(problem: Problem, chip: Chip) -> list[None]:
    return NO_OPTIONS


def layer_by_layer(builder: Builder, stack: StackProblem, _: None) -> bool:
    """Leaves the stack unfused, to `Primitives.conv_stack`."""
    return False


def if_corrected(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[None]:
    return NO_OPTIONS if problem.correction else []


def correct_first(builder: Builder, conv: ConvBackwardProblem, _: None) -> Any:
    corrected = builder.image(conv.gradient.shape, conv.gradient.dtype)
    builder.serve(CorrectProblem(conv.gradient, conv.correction, None, corrected))
    return builder.serve(replace(conv, gradient=corrected, correction=None))


def one_conv_at_a_time(builder: Builder, group: GroupProblem, _: None) -> list[Any]:
    return [builder.serve(conv) for conv in group.convs]


def if_correcting(problem: FinishProblem[Spec], chip: Chip) -> list[None]:
    return NO_OPTIONS if problem.then else []


def finish_then_correct(builder: Builder, finish: FinishProblem, _: None) -> None:
    assert finish.then is not None
    builder.serve(replace(finish, then=None))
    builder.serve(finish.then)


def unless_corrected(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[None]:
    """An image's weight gradient can be corrected on the way in."""
    image_weight_only = problem.filter.reads_image and not problem.wants_input
    return NO_OPTIONS if image_weight_only or not problem.correction else []


def one_gradient_at_a_time(builder: Builder, conv: ConvBackwardProblem, _: None) -> Any:
    if of_weight := conv.of_weight():
        builder.serve(of_weight)
    of_input = conv.of_input()
    return builder.serve(of_input) if of_input else None
