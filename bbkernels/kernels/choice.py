"""The candidates for a problem, and which one serves: the tuned one, or else the first by rule."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import composite, cudnn, schedule_options
from .builder import Builder
from .chip import Chip
from .hopper import bottleneck, dense_backward, dense_layer, halo_conv, stem
from .hopper import group_backward as hopper_group_backward
from .problems import (
    AverageProblem,
    ConvBackwardProblem,
    ConvProblem,
    CorrectProblem,
    FinishProblem,
    FoldBatchProblem,
    GroupingProblem,
    GroupProblem,
    ImageWeightGradientProblem,
    InputGradientProblem,
    MaxPoolProblem,
    PackImageProblem,
    PadProblem,
    StackProblem,
    StageProblem,
    UnpadProblem,
    UnpoolProblem,
    WeightGradientProblem,
)
from .specs import Problem
from .triton import (
    average,
    conv,
    conv_backward,
    correct,
    finish,
    fold_batch,
    image_weight_gradient,
    max_pool,
    pack_image,
    pad,
    strided_gradient,
    thin_conv,
    unpad,
    unpool,
    weight_gradient,
)
from .triton.tiles import Tiles


def by_default(problem: Problem, chip: Chip) -> bool:
    return True


def only_if_tuned(problem: Problem, chip: Chip) -> bool:
    return False


class Implementation(NamedTuple):
    name: str
    #: A pure function of a problem and a chip. The rule's own choice comes first, and none means that it declines.
    #: Each is a named tuple or None, and means the same for every problem of a class.
    configurations: Callable[[Any, Chip], Sequence[Any]]
    #: Records the launches, given the operands and a configuration. It returns what the primitive returns.
    record: Callable[[Builder, Any, Any], Any]
    #: Whether it may serve a problem that has not been tuned.
    rule: Callable[[Any, Chip], bool] = by_default
    #: Whether it also takes the convolutions that our kernels cannot compute. There its rule does not count.
    any_filter: bool = False


def on_cudnn(
    configurations: Callable[[Any, Chip], Sequence[Any]],
    record: Callable[[Builder, Any, Any], Any],
    rule: Callable[[Any, Chip], bool],
) -> Implementation:
    return Implementation("cudnn", configurations, record, rule, any_filter=True)


#: For each kind of problem, in the rules' order of preference.
IMPLEMENTATIONS: dict[type, list[Implementation]] = {
    ConvProblem: [
        Implementation("hopper_dense_layer", dense_layer.conv_configurations, dense_layer.record_conv),
        Implementation("hopper_bottleneck", bottleneck.configurations, bottleneck.record),
        Implementation("hopper_stem", stem.conv_configurations, stem.record_conv),
        Implementation("hopper_halo_conv", halo_conv.conv_configurations, halo_conv.record_conv, halo_conv.fills_tiles),
        on_cudnn(cudnn.configurations, cudnn.record, cudnn.is_wide),
        Implementation("thin_conv", thin_conv.configurations, thin_conv.record, thin_conv.pays),
        Implementation("conv", conv.configurations, conv.record),
    ],
    StackProblem: [
        Implementation("hopper_dense_layer", dense_layer.stack_configurations, dense_layer.record_stack),
        Implementation("hopper_stem", stem.stack_configurations, stem.record_stack),
        Implementation(
            "hopper_halo_conv", halo_conv.stack_configurations, halo_conv.record_stack, halo_conv.fills_tiles
        ),
        Implementation("layer_by_layer", composite.always, composite.layer_by_layer, any_filter=True),
    ],
    ConvBackwardProblem: [
        Implementation("hopper_dense_backward", dense_backward.configurations, dense_backward.record),
        Implementation("conv_backward", conv_backward.configurations, conv_backward.record),
        Implementation("one_gradient_at_a_time", composite.unless_corrected, composite.one_gradient_at_a_time),
        Implementation("correct_first", composite.if_corrected, composite.correct_first, any_filter=True),
        on_cudnn(cudnn.backward_configurations, cudnn.record_backward, only_if_tuned),
    ],
    GroupProblem: [
        Implementation("hopper_group_backward", hopper_group_backward.configurations, hopper_group_backward.record),
        Implementation("conv_backward", conv_backward.group_configurations, conv_backward.record_group),
        Implementation("one_conv_at_a_time", composite.always, composite.one_conv_at_a_time),
    ],
    ImageWeightGradientProblem: [
        Implementation("image_weight_gradient", image_weight_gradient.configurations, image_weight_gradient.record),
        on_cudnn(cudnn.configurations, cudnn.record_image_weight_gradient, only_if_tuned),
    ],
    WeightGradientProblem: [
        on_cudnn(cudnn.configurations, cudnn.record_weight_gradient, cudnn.is_wide),
        Implementation("weight_gradient", weight_gradient.configurations, weight_gradient.record),
    ],
    InputGradientProblem: [
        Implementation(
            "hopper_halo_conv", halo_conv.gradient_configurations, halo_conv.record_gradient, halo_conv.fills_tiles
        ),
        on_cudnn(cudnn.configurations, cudnn.record_input_gradient, cudnn.is_wide),
        Implementation("strided_gradient", strided_gradient.configurations, strided_gradient.record),
        Implementation("thin_conv", thin_conv.configurations, thin_conv.record, thin_conv.pays),
        Implementation("conv", conv.configurations, conv.record),
    ],
    MaxPoolProblem: [Implementation("max_pool", max_pool.configurations, max_pool.record)],
    AverageProblem: [Implementation("average", average.configurations, average.record)],
    UnpoolProblem: [Implementation("unpool", unpool.configurations, unpool.record)],
    PadProblem: [Implementation("pad", pad.configurations, pad.record)],
    UnpadProblem: [Implementation("unpad", unpad.configurations, unpad.record)],
    CorrectProblem: [Implementation("correct", correct.configurations, correct.record)],
    PackImageProblem: [Implementation("pack_image", pack_image.configurations, pack_image.record)],
    FoldBatchProblem: [Implementation("fold_batch", fold_batch.configurations, fold_batch.record)],
    FinishProblem: [
        Implementation("finish", finish.configurations, finish.record),
        Implementation("finish_then_correct", composite.if_correcting, composite.finish_then_correct),
    ],
    GroupingProblem: [Implementation("grouping", schedule_options.groupings, schedule_options.record_grouping)],
    StageProblem: [Implementation("chunk", schedule_options.chunks, schedule_options.record_chunk)],
}


def with_rules(**rules: Callable[[Any, Chip], bool]) -> dict[type, list[Implementation]]:
    """IMPLEMENTATIONS with other rules for the named ones. Tests and the sanitizer patch it in."""
    return {
        kind: [one._replace(rule=rules.get(one.name, one.rule)) for one in implementations]
        for kind, implementations in IMPLEMENTATIONS.items()
    }


class Candidate(NamedTuple):
    implementation: Implementation
    configuration: Any

    @property
    def name(self) -> str:
        """As a tuning file holds it."""
        options = {} if self.configuration is None else self.configuration._asdict()
        return " ".join([self.implementation.name, *(f"{key}={value}" for key, value in options.items() if value)])


def is_beyond_our_kernels(problem: Problem, chip: Chip) -> bool:
    return not all(chip.multiplies and filter.geometry.is_usual for filter in problem.filters())


def candidates(problem: Problem, chip: Chip) -> Iterator[Candidate]:
    beyond = is_beyond_our_kernels(problem, chip)
    for implementation in IMPLEMENTATIONS[type(problem)]:
        if implementation.any_filter or not beyond:
            for configuration in dict.fromkeys(implementation.configurations(problem, chip)):
                yield Candidate(implementation, configuration)


def by_rule(problem: Problem, chip: Chip) -> Candidate:
    if is_beyond_our_kernels(problem, chip):
        return next(candidates(problem, chip))
    for implementation in IMPLEMENTATIONS[type(problem)]:
        configurations = implementation.configurations(problem, chip)
        if configurations and implementation.rule(problem, chip):
            return Candidate(implementation, configurations[0])
    raise NotImplementedError(f"No kernel takes {problem}")


def class_of(problem: Problem, default: Candidate) -> str:
    """It names the rule's kernel, since what beat a general kernel says nothing of a special one at a nearby size."""
    return f"{problem.summary()}; by rule {default.implementation.name}"


class Decision(NamedTuple):
    problem: Problem
    default: Candidate
    candidate: Candidate
    tuned: bool
    label: int  # of the run that it served

    @property
    def problem_class(self) -> str:
        return class_of(self.problem, self.default)


class Chooser:
    """`tuned` gives a candidate's name for a class of problem."""

    def __init__(self, chip: Chip, tuned: Mapping[str, str], too_large: Counter[Any] | None = None) -> None:
        self.chip = chip
        self.tuned = tuned
        #: How often each problem's compiled kernel has proved too large for the chip.
        self.too_large: Counter[Any] = too_large or Counter()

    def decide(self, problem: Problem, label: int) -> Decision:
        default = by_rule(problem, self.chip)
        tuned = self._tuned(problem, default)
        implementation, configuration = tuned or default
        if self.too_large and isinstance(configuration, Tiles):
            for _ in range(self.too_large[problem]):
                configuration = configuration.smaller()
        return Decision(problem, default, Candidate(implementation, configuration), tuned is not None, label)

    def _tuned(self, problem: Problem, default: Candidate) -> Candidate | None:
        """Only ever one that this very problem lists, so that no file can cause a wrong result."""
        name = self.tuned.get(class_of(problem, default)) if self.tuned else None
        if name is None:
            return None
        return next((candidate for candidate in candidates(problem, self.chip) if candidate.name == name), None)
