"""Every configuration that an implementation lists, against the reference. `tune` may choose any of them."""

import dataclasses

import pytest
import torch
from helpers import assert_accurate, randn, trained
from primitive_checks import (
    CHIP,
    Subject,
    affine,
    check_conv,
    check_conv_backward,
    check_group_backward,
    check_pooled_weight_gradient,
    check_stack,
    finished,
    statistics,
)

from bbkernels.kernels import choice, recorder, schedule_options
from bbkernels.kernels.choice import Chooser, candidates
from bbkernels.kernels.geometry import HALVING, STEM_POOL, Border, Geometry, square
from bbkernels.kernels.operands import Activation, ConvBackward, Correction, Filter, GradientSink, NormGradients, Sink
from bbkernels.kernels.problems import GroupingProblem, StageProblem
from bbkernels.kernels.runtime.compiler import TooLarge
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.nn import DenseBlock
from bbkernels.ops.cache import forget_programs

pytestmark = [pytest.mark.slow, pytest.mark.compiled, pytest.mark.candidates]
MATHS = {"bf16": torch.bfloat16, "tf32": torch.float32, "tf32x3": torch.float32, "fp32": torch.float32}
#: On so few processors, a few hundred pixels fill the chip.
SMALL_CHIP = dataclasses.replace(CHIP, processors=2)


@dataclasses.dataclass
class EveryCandidate(Subject):
    ran: set = dataclasses.field(default_factory=set)

    def hold_to(self, twins, schedule, inputs, expected):
        """A candidate may bring problems of its own, whose candidates are then tried under it."""
        backend, layouts = self.backend(SMALL_CHIP), [Layout.of(x) for x in inputs]
        waiting, seen = [{}], set()
        while waiting:
            tuned = waiting.pop()
            recording = backend.record(schedule, layouts, Chooser(SMALL_CHIP, tuned))
            assert tuned.items() <= {(one.problem_class, one.candidate.name) for one in recording.decisions}
            for decision in recording.decisions:
                for candidate in candidates(decision.problem, SMALL_CHIP):
                    incidental = candidate.implementation.name not in expected
                    key = decision.problem_class, candidate.name
                    if key not in seen and not (incidental and candidate.configuration):
                        seen.add(key)
                        waiting.append(tuned | dict([key]))
            try:
                plan = backend.plan(recording)
            except TooLarge:  # `tune` skips it, and the rules shrink it
                continue
            ours, again = (dict(zip(plan.names, plan([x.clone() for x in inputs]), strict=True)) for _ in range(2))
            try:
                self.compare(ours, ours if "cudnn" in tuned.values() else again, *twins)
            except AssertionError as error:
                raise AssertionError(f"{tuned}: {error}") from None
            self.ran |= {decision.candidate.implementation.name for decision in recording.decisions}
        assert self.ran >= {name for name in expected if CHIP.hopper_kernels or not name.startswith("hopper")}


@pytest.fixture
def subject(request, monkeypatch):
    math = getattr(request, "param", "bf16")
    monkeypatch.setattr(recorder, "tf32_math", lambda *_: math)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=math == "tf32"):
        yield EveryCandidate("every candidate", MATHS[math], math * math.startswith("tf32"))


def max_pool_and_back(subject, expected):
    shape, pooled = (2, 72, 19, 22), (2, 72, 10, 11)

    def schedule(k, x, gradient, table):
        out, winners, back = k.image(pooled), k.image(pooled, torch.uint8), k.image(shape)
        partials = k.max_pool(x, Activation(table, True), STEM_POOL, Sink(out, measure=True), winners)
        sums = k.max_pool_backward(
            gradient, winners, STEM_POOL, GradientSink(shape, back, x, Activation(table), sums=True)
        )
        return {"out": out, "back": back, "statistics": statistics(k, partials)} | finished(k, sums, table)

    subject.check(schedule, subject.image(*shape).round(), subject.image(*pooled), affine(72), expected=expected)


def average(subject, expected):
    def schedule(k, x, table):
        out = k.image((3, 136, 9, 8))
        partials = k.average(x, Activation(table, True), HALVING, Sink(out, measure=True))
        return {"out": out, "statistics": statistics(k, partials)}

    subject.check(schedule, subject.image(3, 136, 19, 17), affine(136), expected=expected)


def border_and_back(subject, expected):
    shape, geometry = images(72), Geometry(square(3), border=Border("reflect", (1, 2), (1, 0)))

    def schedule(k, x, gradient, weight, table):
        out, back, activation = k.image(images(16)), k.image(shape), Activation(table, True)
        filter, into = Filter(weight, None, geometry), GradientSink(shape, back, x, activation, sums=True)
        k.conv(x, activation, filter, Sink(out))
        sums = k.conv_backward(ConvBackward(gradient, filter, into, None))
        return {"out": out, "back": back} | finished(k, sums, table)

    x, gradient = subject.image(*shape), subject.image(*images(16))
    subject.check(schedule, x, gradient, subject.weight(16, 72, 3), affine(72), expected=expected)


def finish_and_correct(subject, expected):
    def schedule(k, gradient, x, sums, table):
        terms, bias, out = k.table(104, 2), k.table(104), k.image(images(72))
        k.finish_norm(sums, table, 1e-5, 442, NormGradients(bias=bias, correction=terms))
        k.correct(gradient[:, 32:], Correction(x[:, 32:], terms[32:], 3), None, out)
        return {"bias": bias, "out": out}

    gradient, x = subject.image(*images(104)), subject.image(*images(104))
    subject.check(schedule, gradient, x, randn(5, 104, 2), affine(104), expected=expected)


def case(check, *arguments, **keywords):
    return lambda subject, expected: check(subject, *arguments, expected=expected, **keywords)


LARGE, SMALL = (2, 13, 17), (1, 9, 7)


def images(channels, size=LARGE):
    return size[0], channels, *size[1:]


#: The maths, the implementations whose configurations are tried, and the case.
CASES = {
    "1x1": ("bf16 tf32 tf32x3 fp32", "conv cudnn", case(check_conv, images(288), 128, 1, "norm measure")),
    "small 1x1": ("bf16 tf32", "conv", case(check_conv, images(288, SMALL), 128, 1, "norm affine relu")),
    "bottleneck": ("bf16", "hopper_bottleneck", case(check_conv, images(96), 128, 1, "norm measure")),
    "thin 3x3": ("bf16 tf32", "thin_conv", case(check_conv, images(128), 32, 3, "norm measure")),
    "dense 3x3": ("bf16", "hopper_dense_layer", case(check_conv, (2, 128, 9, 61), 32, 3, "norm measure")),
    "wide 3x3": ("bf16", "hopper_halo_conv cudnn", case(check_conv, images(64), 64, 3, "bias relu")),
    "stem": ("bf16", "hopper_stem pack_image", case(check_conv, (2, 3, 75, 30), 64, 7, "measure", 0, 2)),
    "pooled stem": ("bf16", "hopper_stem layer_by_layer", case(check_stack, (2, 3, 75, 30), [(64, 7)], 3)),
    "dense layer": ("bf16", "hopper_dense_layer", case(check_stack, (2, 416, 9, 59), [(128, 1), (32, 3)], None)),
    "1x1 backward": (
        "bf16", "hopper_dense_backward conv_backward correct_first correct cudnn",
        case(check_conv_backward, images(160), 128, 1, "norm accumulate corrected"),
    ),
    "1x1 backward, TF32": ("tf32", "conv_backward", case(check_conv_backward, images(160), 128, 1, "norm accumulate")),
    "pair backward": (
        "bf16", "hopper_group_backward conv_backward one_conv_at_a_time",
        case(check_group_backward, images(160), 128, 2, "accumulate corrected"),
    ),
    "four backward": ("bf16", "conv_backward", case(check_group_backward, images(60), 48, 4, "accumulate")),
    "3x3 backward": (
        "bf16", "hopper_dense_backward conv_backward finish", case(check_conv_backward, images(128), 32, 3, "norm"),
    ),
    "3x3 backward apart": (
        "bf16 tf32 tf32x3 fp32", "one_gradient_at_a_time weight_gradient conv",
        case(check_conv_backward, images(128), 48, 3, "norm"),
    ),
    "wide backward": ("bf16", "hopper_halo_conv cudnn", case(check_conv_backward, images(64), 64, 3, "relu", 0)),
    "stem backward": (
        "bf16", "image_weight_gradient strided_gradient", case(check_conv_backward, (2, 3, 41, 30), 64, 7, "", 0, 2),
    ),
    "pooled stem backward": (
        "bf16", "image_weight_gradient", case(check_pooled_weight_gradient, (2, 3, 41, 30), 64, 7, 3, "norm corrected"),
    ),
    "finish and correct": ("bf16", "finish finish_then_correct", finish_and_correct),
    "border": ("bf16", "pad unpad", border_and_back),
    "max pool": ("bf16", "max_pool unpool", max_pool_and_back),
    "average": ("bf16", "average fold_batch", average),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "subject"),
    [(name, math) for name, (maths, *_) in CASES.items() for math in maths.split()],
    indirect=["subject"],
)
def test_every_listed_configuration_matches_the_reference(name, subject):
    _, expected, check = CASES[name]
    check(subject, expected.split())


#: A schedule's options launch nothing, so a block tries them: their problem, its growth, and whether it trains.
OPTIONS = {"grouping": (GroupingProblem, 12, True), "chunk": (StageProblem, 32, False)}


@pytest.mark.usefixtures("fresh_programs")
@pytest.mark.parametrize("name", OPTIONS)
def test_every_listed_option_of_a_schedule_is_accurate(name, monkeypatch):
    kind, growth, training = OPTIONS[name]
    (implementation,) = choice.IMPLEMENTATIONS[kind]
    listed, taken = [], []

    def untried_first(problem, chip):
        options = implementation.configurations(problem, chip)
        listed.extend(options)
        taken.append(next((option for option in options if option not in tried), options[0]))
        return [taken[-1]]

    monkeypatch.setitem(choice.IMPLEMENTATIONS, kind, [implementation._replace(configurations=untried_first)])
    monkeypatch.setattr(schedule_options, "MEGABYTE", 2**11)  # so that a small batch has chunks
    block, x = trained(DenseBlock(4, 64, growth_rate=growth)).train(training), randn(7, 64, 7, 5)
    tried = set()
    while not tried or tried != set(listed):
        forget_programs()
        assert_accurate(block, x.requires_grad_(training), torch.bfloat16, backward=training)
        assert set(taken) > tried
        tried = set(taken)
    assert len(tried) >= 5


def test_no_implementation_is_left_out():
    covered = {name for _, expected, _ in CASES.values() for name in expected.split()} | set(OPTIONS)
    assert covered == {one.name for implementations in choice.IMPLEMENTATIONS.values() for one in implementations}
