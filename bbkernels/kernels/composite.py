"""Implementations that launch nothing themselves, and split a problem into simpler ones."""

from dataclasses import replace
from typing import Any

from .builder import Builder
from .chip import Chip
from .problems import ConvBackwardProblem, CorrectProblem, Problem, Spec, StackProblem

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
    builder.serve(CorrectProblem(conv.gradient, conv.correction, None, conv.gradient))
    return builder.serve(replace(conv, correction=None))


def unless_corrected(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[None]:
    return [] if problem.correction else NO_OPTIONS


def one_gradient_at_a_time(builder: Builder, conv: ConvBackwardProblem, _: None) -> Any:
    if of_weight := conv.of_weight():
        builder.serve(of_weight)
    of_input = conv.of_input()
    return builder.serve(of_input) if of_input else None
