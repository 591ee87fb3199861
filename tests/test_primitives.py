"""Every implementation of every primitive against its plain PyTorch twin."""

import dataclasses

import pytest
import torch
from helpers import COMPILED, DEVICE, DTYPES, ON_GPU, randn

from bbkernels.accuracy import floor_of, relative_error
from bbkernels.kernels import hopper_rules, tiles
from bbkernels.kernels.backend import Backend, Precision
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.primitives import (
    IDENTITY,
    Activation,
    Correction,
    Dropout,
    Filter,
    GradientSink,
    NormGradients,
    NormParameters,
    Pool,
    RunningStatistics,
    Sink,
    channels_last_strides,
)
from bbkernels.kernels.runtime.gpu import chip_of
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.kernels
CHIP = chip_of(DEVICE)
RULES = (
    "conv",
    "thin_conv",
    "conv_backward",
    "weight_gradient",
    "pointwise",
    "unpool",
    "merge",
    "merge_sums",
    "unpack",
    "pack",
)
SMALL_GPU = dataclasses.replace(CHIP, processors=2) if COMPILED else Chip(90, 2, 232448)


@dataclasses.dataclass
class Subject:
    """One implementation in one dtype."""

    name: str
    dtype: torch.dtype
    tf32: str = ""

    def image(self, *shape, offset=0.0):
        values = randn(*shape) + offset
        return torch.empty_strided(shape, channels_last_strides(shape), dtype=self.dtype, device=DEVICE).copy_(values)

    def weight(self, outputs, inputs, size):
        return (randn(outputs, inputs, size, size) * (inputs * size**2) ** -0.5).to(self.dtype)

    def run(self, schedule, inputs, expected):
        chip = dataclasses.replace(CHIP, hopper_kernels="hopper" in self.name)
        if self.name == "small gpu":
            chip = dataclasses.replace(chip, processors=SMALL_GPU.processors)
        backend = Backend(DEVICE, Precision(self.dtype, tf32=bool(self.tf32)), chip)
        plan = backend.prepare(schedule, [Layout.of(x) for x in inputs])
        with kernels_run() as names:
            results = plan([x.clone() for x in inputs])
        if self.name.startswith(("hopper", "cudnn")):
            assert any(name.startswith(expected or self.name.split()[0]) for name in names), names
        else:
            assert not any(name.startswith(("hopper", "cudnn")) for name in names), names
        return dict(zip(plan.names, results, strict=True))

    def twin(self, schedule, inputs, dtype):
        executable = Backend(DEVICE, Precision(dtype), None).prepare(schedule, [])
        exact = dtype == torch.float64
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = executable([x.double() if exact and x.is_floating_point() else x.clone() for x in inputs])
        return dict(zip(executable.names, results, strict=True))

    def check(self, function, *inputs, expected=None):
        """`function(k, *inputs)` is a schedule that returns named results."""

        def schedule(k, tensors):
            return {name: result for name, result in function(k, *tensors).items() if result is not None}

        ours, again = (self.run(schedule, inputs, expected) for _ in range(2))
        twin, exact = self.twin(schedule, inputs, self.dtype), self.twin(schedule, inputs, torch.float64)
        floor = floor_of(self.dtype, bool(self.tf32))
        for name, want in exact.items():
            got, written = ours[name], want.isfinite()
            assert torch.equal(got.isfinite(), written), f"{name} is NaN, or left unwritten, in the wrong places"
            error, allowed = (relative_error(result[written], want[written]) for result in (got, twin[name]))
            assert error <= 2 * allowed + floor, f"{name}: {error:.1e} against the twin's {allowed:.1e}"
            assert self.name == "cudnn" or torch.equal(got[written], again[name][written]), f"{name} does not repeat"


def subjects(*names, large=False):
    """Without a GPU, `make test` runs the Hopper kernels on `large` images in one dtype only."""
    cases = []
    # Asked to repeat, cuDNN gets only plain convolutions, which any device has.
    for name in [*names, *["cudnn deterministic"] * ("cudnn" in names)]:
        if ("hopper" in name and not CHIP.hopper_kernels) or (name == "cudnn" and not COMPILED):
            cases.append(pytest.param(None, id=name, marks=pytest.mark.skip(f"no {name} here")))
            continue
        for dtype in DTYPES[1:] if "hopper" in name else DTYPES:
            marks = []
            if "hopper" in name:
                marks = [pytest.mark.slow if large and dtype == torch.float16 and not ON_GPU else pytest.mark.core]
            cases.append(pytest.param(Subject(name, dtype), id=f"{name}-{str(dtype)[6:]}", marks=marks))
        for math in ("tf32", "tf32x3") if COMPILED and "hopper" not in name else ():
            cases.append(pytest.param(Subject(name, torch.float32, math), id=f"{name}-{math}"))
    if "triton" in names:
        # On a GPU of two processors small problems get the tiles of large ones.
        cases.append(pytest.param(Subject("small gpu", torch.bfloat16), id="large tiles"))
    return pytest.mark.parametrize("subject", cases, indirect=True)


@pytest.fixture
def subject(request, monkeypatch):
    chosen = request.param
    monkeypatch.setattr(tiles, "prefers_cudnn", lambda *_: "cudnn" in chosen.name)
    monkeypatch.setattr(tiles, "tf32_math", lambda _: chosen.tf32)
    monkeypatch.setattr(hopper_rules, "prefers_halo", lambda *_: True)
    for name in RULES if chosen.name == "small gpu" else ():
        monkeypatch.setattr(tiles, name, lambda *values, rule=getattr(tiles, name): rule(*values[:-1], SMALL_GPU))  # noqa: B008
    deterministic = "deterministic" in chosen.name
    with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic, allow_tf32=bool(chosen.tf32)):
        yield chosen


def affine(channels):
    table = randn(4, channels)
    table[3] = table[3].abs() + 0.1
    return table


def statistics(k, partials):
    moments = k.table(partials.table.shape[1], 2)
    k.fold_batch(moments, partials, None, None)
    return moments


def finished(k, sums, table):
    channels = sums.shape[1]
    out = NormGradients(None if table is None else k.table(channels), k.table(channels))
    k.finish_norm(sums, table, 1e-5, None, out)
    return {"gamma": out.weight, "beta": out.bias}


def check_conv(subject, shape, outputs, size, mode, margin=8, stride=1, expected=None, poison=False):
    """Reads a prefix of one buffer and writes a slice of another, as a dense layer does."""
    inputs = shape[1]
    buffer = subject.image(shape[0], inputs + margin, *shape[2:], offset=0.5)
    buffer[:, inputs:] = torch.nan
    if poison:
        buffer[0, 0, 2, 3], buffer[-1, 1, -1, -1] = torch.nan, torch.nan

    def schedule(k, buffer, weight, bias, before, after):
        filter = Filter(weight, bias if "bias" in mode else None, stride)
        batch, _, height, width = filter.output_shape(shape)
        out = k.image((batch, outputs + 2 * margin, height, width))
        finish = Activation(after if "affine" in mode else None, "relu" in mode)
        sink = Sink(out[:, margin : margin + outputs], finish, measure="measure" in mode)
        partials = k.conv(buffer[:, :inputs], Activation(before, True) if "norm" in mode else IDENTITY, filter, sink)
        return {"out": out, "statistics": partials and statistics(k, partials)}

    operands = (
        subject.weight(outputs, inputs, size),
        randn(outputs, dtype=subject.dtype),
        affine(inputs),
        affine(outputs),
    )
    subject.check(schedule, buffer, *operands, expected=expected)


@subjects("triton")
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "mode", "margin"),
    [
        ((2, 96, 9, 7), 128, 1, "norm affine relu", 8),
        ((3, 37, 5, 11), 23, 1, "norm measure", 3),
        ((2, 128, 9, 7), 32, 3, "norm measure", 8),
        ((2, 48, 13, 1), 12, 3, "", 4),
        ((1, 20, 1, 9), 24, 3, "norm bias relu", 0),
        ((2, 3, 11, 14), 24, 3, "bias relu", 0),
    ],
)
def test_conv(subject, shape, outputs, size, mode, margin):
    check_conv(subject, shape, outputs, size, mode, margin)


@subjects("triton", "hopper")
@pytest.mark.parametrize("shape", [(2, 3, 21, 30), (1, 1, 70, 135)])
def test_stem(subject, shape):
    check_conv(subject, shape, 64, 7, "measure", margin=0, stride=2)


@subjects("triton", "hopper")
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "mode"),
    [(3, 64, 7, ""), (128, 32, 3, "norm"), (64, 128, 1, "norm"), (64, 64, 3, "relu")],
)
def test_nan_reaches_exactly_the_outputs_whose_window_holds_it(subject, inputs, outputs, size, mode):
    check_conv(subject, (2, inputs, 12, 14), outputs, size, mode, 0, 2 if size == 7 else 1, poison=True)


@subjects("hopper", large=True)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 7, 7), (5, 14, 14), (40, 28, 28), (9, 56, 56), (2, 13, 117), (1, 300, 2)]
)
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(128, 32, 3), (224, 128, 1)])
def test_dense_convs_of_any_size(subject, shape, inputs, outputs, size):
    check_conv(subject, (shape[0], inputs, *shape[1:]), outputs, size, "norm measure")


@subjects("hopper", "cudnn", large=True)
@pytest.mark.parametrize(
    ("shape", "outputs", "mode", "margin"),
    [
        ((3, 64, 33, 19), 64, "bias relu", 0),
        ((9, 64, 48, 56), 128, "bias measure", 0),
        ((2, 128, 17, 9), 64, "norm bias affine relu", 8),
        ((7, 128, 64, 40), 128, "measure", 0),
    ],
)
def test_wide_conv(subject, shape, outputs, mode, margin):
    check_conv(subject, shape, outputs, 3, mode, margin)


def check_stack(subject, shape, layers, pool, winners=False, expected=None, norm=True):
    """`layers` are pairs of outputs and size. With `norm` they are DenseNet's, and otherwise VGG's."""
    widths = [shape[1]] + [outputs for outputs, _ in layers]
    weights = [subject.weight(outputs, inputs, size) for inputs, (outputs, size) in zip(widths, layers, strict=False)]

    def schedule(k, x, before, *tensors):
        convs, out_shape = [], shape
        for weight, table, bias in zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True):
            filter = Filter(weight, None if norm else bias, 2 if weight.shape[2] == 7 else 1)
            convs.append((filter, Activation(table if norm else None, True)))
            out_shape = filter.output_shape(out_shape)
        if pool:
            out_shape = (*out_shape[:2], *((size + pool - 2) // 2 for size in out_shape[2:]))
        else:
            convs[-1] = (convs[-1][0], IDENTITY)
        out, won = k.image(out_shape), k.image(out_shape, torch.uint8) if winners else None
        k.conv_stack(
            x, IDENTITY if pool else Activation(before, True), convs, Pool(pool, won) if pool else None, Sink(out)
        )
        return {"out": out, "winners": won}

    tensors = [t for weight in weights for t in (weight, affine(len(weight)), randn(len(weight), dtype=subject.dtype))]
    x = subject.image(*shape)
    if winners:
        # Small integers multiply exactly, so every precision sees the same ties.
        x, tensors = x.round(), [(t * 10).round() for t in tensors]
    subject.check(schedule, x, affine(shape[1]), *tensors, expected=expected)


@subjects("triton", "hopper")
@pytest.mark.parametrize("shape", [(1, 64, 1, 1), (3, 96, 7, 7), (1, 416, 9, 59)])
def test_whole_dense_layer(subject, shape):
    check_stack(subject, shape, [(128, 1), (32, 3)], None, expected="hopper_dense_layer")


@subjects("hopper", large=True)
@pytest.mark.parametrize(
    "shape", [(70, 992, 14, 14), (40, 160, 28, 28), (9, 64, 56, 56), (2, 72, 130, 117), (1, 64, 3, 9000)]
)
def test_whole_dense_layer_over_many_rounds(subject, shape):
    check_stack(subject, shape, [(128, 1), (32, 3)], None, expected="hopper_dense_layer")


@subjects("triton", "hopper")
@pytest.mark.parametrize("shape", [(2, 3, 21, 30), (1, 1, 66, 135)])
def test_stem_with_its_pool(subject, shape):
    check_stack(subject, shape, [(64, 7)], 3)


@subjects("triton", "hopper")
@pytest.mark.parametrize("shape", [(2, 3, 19, 22), (1, 1, 2, 3)])
def test_first_vgg_stage(subject, shape):
    check_stack(subject, shape, [(64, 3), (64, 3)], 2, norm=False)


@subjects("hopper", large=True)
def test_first_stages_over_many_tiles(subject):
    check_stack(subject, (12, 3, 97, 120), [(64, 3), (64, 3)], 2, norm=False)
    check_stack(subject, (60, 3, 224, 224), [(64, 7)], 3)


@subjects("triton", "hopper", "cudnn")
@pytest.mark.parametrize("channels", [64, 128])
def test_conv_and_pool_give_ties_to_the_first_tap(subject, channels):
    check_stack(subject, (2, channels, 19, 13), [(64, 3)], 2, winners=True, norm=False)


def check_conv_backward(subject, shape, outputs, size, mode, margin=8, stride=1, expected=None):
    inputs = shape[1]
    weight = subject.weight(outputs, inputs, size)
    if "channels_last" in mode:
        weight = weight.contiguous(memory_format=torch.channels_last)
    out_shape = Filter(weight, None, stride).output_shape(shape)
    wide = (shape[0], inputs + margin, *shape[2:])

    def schedule(k, gradient, y, terms, x, so_far, weight, table):
        table = table if "norm" in mode else None
        activation = Activation(table, "norm" in mode or "relu" in mode)
        out = so_far if "accumulate" in mode else k.image(wide)
        into = GradientSink(shape, out[:, :inputs], x[:, :inputs], activation, "accumulate" in mode, activation.relu)
        weight_gradient = None if "frozen" in mode else k.allocate(weight.shape, weight.stride(), k.exact)
        filter = Filter(weight, None, stride)
        if "corrected" in mode:
            sums = k.corrected_conv_backward(gradient, Correction(y, terms, 7), filter, into, weight_gradient)
        else:
            sums = k.conv_backward(gradient, filter, into, weight_gradient)
        return {"input": out, "weight": weight_gradient} | ({} if sums is None else finished(k, sums, table))

    images = (
        subject.image(*out_shape),
        subject.image(*out_shape),
        randn(outputs, 2),
        subject.image(*wide),
        subject.image(*wide),
    )
    subject.check(schedule, *images, weight, affine(inputs), expected=expected)


@subjects("triton")
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "mode", "margin", "stride"),
    [
        ((2, 96, 9, 7), 128, 1, "norm accumulate corrected", 8, 1),
        ((2, 128, 9, 7), 32, 3, "norm channels_last", 0, 1),
        ((3, 37, 5, 11), 11, 3, "norm accumulate", 3, 1),
        ((2, 48, 13, 1), 12, 3, "norm frozen", 0, 1),
        ((2, 24, 6, 5), 72, 3, "relu", 0, 1),
        ((2, 40, 6, 5), 300, 1, "norm accumulate", 8, 1),
        ((2, 3, 11, 14), 24, 3, "", 0, 1),
        ((2, 3, 21, 18), 24, 7, "channels_last", 0, 2),
    ],
)
def test_conv_backward(subject, shape, outputs, size, mode, margin, stride):
    check_conv_backward(subject, shape, outputs, size, mode, margin, stride)


@subjects("hopper", large=True)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 7), (2, 13, 117), (25, 56, 56)])
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "mode"),
    [(128, 32, 3, ""), (128, 32, 3, "frozen"), (160, 128, 1, "accumulate corrected"), (96, 128, 1, "frozen")],
)
def test_dense_backward_of_any_size(subject, shape, inputs, outputs, size, mode):
    check_conv_backward(subject, (shape[0], inputs, *shape[1:]), outputs, size, f"norm {mode}")


@subjects("hopper", "cudnn", large=True)
@pytest.mark.parametrize(
    ("shape", "outputs", "mode"),
    [((3, 64, 33, 19), 64, "relu"), ((9, 64, 48, 56), 128, ""), ((7, 128, 64, 40), 128, "norm")],
)
def test_wide_conv_backward(subject, shape, outputs, mode):
    check_conv_backward(subject, shape, outputs, 3, mode, margin=0)


@subjects("triton")
@pytest.mark.parametrize(
    ("size", "norm", "relu"), [(3, True, True), (2, False, True), (2, True, False), (3, False, False)]
)
def test_max_pool_and_its_gradient_with_ties_and_nan(subject, size, norm, relu):
    shape, pooled = (2, 24, 9, 12), (2, 24, (7 + size) // 2, 6)
    x = subject.image(*shape).round()
    x[1, 2, 3, 3], x[0, 5, :2, :2] = torch.nan, -torch.inf

    def schedule(k, x, gradient, table):
        table = table if norm else None
        out, winners, back = k.image(pooled), k.image(pooled, torch.uint8), k.image(shape)
        partials = k.max_pool(x, Activation(table, relu), size, Sink(out, measure=True), winners)
        sums = k.max_pool_backward(gradient, winners, size, GradientSink(shape, back, x, Activation(table), sums=True))
        return {"out": out, "winners": winners, "back": back, "statistics": statistics(k, partials)} | finished(
            k, sums, table
        )

    subject.check(schedule, x, subject.image(*pooled), affine(24))


@subjects("triton")
@pytest.mark.parametrize(("size", "pooled"), [(0, (1, 1)), (1, (9, 7)), (2, (4, 3))])
@pytest.mark.parametrize("channels", [13, 136])
def test_average_and_its_gradient(subject, size, pooled, channels):
    shape, out_shape = (3, channels, 9, 7), (3, channels, *pooled)

    def schedule(k, x, gradient, table):
        out, back, activation = k.image(out_shape), k.image(shape), Activation(table, True)
        partials = k.average(x, activation, size, Sink(out, measure=True))
        sums = k.average_backward(gradient, size, GradientSink(shape, back, x, activation, sums=True))
        return {"out": out, "back": back, "statistics": statistics(k, partials)} | finished(k, sums, table)

    subject.check(schedule, subject.image(*shape), subject.image(*out_shape), affine(channels))


@subjects("triton")
def test_statistics_survive_a_large_mean_and_a_constant_channel(subject):
    x = subject.image(4, 6, 31, 33, offset=100.0)
    x[:, 0] = 3.3

    def schedule(k, x, weight, bias):
        table = k.table(4, 6)
        k.fold_batch(k.table(6, 2), k.measure(x), NormParameters(weight, bias, 1e-5), table)
        return {"affine": table}

    subject.check(schedule, x, randn(6), randn(6))


@subjects("triton")
@pytest.mark.parametrize("momentum", [0.1, -1.0])
def test_running_statistics_fold_and_update(subject, momentum):
    def schedule(k, batch, mean, variance, counter, momentum, weight, old_mean, old_variance):
        table = k.table(4, 1500)
        k.fold_running(NormParameters(weight, None, 1e-3), old_mean, old_variance, table)
        k.update_running(RunningStatistics(mean, variance, counter, momentum), batch, 7)
        return {"affine": table, "mean": mean, "variance": variance, "counter": counter}

    vectors = [randn(1500, dtype=subject.dtype).abs() for _ in range(5)]
    subject.check(
        schedule,
        affine(1500),
        *vectors[:2],
        torch.tensor(4, device=DEVICE),
        torch.tensor([momentum], device=DEVICE),
        *vectors[2:],
    )


@subjects("triton")
def test_correction_and_dropout(subject):
    shape = (2, 12, 5, 7)

    def schedule(k, gradient, x, keep, sums, table):
        terms, out = k.table(20, 2), k.image(shape)
        for accumulate in (False, True):
            k.finish_norm(sums, table, 1e-5, 70, NormGradients(correction=terms, accumulate=accumulate))
        k.settle(gradient[:, 8:], Correction(x[:, 8:], terms[8:], 3), Dropout(keep, 1.25), out)
        return {"terms": terms, "out": out}

    gradient, x = subject.image(2, 20, 5, 7), subject.image(2, 20, 5, 7)
    gradient[0, 9, 0, 0], gradient[0, 10, 0, 0] = torch.nan, torch.inf
    subject.check(schedule, gradient, x, (subject.image(*shape) > 0).to(torch.uint8), randn(3, 20, 2), affine(20))


@subjects("triton")
@pytest.mark.parametrize("size", [1.0, 2.0**-20])
def test_a_correction_under_half_a_unit_is_kept_on_average(subject, size):
    """The second size is subnormal in float16."""
    gradient = subject.image(4, 32, 16, 16).fill_(size)
    unit = float(torch.nextafter(gradient[0, 0, 0, 0], gradient.new_tensor(2))) - size
    nudge = unit / 8 if subject.dtype != torch.float32 else unit
    terms = torch.tensor([[0.0, nudge]] * 32, device=DEVICE)

    def schedule(k, tensors):
        k.settle(tensors[0], Correction(tensors[0], tensors[1], 0), None, out := k.image(gradient.shape))
        return {"out": out}

    out = subject.run(schedule, [gradient, terms], None)["out"]
    assert (float(out.double().mean()) - size) / nudge == pytest.approx(1, abs=0.05)
