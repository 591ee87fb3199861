"""What the rules need to know about a device."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90; 0 for Triton's interpreter
    processors: int
    shared_memory: int  # the most that one program may use, in bytes
    hopper_kernels: bool = False

    @property
    def interpreted(self) -> bool:
        return self.capability == 0

    @property
    def multiplies(self) -> bool:
        """Whether our kernels compute convolutions. Before sm_80 Triton leaves the tensor cores idle, so cuDNN does."""
        return self.interpreted or self.capability >= 80

    @property
    def operands_in_registers(self) -> bool:
        """Whether products use `mma.sync`, where each warp first loads both operands from shared memory."""
        return not 90 <= self.capability < 120

    @property
    def tensor_memory(self) -> int:
        """The columns that one program may use. Only the Blackwell chips from sm_100 to sm_110 have any."""
        return 512 if 100 <= self.capability < 120 else 0


INTERPRETER = Chip(0, 1, 1 << 40)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")  # as Triton reads it
