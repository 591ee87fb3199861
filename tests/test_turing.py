"""On sm_75 cuDNN takes every convolution, and Triton the rest."""

import pytest
import torch
from helpers import COMPILED, DEVICE, assert_accurate, randn, small_densenet
from test_accuracy import NETWORKS

import bbkernels
from bbkernels.kernels.runtime.gpu import gpu_of
from bbkernels.kernels.runtime.tally import kernels_run

ON_TURING = COMPILED and gpu_of(DEVICE).chip.capability == 75
pytestmark = [pytest.mark.geometry, pytest.mark.skipif(not ON_TURING, reason="needs sm_75")]
OUR_PRODUCTS = {"conv", "thin_conv", "conv_backward", "weight_gradient", "image_weight_gradient"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("network", ["densenet", "growth 12", "recomputing", "plain and odd", "vgg", "vgg-bn"])
def test_networks(network, dtype):
    build, shape = NETWORKS[network]
    if network == "vgg-bn":  # in a smaller image, a few flipped ReLUs decide the error, ours and stock's
        shape = (6, 3, 46, 51)
    with kernels_run() as kernels:
        assert_accurate(build(), randn(*shape), dtype)
        assert_accurate(build().eval(), randn(*shape).requires_grad_(), dtype)
        assert_accurate(build().eval().to(dtype), randn(*shape, dtype=dtype, channels_last=True), backward=False)
    assert "cudnn_conv" in kernels and OUR_PRODUCTS.isdisjoint(kernels)


def test_bfloat16_falls_back():
    with pytest.raises(bbkernels.FusionError, match="bfloat16 needs sm_80"):
        small_densenet().bfloat16()(randn(2, 3, 20, 20, dtype=torch.bfloat16))
