"""Every implementation of every primitive against its plain PyTorch twin."""

import pytest
import torch
from helpers import COMPILED, DEVICE, DTYPES, ON_GPU, randn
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

from bbkernels.accuracy import relative_error
from bbkernels.kernels import choice, recorder
from bbkernels.kernels.geometry import HALVING, ONE_PIXEL, WHOLE_IMAGE, square
from bbkernels.kernels.operands import (
    Activation,
    ConvBackward,
    Correction,
    Dropout,
    GradientSink,
    NormGradients,
    NormParameters,
    RunningStatistics,
    Sink,
    square_filter,
)
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.kernels
ANY_KERNEL = ("",)  # every name starts with it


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
    rules = choice.with_rules(hopper_halo_conv=choice.by_default, cudnn=lambda *_: "cudnn" in chosen.name)
    monkeypatch.setattr(choice, "IMPLEMENTATIONS", rules)
    monkeypatch.setattr(recorder, "tf32_math", lambda *_: chosen.tf32)
    deterministic = "deterministic" in chosen.name
    with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic, allow_tf32=bool(chosen.tf32)):
        yield chosen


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


@subjects("triton", "hopper", "cudnn")
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "mode"), [(96, 128, 1, "norm accumulate"), (64, 64, 3, "relu"), (64, 64, 3, "")]
)
def test_a_tapped_maps_gradient_joins_a_convolutions(subject, inputs, outputs, size, mode):
    """The Hopper kernels and cuDNN have no such addend, and must leave it to a kernel that has."""
    check_conv_backward(subject, (2, inputs, 9, 7), outputs, size, f"{mode} tapped", margin=0, expected=ANY_KERNEL)


@subjects("triton")
@pytest.mark.parametrize("pool", ["max", "average"])
def test_a_tapped_maps_gradient_joins_a_pools(subject, pool):
    """The last row is in no window, and gets only the addend."""
    shape, pooled = (2, 20, 9, 12), (2, 20, 4, 6)

    def schedule(k, x, gradient, addend, table):
        back, activation = k.image(shape), Activation(table, True)
        into = GradientSink(shape, back, x, activation, sums=True, addend=addend)
        if pool == "max":
            k.max_pool(x, activation, HALVING, Sink(k.image(pooled)), winners := k.image(pooled, torch.uint8))
            sums = k.max_pool_backward(gradient, winners, HALVING, into)
        else:
            sums = k.average_backward(gradient, HALVING, into)
        return {"back": back} | finished(k, sums, table)

    subject.check(schedule, subject.image(*shape).round(), subject.image(*pooled), subject.image(*shape), affine(20))


@subjects("triton")
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "pool", "mode"),
    [((2, 3, 21, 30), 64, 7, 3, "norm corrected"), ((3, 1, 9, 12), 20, 3, 2, "")],
)
def test_an_images_weight_gradient_from_that_of_its_pool(subject, shape, outputs, size, pool, mode):
    check_pooled_weight_gradient(subject, shape, outputs, size, pool, mode)


@subjects("hopper", large=True)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 7), (2, 13, 117), (25, 56, 56)])
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "mode"),
    [(128, 32, 3, ""), (128, 32, 3, "frozen"), (160, 128, 1, "accumulate corrected"), (96, 128, 1, "frozen")],
)
def test_dense_backward_of_any_size(subject, shape, inputs, outputs, size, mode):
    check_conv_backward(subject, (shape[0], inputs, *shape[1:]), outputs, size, f"norm {mode}")


@subjects("triton")
@pytest.mark.parametrize(
    ("shape", "outputs", "layers", "mode"),
    [
        ((2, 96, 9, 7), 128, 2, "accumulate corrected"),
        ((2, 72, 5, 7), 128, 4, "corrected frozen"),
        ((3, 37, 5, 11), 48, 4, "accumulate corrected"),
        ((2, 21, 13, 1), 48, 2, ""),
        ((2, 150, 6, 5), 192, 2, "accumulate corrected"),
    ],
)
def test_group_backward(subject, shape, outputs, layers, mode):
    check_group_backward(subject, shape, outputs, layers, mode)


@subjects("hopper", large=True)
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        ((1, 32, 1, 1), "accumulate corrected"),
        ((3, 72, 7, 7), "corrected"),
        ((3, 128, 7, 7), "accumulate"),
        ((2, 160, 13, 117), "accumulate corrected"),
        ((2, 160, 13, 117), "frozen"),
        ((2, 96, 9, 31), "accumulate corrected frozen"),
        ((2, 96, 9, 31), "corrected:0"),
        ((2, 96, 9, 31), "corrected:1"),
        ((7, 320, 55, 57), "accumulate corrected"),
    ],
)
def test_pair_backward_of_any_size(subject, shape, mode):
    check_group_backward(subject, shape, 128, 2, mode, expected="hopper_group_backward")


@subjects("hopper")
@pytest.mark.parametrize(("layers", "mode"), [(4, "accumulate"), (2, "frozen:0")])
def test_other_groups_are_left_to_other_kernels(subject, layers, mode):
    with kernels_run() as names:
        check_group_backward(subject, (1, 32, 5, 7), 128, layers, mode, expected="finish")
    assert "hopper_group_backward" not in names


@subjects("hopper")
def test_a_layer_rounds_its_corrected_gradient_alike_in_a_pair_and_alone(subject):
    """Other noise moves the weight's gradient far more than another order of its sums does."""
    shape = (3, 64, 9, 11)

    def schedule(k, tensors):
        gradient, y, terms, x, out, weight, table = tensors
        into = GradientSink(shape, out, x, Activation(table, True), accumulate=True)
        results = {}

        def conv(name, salt):
            results[name] = k.allocate(weight.shape, weight.stride(), k.exact)
            return ConvBackward(gradient, square_filter(weight), into, results[name], Correction(y, terms, salt))

        k.group_backward([conv("first", 7), conv("second", 12345)])
        k.conv_backward(conv("first alone", 7))
        k.conv_backward(conv("second alone", 12345))
        return results

    gradient, y = subject.image(3, 128, 9, 11), subject.image(3, 128, 9, 11)
    x, out = subject.image(*shape), subject.image(*shape)
    inputs = [gradient, y, randn(128, 2), x, out, subject.weight(128, 64, 1), affine(64)]
    results = subject.run(schedule, inputs, "hopper_group_backward")
    other_noise = relative_error(results["first"], results["second"])
    assert relative_error(results["first"], results["first alone"]) < other_noise / 20
    assert relative_error(results["second"], results["second alone"]) < other_noise / 20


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
    window = square(size, 2, size - 2)
    x = subject.image(*shape).round()
    x[1, 2, 3, 3], x[0, 5, :2, :2] = torch.nan, -torch.inf

    def schedule(k, x, gradient, table):
        table = table if norm else None
        out, winners, back = k.image(pooled), k.image(pooled, torch.uint8), k.image(shape)
        partials = k.max_pool(x, Activation(table, relu), window, Sink(out, measure=True), winners)
        sums = k.max_pool_backward(
            gradient, winners, window, GradientSink(shape, back, x, Activation(table), sums=True)
        )
        return {"out": out, "winners": winners, "back": back, "statistics": statistics(k, partials)} | finished(
            k, sums, table
        )

    subject.check(schedule, x, subject.image(*pooled), affine(24))


@subjects("triton")
@pytest.mark.parametrize(("window", "pooled"), [(WHOLE_IMAGE, (1, 1)), (ONE_PIXEL, (9, 7)), (HALVING, (4, 3))])
@pytest.mark.parametrize("channels", [13, 136])
def test_average_and_its_gradient(subject, window, pooled, channels):
    shape, out_shape = (3, channels, 9, 7), (3, channels, *pooled)

    def schedule(k, x, gradient, table):
        out, back, activation = k.image(out_shape), k.image(shape), Activation(table, True)
        partials = k.average(x, activation, window, Sink(out, measure=True))
        sums = k.average_backward(gradient, window, GradientSink(shape, back, x, activation, sums=True))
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
        terms, out, rest = k.table(20, 2), k.image(shape), k.image((2, 8, 5, 7))
        for accumulate in (False, True):
            k.finish_norm(sums, table, 1e-5, 70, NormGradients(correction=terms, accumulate=accumulate))
        k.correct(gradient[:, 8:], Correction(x[:, 8:], terms[8:], 3), Dropout(keep, 1.25), out)
        k.correct(gradient[:, :8], Correction(x[:, :8], terms[:8], 4), None, rest)  # by the terms that were stored
        return {"out": out, "rest": rest}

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
        k.correct(tensors[0], Correction(tensors[0], tensors[1], 0), None, out := k.image(gradient.shape))
        return {"out": out}

    out = subject.run(schedule, [gradient, terms], None)["out"]
    assert (float(out.double().mean()) - size) / nudge == pytest.approx(1, abs=0.05)
