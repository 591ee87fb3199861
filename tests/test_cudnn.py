"""NaN through cuDNN's fused convolution and ReLU, which no document promises. The simulator only rehearses these."""

import pytest
import torch
from helpers import DEVICE, ON_GPU, every_dtype, kernels_of, randn, stock, trained
from torch import nn

from bbkernels.nn import FusedSequential

pytestmark = pytest.mark.compiled
#: cuDNN chooses other kernels for other sizes, and when it may time them.
every_size = pytest.mark.parametrize("shape", [(1, 256, 7, 9), (32, 256, 28, 28)] if ON_GPU else [(1, 256, 7, 9)])


@pytest.fixture(autouse=True, params=[False, True], ids=["heuristic", "benchmark"])
def _cudnn_choice(request, poisoned_memory):
    poisoned_memory.undo()
    with torch.backends.cudnn.flags(enabled=True, benchmark=request.param), torch.no_grad():
        yield


def layer_and_input(shape, dtype):
    model = trained(FusedSequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU())).to(dtype)
    x = randn(*shape, dtype=dtype, channels_last=True)
    assert kernels_of(model, x) == {"cudnn_conv_relu"}
    return model, x


@every_size
@every_dtype
def test_nan_passes_through_cudnns_fused_relu(shape, dtype):
    model, x = layer_and_input(shape, dtype)
    x[0, 5, 3, 4] = torch.nan
    ours, theirs = model(x).isnan(), stock(model, x).isnan()
    assert ours[0, :, 2:5, 3:6].all()
    # A Winograd or FFT convolution spreads it further, in stock too, but never to another image.
    assert not ours[1:].any() and not theirs[1:].any()


@every_size
@every_dtype
def test_stale_nan_in_the_output_of_cudnns_fused_relu_is_not_read(shape, dtype):
    """PyTorch gives cuDNN the uninitialized output as a term to add, with a factor of zero."""
    model, x = layer_and_input(shape, dtype)
    clean = model(x)
    torch.cuda.empty_cache()
    stale = [torch.full(shape, torch.nan, dtype=dtype, device=DEVICE) for _ in range(16)]
    kept, freed = stale[::2], {tensor.data_ptr() for tensor in stale[1::2]}  # gaps of just the output's size
    del stale
    outputs = [model(x) for _ in kept]
    assert not ON_GPU or any(out.data_ptr() in freed for out in outputs), "no output reused the poisoned memory"
    for out in outputs:
        torch.testing.assert_close(out, clean)
