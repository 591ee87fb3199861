"""Lets PyTorch's own SyncBatchNorm run on CPU tensors, by supplying the five operators that only CUDA has."""

import inspect

import torch

LIBRARY = torch.library.Library("aten", "IMPL")


def axes(x):
    return 0, *range(2, x.dim())


def spread(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x, axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    total, counts = counts.sum(), counts[:, None]
    mean = (counts * means).sum(0) / total
    variance = (counts * (inverses**-2 - eps + (means - mean) ** 2)).sum(0) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    return (x - spread(mean, x)) * spread(inverse * weight, x) + spread(bias, x)


def batch_norm_backward_reduce(gradient, x, mean, inverse, *_):
    plain, weighted = gradient.sum(axes(x)), (gradient * (x - spread(mean, x))).sum(axes(x))
    return plain, weighted, weighted * inverse, plain.clone()


def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, plain, weighted, counts):
    correction = spread(plain, x) + (x - spread(mean, x)) * spread(weighted * inverse**2, x)
    return (gradient - correction / counts.sum()) * spread(inverse * weight, x)


def install():
    for function in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        LIBRARY.impl(function.__name__, function, "CPU")
    # The module lets a plug-in's device through, and DDP only checks.
    plug_in, module = torch._C._get_privateuse1_backend_name(), torch.nn.SyncBatchNorm.__module__
    torch._C._get_privateuse1_backend_name = lambda: (
        "cpu" if inspect.currentframe().f_back.f_globals["__name__"] == module else plug_in
    )
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
