"""Holds an implementation of a primitive to its plain PyTorch twin."""

import dataclasses

import torch
from helpers import COMPILED, DEVICE, randn

from bbkernels.accuracy import floor_of, relative_error
from bbkernels.kernels.backend import Backend, Precision
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.choice import Chooser
from bbkernels.kernels.geometry import square
from bbkernels.kernels.operands import (
    IDENTITY,
    Activation,
    ConvBackward,
    Correction,
    GradientSink,
    NormGradients,
    Pool,
    Sink,
    Unpooled,
    channels_last_strides,
    square_filter,
)
from bbkernels.kernels.runtime.gpu import chip_of
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.kernels.runtime.tally import kernels_run

CHIP = chip_of(DEVICE)
SMALL_GPU = dataclasses.replace(CHIP, processors=2) if COMPILED else Chip(89, 2, 232448)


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

    def backend(self, chip):
        return Backend(DEVICE, Precision(self.dtype, tf32=bool(self.tf32)), chip)

    def run(self, schedule, inputs, expected):
        chip = dataclasses.replace(CHIP, hopper_kernels="hopper" in self.name)
        tiled_for = dataclasses.replace(SMALL_GPU, hopper_kernels=False) if self.name == "small gpu" else chip
        plan = self.backend(chip).fitting_plan(schedule, [Layout.of(x) for x in inputs], Chooser(tiled_for, {}))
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

        twins = self.twin(schedule, inputs, self.dtype), self.twin(schedule, inputs, torch.float64)
        self.hold_to(twins, schedule, inputs, expected)

    def hold_to(self, twins, schedule, inputs, expected):
        ours, again = (self.run(schedule, inputs, expected) for _ in range(2))
        self.compare(ours, again, *twins)

    def compare(self, ours, again, twin, exact):
        floor = floor_of(self.dtype, bool(self.tf32))
        for name, want in exact.items():
            got, written = ours[name], want.isfinite()
            assert torch.equal(got.isfinite(), written), f"{name} is NaN, or left unwritten, in the wrong places"
            error, allowed = (relative_error(result[written], want[written]) for result in (got, twin[name]))
            assert error <= 2 * allowed + floor, f"{name}: {error:.1e} against the twin's {allowed:.1e}"
            assert self.name == "cudnn" or torch.equal(got[written], again[name][written]), f"{name} does not repeat"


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
        filter = square_filter(weight, bias if "bias" in mode else None, stride)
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


def check_stack(subject, shape, layers, pool, winners=False, expected=None, norm=True):
    """`layers` are pairs of outputs and size. With `norm` they are DenseNet's, and otherwise VGG's."""
    widths = [shape[1]] + [outputs for outputs, _ in layers]
    weights = [subject.weight(outputs, inputs, size) for inputs, (outputs, size) in zip(widths, layers, strict=False)]

    def schedule(k, x, before, *tensors):
        convs, out_shape = [], shape
        for weight, table, bias in zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True):
            filter = square_filter(weight, None if norm else bias, 2 if weight.shape[2] == 7 else 1)
            convs.append((filter, Activation(table if norm else None, True)))
            out_shape = filter.output_shape(out_shape)
        if pool:
            out_shape = (*out_shape[:2], *((size + pool - 2) // 2 for size in out_shape[2:]))
        else:
            convs[-1] = (convs[-1][0], IDENTITY)
        out, won = k.image(out_shape), k.image(out_shape, torch.uint8) if winners else None
        k.conv_stack(
            x,
            IDENTITY if pool else Activation(before, True),
            convs,
            Pool(square(pool, 2, pool - 2), won) if pool else None,
            Sink(out),
        )
        return {"out": out, "winners": won}

    tensors = [t for weight in weights for t in (weight, affine(len(weight)), randn(len(weight), dtype=subject.dtype))]
    x = subject.image(*shape)
    if winners:
        # Small integers multiply exactly, so every precision sees the same ties.
        x, tensors = x.round(), [(t * 10).round() for t in tensors]
    subject.check(schedule, x, affine(shape[1]), *tensors, expected=expected)


def check_conv_backward(subject, shape, outputs, size, mode, margin=8, stride=1, expected=None):
    inputs = shape[1]
    weight = subject.weight(outputs, inputs, size)
    if "channels_last" in mode:
        weight = weight.contiguous(memory_format=torch.channels_last)
    out_shape = square_filter(weight, None, stride).output_shape(shape)
    wide = (shape[0], inputs + margin, *shape[2:])

    def schedule(k, gradient, y, terms, x, so_far, weight, table, addend=None):
        table = table if "norm" in mode else None
        activation = Activation(table, "norm" in mode or "relu" in mode)
        out = so_far if "accumulate" in mode else k.image(wide)
        into = GradientSink(shape, out[:, :inputs], x[:, :inputs], activation, "accumulate" in mode, activation.relu)
        into = dataclasses.replace(into, addend=addend)
        weight_gradient = None if "frozen" in mode else k.allocate(weight.shape, weight.stride(), k.exact)
        filter = square_filter(weight, None, stride)
        correction = Correction(y, terms, 7) if "corrected" in mode else None
        sums = k.conv_backward(ConvBackward(gradient, filter, into, weight_gradient, correction))
        return {"input": out, "weight": weight_gradient} | ({} if sums is None else finished(k, sums, table))

    images = (
        subject.image(*out_shape),
        subject.image(*out_shape),
        randn(outputs, 2),
        subject.image(*wide),
        subject.image(*wide),
    )
    addends = [subject.image(*shape)] if "tapped" in mode else []
    subject.check(schedule, *images, weight, affine(inputs), *addends, expected=expected)


def check_pooled_weight_gradient(subject, shape, outputs, size, pool, mode, expected=None):
    """Of the convolution of an image, from the gradient of the max pool after it."""
    weight, stride = subject.weight(outputs, shape[1], size), 2 if size == 7 else 1
    out_shape, window = square_filter(weight, None, stride).output_shape(shape), square(pool, 2, pool - 2)
    pooled = (*out_shape[:2], *((extent + pool - 2) // 2 for extent in out_shape[2:]))

    def schedule(k, image, y, gradient, terms, weight, table):
        table = table if "norm" in mode else None
        winners, out = k.image(pooled, torch.uint8), k.allocate(weight.shape, weight.stride(), k.exact)
        k.max_pool(y, Activation(table, True), window, Sink(k.image(pooled)), winners)
        correction = Correction(y, terms, 7) if "corrected" in mode else None
        filter = square_filter(weight, None, stride)
        k.pooled_weight_gradient(Unpooled(gradient, winners, window, table), correction, filter, image, out)
        return {"weight": out}

    # Whole numbers, so that every precision sees the same winners.
    images = subject.image(*shape), subject.image(*out_shape).round(), subject.image(*pooled)
    subject.check(schedule, *images, randn(outputs, 2), weight, affine(outputs), expected=expected)


def check_group_backward(subject, shape, outputs, layers, mode, expected=None):
    """As in a block, each layer reads more channels than the next, and the group serves those that all of them read.

    "corrected" and "frozen" apply to every layer, and "corrected:1" or "frozen:1" to that one alone.
    """
    shared = slice(0, shape[1])
    widths = [shape[1] + 8 * (layers - layer) for layer in range(layers)]
    wide, out_shape = (shape[0], widths[0], *shape[2:]), (shape[0], outputs, *shape[2:])

    def has(word, layer):
        return word in mode.split() or f"{word}:{layer}" in mode.split()

    def schedule(k, x, so_far, *tensors):
        out = so_far if "accumulate" in mode else k.image(wide)
        convs, results = [], {"input": out}
        for layer in range(layers):
            gradient, y, terms, weight, table = tensors[layer::layers]
            activation = Activation(table[:, shared], True)
            accumulate = "accumulate" in mode or layer > 0
            into = GradientSink(shape, out[:, shared], x[:, shared], activation, accumulate, sums=True)
            weight_gradient = None
            if not has("frozen", layer):
                results[f"weight {layer}"] = k.allocate(weight.shape, weight.stride(), k.exact)
                weight_gradient = results[f"weight {layer}"][:, shared]
            correction = Correction(y, terms, 7 + 1000 * layer) if has("corrected", layer) else None
            convs.append(ConvBackward(gradient, square_filter(weight[:, shared]), into, weight_gradient, correction))
        for layer, (conv, sums) in enumerate(zip(convs, k.group_backward(convs), strict=True)):
            norm = finished(k, sums, conv.into.activation.affine)
            results |= {f"{name} {layer}": result for name, result in norm.items()}
        return results

    x = subject.image(*wide)
    x[:, shape[1] :] = torch.nan
    tensors = (
        *(subject.image(*out_shape) for _ in range(2 * layers)),
        *(randn(outputs, 2) for _ in widths),
        *(subject.weight(outputs, width, 1) for width in widths),
        *(affine(width) for width in widths),
    )
    subject.check(schedule, x, subject.image(*wide), *tensors, expected=expected)
