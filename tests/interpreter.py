"""Teaches Triton's interpreter bfloat16, which it otherwise gets silently wrong, and speeds it up."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def mend():
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self, source, kind):
        if kind.scalar != tl.bfloat16:
            return cast(self, widen(source), kind)
        values = torch.from_numpy(np.array(widen(source).data, dtype=np.float32))
        return TensorHandle(values.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def call_from_kernel(self, *arguments, **keywords):
        # Triton patches its whole language again on each such call, though the launch has done so.
        if not self.fn.__module__.startswith("bbkernels"):
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **keywords)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    InterpretedFunction.__call__ = call_from_kernel

    from bbkernels.kernels.runtime import gpu

    gpu.INTERPRETER_DTYPES += (torch.bfloat16,)
