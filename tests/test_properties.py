"""Seeded random networks, shapes, strides, dtypes, frozen weights and modes, against stock."""

import copy

import torch
from helpers import (
    DTYPES,
    assert_accurate,
    assert_close,
    clear_of_kinks,
    randn,
    results,
    seeded,
    small_densenet,
    stock,
    trained,
    without_shrinking,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import bbkernels
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.hopper.dense_layer import ROUND_PIXELS, WIDEST_STRIP, walk
from bbkernels.kernels.runtime.plan import pack_arena
from bbkernels.kernels.runtime.recording import Layout

densenets = st.builds(
    lambda **options: lambda: small_densenet(**options),
    growth_rate=st.integers(1, 13),
    block_config=st.lists(st.integers(1, 2), min_size=1, max_size=2),
    num_init_features=st.integers(4, 20),
    bn_size=st.integers(1, 3),
    bottleneck=st.booleans(),
    memory_efficient=st.booleans(),
    stem=st.sampled_from(["imagenet", "cifar"]),
)
vggs = st.builds(
    lambda first, rest, norm: lambda: trained(bbkernels.make_layers([first, *rest], norm)),
    st.integers(4, 20),
    st.lists(st.one_of(st.just("M"), st.integers(4, 20), st.tuples(st.integers(4, 20), st.just(1))), max_size=3),
    st.booleans(),
)
shapes = st.tuples(st.integers(2, 3), st.just(3), st.integers(16, 25), st.integers(16, 25))


def image(shape, order):
    return randn(*(shape[axis] for axis in order)).permute([order.index(axis) for axis in range(4)])


@settings(without_shrinking, max_examples=16)
@given(st.one_of(densenets, vggs), shapes, st.permutations(range(4)), st.randoms(use_true_random=False))
def test_any_mix_of_frozen_weights_and_modes(no_tf32, build, shape, order, random):
    torch.manual_seed(0)
    model = build()
    for module in model.modules():
        module.training = random.random() < 0.6
    for weight in model.parameters():
        weight.requires_grad_(random.random() < 0.6)
    # Against float64, since a bias before a BN has a gradient of zero, and stock's float32 gives it noise instead.
    x, exact = clear_of_kinks(model, image(shape, order)), copy.deepcopy(model).double()
    ours = results(model, x), list(model.buffers())
    assert_close(ours, (stock(results, exact, x.double()), list(exact.buffers())), check_dtype=False)


@settings(without_shrinking, max_examples=12)
@given(st.one_of(densenets, vggs), shapes, st.permutations(range(4)), st.sampled_from(DTYPES), st.booleans())
def test_outputs_in_any_dtype(build, shape, order, dtype, training):
    torch.manual_seed(0)
    assert_accurate(build().train(training), image(shape, order), dtype, backward=False)


@settings(seeded, max_examples=500)
@given(
    st.tuples(*[st.integers(1, 3)] * 4), st.permutations(range(4)), st.tuples(*[st.sampled_from([1, 1, 1, 2, 0])] * 4)
)
def test_layouts_are_judged_as_pytorch_judges_them(shape, order, steps):
    strides = tuple(stride * step for stride, step in zip(image(shape, order).stride(), steps, strict=True))
    layout = Layout(shape, strides, torch.float32)
    x = torch.empty(layout.span).as_strided(shape, strides).requires_grad_()
    x.sum().backward()
    assert layout.suggests_channels_last == (torch._prims_common.suggest_memory_format(x) == torch.channels_last)
    assert layout.dense.strides == x.grad.stride()


@seeded
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(0, 9)), max_size=12))
def test_buffers_that_are_alive_together_never_overlap(buffers):
    lives = {i: (first, first + length) for i, (_, first, length) in enumerate(buffers)}
    offsets, total = pack_arena({i: size for i, (size, _, _) in enumerate(buffers)}, lives)
    for time in range(20):
        alive = sorted(
            (offsets[i], offsets[i] + buffers[i][0]) for i, (first, last) in lives.items() if first <= time <= last
        )
        assert all(end <= start for (_, end), (start, _) in zip(alive, [*alive[1:], (total, 0)], strict=False))


@seeded
@given(st.integers(1, 20000), st.integers(1, 3000))
def test_a_walk_covers_the_image_within_the_kernels_limits(lines, width):
    chosen = walk(lines, width, Chip(90, 132, 232448, True))
    assert chosen.strip <= WIDEST_STRIP and chosen.rows * chosen.strip <= ROUND_PIXELS
    assert (chosen.strips - 1) * (chosen.strip - 2) + chosen.strip >= width
    assert chosen.blocks // chosen.strips * chosen.span >= lines
