"""What needs a GPU: streams, graphs, huge tensors, and the extension's plans. A simulated one serves for some."""

import dataclasses

import pytest
import torch
from compile_for import CHIPS
from helpers import DEVICE, DTYPES, ON_GPU, assert_accurate, kernels_of, randn, results, small_densenet, trained

import bbkernels
from bbkernels.accuracy import relative_error
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.runtime import launchers
from bbkernels.kernels.runtime.gpu import chip_of, gpu_of
from bbkernels.nn import DenseBlock, dispatch
from bbkernels.ops.cache import forget_programs
from bbkernels.ops.program import MOST_PROGRAMS, program_for


@pytest.fixture(autouse=True)
def _plain_memory(poisoned_memory):
    poisoned_memory.undo()


@pytest.fixture
def model():
    return small_densenet(growth_rate=32, block_config=(6, 6), num_init_features=64).bfloat16()


def images(count, batch=4):
    return randn(count, batch, 3, 64, 72, dtype=torch.bfloat16)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
def test_a_plan_replays_with_other_tensors_and_on_another_stream(model, training):
    batches, stream, x = images(3), torch.cuda.Stream(), images(1)[0]
    step = (lambda x: results(model, x)) if training else torch.no_grad()(model.eval())
    expected = [step(batch) for batch in batches]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(6):
            torch.cuda._sleep(1_000_000)  # a launch on any other stream would run ahead of the copy
            assert_same(step(x.copy_(batches[turn % 3])), expected[turn % 3])


@pytest.mark.gpu
@pytest.mark.parametrize("drop_rate", [0.0, 0.3])
def test_graph_capture(model, drop_rate):
    for module in model.modules():
        if hasattr(module, "drop_rate"):
            module.drop_rate = drop_rate
    (x, other), graph, stream = images(2), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    noise = randn(4, 5)
    step = lambda: results(model, x, lambda out: (out * noise).sum())  # noqa: E731
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.copy_(other), model.features.conv0.weight.data.mul_(-1)
    graph.replay()
    first = captured[0].clone()
    graph.replay()
    assert torch.equal(first, captured[0]) == (drop_rate == 0)
    assert model.features.norm5.num_batches_tracked == 3
    if not drop_rate:
        assert_same(captured, step())


@pytest.mark.gpu
def test_pythons_launcher_gives_the_extensions_result(model, monkeypatch, fresh_programs):
    x, chip = images(1)[0], dataclasses.replace(chip_of(DEVICE), hopper_kernels=False)
    monkeypatch.setattr(dispatch, "chip_of", lambda _: chip)
    expected = results(model, x)
    forget_programs()
    monkeypatch.setattr(gpu_of(DEVICE), "extension", None)
    assert_same(results(model, x), expected)


@pytest.mark.compiled
def test_hopper_kernels_serve_a_hopper(model):
    if not chip_of(DEVICE).hopper_kernels:
        pytest.skip("needs sm_90 and the extension")
    assert {"hopper_stem", "hopper_bottleneck", "hopper_dense_layer"} <= kernels_of(model, images(1)[0])
    features = trained(bbkernels.make_layers("D")).bfloat16().requires_grad_(False)
    assert {"hopper_halo_conv"} <= kernels_of(features, randn(1, 3, 64, 64, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="arguments"):
        gpu_of(DEVICE).extension.Plan(0).add_native("hopper_stem", [(-1, 0)])


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.bfloat16], ids=str)
def test_the_ptx_for_sm_80_runs_on_any_newer_gpu(model, dtype, monkeypatch, fresh_programs):
    """The driver compiles the PTX, so one newer GPU can check the code and the tiles that an A100 gets."""
    real = gpu_of(DEVICE)
    if real.extension is None or real.chip.capability == 80:
        pytest.skip("needs a GPU after sm_80, and the extension")
    a100 = Chip(80, real.chip.processors, min(real.chip.shared_memory, CHIPS[80].shared_memory))
    targets = set()

    def ptx_for_sm_80(kernel):
        targets.add(kernel.metadata.target.arch)
        return kernel.asm["ptx"]

    monkeypatch.setattr(dispatch, "chip_of", lambda _: a100)
    monkeypatch.setattr(real, "binary", ptx_for_sm_80)
    launchers._load.cache_clear()
    # Beside the simulator stock has no TF32, so none of its ReLUs flip, and its gradients are no yardstick.
    backward = ON_GPU or dtype != torch.float32
    assert_accurate(model.float(), images(1)[0].float().requires_grad_(), dtype, backward)
    assert targets == {80}


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [False, True])
def test_a_buffer_of_more_than_2_to_the_31_elements(hopper, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB")
    chip = chip_of(DEVICE)
    monkeypatch.setattr(
        dispatch, "chip_of", lambda _: dataclasses.replace(chip, hopper_kernels=hopper and chip.hopper_kernels)
    )
    block, few = (
        trained(DenseBlock(1, 1024)).bfloat16(),
        randn(2, 1024, 56, 56, dtype=torch.bfloat16, channels_last=True),
    )

    def last_two(x):
        out = block(x.requires_grad_())
        return out[-2:].clone(), torch.autograd.grad(out, x, out.detach())[0][-2:].clone()

    # Copies of two images have those two's statistics, and so their results.
    many = few.permute(0, 2, 3, 1).repeat(340, 1, 1, 1).permute(0, 3, 1, 2)
    assert many.numel() > 2**31
    for huge, small in zip(last_two(many), last_two(few), strict=True):
        assert relative_error(huge, small) < 0.02
    with torch.no_grad():
        assert relative_error(block.eval()(many)[-2:], block(few)) < 0.005
    del many
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_stream_of_new_sizes_stops_compiling_and_growing(model):
    from bbkernels.kernels.runtime import compiler

    def survey(sizes):
        for size in sizes:
            model(randn(2, 3, size, size + 3, dtype=torch.bfloat16))
        return len(compiler._compiled), torch.cuda.memory_allocated()

    with torch.no_grad():
        model.eval()
        kernels, memory = survey(range(40, 400, 9))
        later_kernels, later_memory = survey(range(41, 400, 2))
    assert later_kernels <= kernels + 2
    assert later_memory <= memory
    assert program_for.cache_info().currsize == MOST_PROGRAMS


@pytest.mark.gpu
def test_a_wide_image(model):
    assert_accurate(model, randn(2, 3, 250, 1030, dtype=torch.bfloat16).requires_grad_())
