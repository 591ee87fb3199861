"""The same model as torchvision's."""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torchvision
from helpers import (
    DEVICE,
    assert_accurate,
    assert_close,
    assert_like_stock,
    randn,
    results,
    small_densenet,
    small_vgg,
    stock,
    trained,
    unfused,
)
from torch import nn

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.cli.bench import saved_bytes
from bbkernels.kernels.runtime.gpu import SUPPLIER_VARIABLE
from bbkernels.nn import BNReLUConv2d, DenseBlock, Transition

pytestmark = pytest.mark.usefixtures("no_tf32")
PARAMETERS = {
    "densenet121": 7_978_856, "densenet161": 28_681_000, "densenet169": 14_149_480, "densenet201": 20_013_928,
    "densenet264": 33_337_704, "vgg11": 132_863_336, "vgg13": 133_047_848, "vgg16": 138_357_544, "vgg19": 143_667_240,
    "vgg11_bn": 132_868_840, "vgg13_bn": 133_053_736, "vgg16_bn": 138_365_992, "vgg19_bn": 143_678_248,
}  # fmt: skip
PARTS = {
    "features": (lambda: small_densenet().features, 3),
    "block": (lambda: trained(DenseBlock(2, 8, growth_rate=4)), 8),
    "transition": (lambda: trained(Transition(8, 4)), 8),
    "vgg": (small_vgg, 3),
}


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def leaves(model):
    return [(name, repr(module)) for name, module in model.named_modules() if not list(module.children())]


@pytest.mark.parametrize("name", PARAMETERS)
def test_named_models_have_torchvisions_tree(name):
    with torch.device("meta"):
        ours = getattr(bbkernels, name)()
        deepest = torchvision.models.DenseNet(32, (6, 12, 64, 48), 64)
        theirs = deepest if name == "densenet264" else getattr(torchvision.models, name)()
    assert count(ours) == PARAMETERS[name]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert leaves(ours) == leaves(theirs)


def test_the_papers_other_networks():
    with torch.device("meta"):
        assert round(count(bbkernels.DenseNet(12, (16, 16, 16), 24, num_classes=10, stem="cifar")), -5) == 800_000
        assert round(count(bbkernels.VGG(bbkernels.make_layers("C"))), -6) == 134_000_000
        plain = bbkernels.DenseNet(12, (12, 12, 12), 16, num_classes=10, stem="cifar", bottleneck=False, compression=1)
    assert round(count(plain), -5) == 1_000_000
    assert [name for name, _ in plain.features.denseblock1.denselayer1.named_children()] == ["norm1", "relu1", "conv1"]


@pytest.mark.parametrize("name", ["densenet121", "vgg11_bn"])
def test_a_seed_gives_torchvisions_weights_and_cpu_result(name):
    models = []
    for library in (bbkernels, torchvision.models):
        torch.manual_seed(3)
        models.append(getattr(library, name)(num_classes=7).eval())
    assert all(map(torch.equal, *(model.state_dict().values() for model in models)))
    x = torch.randn(1, 3, 40, 40, dtype=torch.float64)
    with bbkernels.fusion("auto"):
        assert torch.equal(models[0].double()(x), models[1].double()(x))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("weights_last", [False, True])
def test_output_has_stocks_dtype_and_memory_format(part, channels_last, weights_last):
    build, channels = PARTS[part]
    model = build().to(memory_format=torch.channels_last if weights_last else torch.contiguous_format)
    x = randn(2, channels, 20, 17, channels_last=channels_last)
    with torch.autocast(DEVICE.type, torch.float16):
        ours, theirs = model(x), stock(model, x)
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())


@pytest.mark.parametrize("part", ["features", "block", "transition"])
def test_the_output_may_be_changed_in_place(part):
    build, channels = PARTS[part]
    x = randn(2, channels, 20, 17, channels_last=True)
    assert_like_stock(build(), x, lambda model, x: results(model, x, lambda out: projection(out.mul_(2).relu_())))


@pytest.mark.parametrize("part", ["features", "block"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :, ::2, 1::3], lambda x: x.transpose(2, 3), lambda x: x[:1, :1].expand(x.shape), lambda x: x[1:]],
    ids=["strided", "transposed", "expanded", "offset"],
)
def test_any_strides_and_the_input_is_never_written(part, view):
    build, channels = PARTS[part]
    base = randn(3, channels, 35, 37, channels_last=True)
    before = base.clone()
    assert_like_stock(build().eval(), view(base))
    assert torch.equal(base, before)


@pytest.mark.parametrize("training", [False, True])
def test_an_empty_batch(training):
    assert_like_stock(small_densenet().train(training), randn(0, 3, 32, 32), lambda model, x: model(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("build", [lambda: small_densenet().features, small_vgg])
def test_nan_and_infinity_spread_as_in_stock(value, build):
    model, x = build().eval(), randn(2, 3, 96, 96)
    x[0, 1, 6, 8] = value
    with torch.no_grad():
        ours, theirs = model(x), stock(model.cpu(), x.cpu())
    assert torch.equal(ours.isfinite().cpu(), theirs.isfinite())
    assert 0 < ours.isfinite().float().mean() < 1


def test_grad_scaler_sees_an_overflow_and_skips_the_step():
    model = small_densenet()
    before, optimizer = copy.deepcopy(model.features.conv0.weight), torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**30)
    with torch.autocast(DEVICE.type, torch.float16):
        scaler.scale(model(randn(2, 3, 32, 32)).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert not model.features.conv0.weight.grad.isfinite().all()
    assert scaler.get_scale() == 2.0**29
    assert torch.equal(model.features.conv0.weight, before)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_each_norm_obeys_its_own_settings_and_updates_once(memory_efficient):
    model = small_densenet(block_config=(4, 1), memory_efficient=memory_efficient)
    first, second, third, fourth = model.features.denseblock1.values()
    first.norm1.eval(), third.norm1.eval(), third.norm2.eval()
    first.norm2.momentum, second.norm1.momentum, second.norm1.eps = None, 0.7, 0.3
    second.norm2 = nn.BatchNorm2d(32, affine=False).to(DEVICE)
    fourth.norm1 = nn.BatchNorm2d(40, track_running_stats=False).to(DEVICE).eval()
    fourth.norm2.track_running_stats = False
    for _ in range(2):
        assert_like_stock(model, randn(3, 3, 32, 32))
    assert (model.features.norm0.num_batches_tracked, first.norm1.num_batches_tracked) == (2, 0)


def test_a_module_used_twice():
    unit = trained(BNReLUConv2d(8, 8, 3))
    assert_like_stock(bbkernels.nn.FusedSequential(unit, unit), randn(2, 8, 6, 6))
    assert unit.norm.num_batches_tracked == 2


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_dropout_is_fused_seeded_and_repeats_in_the_backward_pass(memory_efficient):
    block, x = (
        trained(DenseBlock(2, 8, growth_rate=32, drop_rate=0.25, memory_efficient=memory_efficient)),
        randn(4, 8, 9, 9),
    )
    torch.manual_seed(1)
    out, gradients = results(block, x)
    assert (out[:, 8:] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(block(x) == 0, out == 0)
    torch.manual_seed(1)
    assert torch.equal(block(x), out)
    for layer, kept in zip(block.values(), (out[:, 8:] != 0).chunk(2, 1), strict=True):
        layer.drop_rate = 0.0
        layer.register_forward_hook(lambda _, __, new, kept=kept: new * kept / 0.75)
    assert_close((out, gradients), stock(results, block, x))


def test_dropout_of_everything_and_none_in_eval_mode():
    block, x = trained(DenseBlock(2, 8, growth_rate=4, drop_rate=1.0)), randn(2, 8, 5, 5)
    assert_like_stock(block, x)
    assert_like_stock(block.eval(), x)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_without_gradients(context, training):
    with context():
        assert_like_stock(small_densenet().train(training), randn(2, 3, 32, 32), lambda model, x: model(x))


def test_half_weights_with_float32_norms():
    model = small_densenet().half()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.float()
    x = randn(4, 3, 32, 32, dtype=torch.float16)
    assert_accurate(model, x)


def test_weights_that_start_anywhere_in_a_flat_buffer():
    model = small_densenet(growth_rate=32, num_init_features=64).half().to(memory_format=torch.channels_last).eval()
    x = randn(2, 3, 32, 32, dtype=torch.float16)
    before = results(model, x)
    for weight in model.features.parameters():
        weight.data = (
            weight.new_empty(weight.numel() + 1).as_strided(weight.shape, weight.stride(), 1).copy_(weight.data)
        )
    torch.testing.assert_close(results(model, x), before, rtol=0, atol=0)


def test_far_less_is_saved_for_the_backward_pass(poisoned_memory):
    poisoned_memory.undo()
    x = randn(2, 3, 64, 64)
    plain, recomputing = (small_densenet(block_config=(8, 8), memory_efficient=flag) for flag in (False, True))
    assert (
        saved_bytes(recomputing, x, "strict") * 1.5
        < saved_bytes(plain, x, "strict")
        < saved_bytes(plain, x, "off") / 2.5
    )


def test_memory_efficient_brings_the_shared_buffer_to_any_device():
    model, x = (
        small_densenet(block_config=(8,), memory_efficient=True).cpu().double(),
        torch.randn(2, 3, 32, 32).double(),
    )
    with pytest.raises(bbkernels.FusionError, match="shared buffer"):
        model(x)
    with bbkernels.fusion("auto"):
        assert_like_stock(model, x)
    usual = small_densenet(block_config=(8,)).cpu().double()
    assert saved_bytes(model, x, "auto") < saved_bytes(usual, x, "auto") / 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    model, x = small_densenet().eval(), randn(1, 3, 32, 32)
    before = model(x)
    twin = duplicate(model)
    model.features.conv0.weight.data.zero_()
    assert torch.equal(twin(x), before)
    assert not unfused(twin, x)


def test_built_on_meta_then_loaded():
    model, x, file = small_densenet().eval(), randn(1, 3, 32, 32), io.BytesIO()
    torch.save(model.state_dict(), file)
    with torch.device("meta"), bbkernels.fusion("auto"):
        empty = bbkernels.DenseNet(8, (2, 2), 16, num_classes=5).eval()
        assert empty(torch.empty(1, 3, 32, 32)).shape == (1, 5)
    empty.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert torch.equal(empty(x), model(x))


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    import gc
    import weakref

    model = small_densenet()
    model(randn(2, 3, 32, 32)), model.features.denseblock1(randn(2, 16, 4, 4))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_the_package_works_without_triton_or_torchvision():
    program = """
import sys
sys.modules["triton"] = sys.modules["torchvision"] = None
import torch, bbkernels
model, x = bbkernels.DenseNet(4, (2,), 8, memory_efficient=True), torch.randn(2, 3, 32, 32)
model(x).sum().backward()
print(bbkernels.explain(model, x))
"""
    environment = os.environ | {SUPPLIER_VARIABLE: ""}  # the simulator needs Triton
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "Triton is not installed" in printed


def test_a_first_call_does_not_import_pytorchs_compiler():
    """That alone takes longer than the rest of the call."""
    program = f"""
import sys, torch, bbkernels
x = torch.randn(2, 3, 16, 16, device="{DEVICE}")
for model in (bbkernels.DenseNet(4, (1, 1), 8), bbkernels.make_layers([8, "M", 8])):
    with bbkernels.fusion("strict"):
        model.to(x)(x).sum().backward()
print(sorted({{"sympy", "torch._dynamo"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
