import torch
from ..kernels.chip import why_no_kernels
def convolutions_allow_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"
