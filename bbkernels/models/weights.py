"""Finds a checkpoint, brings its keys to torchvision's, and loads it whole or not at all."""

import enum
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .. import private

Weights = enum.Enum | str | os.PathLike[str] | bool | None

ENUM_NAME = re.compile(r"(\w+_Weights\.)?(DEFAULT|IMAGENET1K_\w+)")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_PREFIX = "hf://"
FILE_SUFFIX = re.compile(
    r"\.(pt2?|pth|pyt|tar|t?gz|xz|bz2|zip|ckpt|chkpt|bin|safetensors|pkl|pickle|model|weights|dat|h5|npz|onnx|t7)\b",
    re.I,
)
RENAMES = (
    (rf"(^|\.){private.COMPILED_CHILD}\.", r"\1"),
    (r"^((module|model)\.)+", ""),
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),
    (r"^pre_logits\.fc1\.", "classifier.0."),
    (r"^pre_logits\.fc2\.", "classifier.3."),
    (r"^head\.fc\.", "classifier.6."),
)
SHOWN_KEYS = 5
IMAGENET_CLASSES = 1000


def torchvision_enum(name: str) -> Any:
    try:
        import torchvision.models  # noqa: PLC0415 - optional
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} comes from torchvision, which is not installed. Install it, or pass a Hugging Face id or a file"
        ) from error
    if not hasattr(torchvision.models, name):
        raise ValueError(f"torchvision has no {name}; pass a Hugging Face id or a file")
    return getattr(torchvision.models, name)


def read(path: Path) -> Any:
    with path.open("rb") as file:  # so that an OSError names the file
        if not file.read(1):
            raise ValueError(f"{path} is empty")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file makes the unpickler raise nearly anything
        if unsafe := re.search(r"GLOBAL (\S+)", str(error)):
            raise pickle.UnpicklingError(
                f"{path} holds a pickled {unsafe[1]}, and loading that could run any code. If you trust the file, "
                "load it with torch.load(weights_only=False) and save its state_dict alone"
            ) from error
        cause = type(error).__name__
        if not isinstance(error, pickle.UnpicklingError):
            cause += f": {error}"
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint ({cause})") from error


def hub_id(weights: str) -> str | None:
    """None for what looks like a file, whose name is not to leave the machine."""
    if weights.startswith(HUB_PREFIX):
        return weights.removeprefix(HUB_PREFIX)
    folder = weights.partition("/")[0]
    local = FILE_SUFFIX.search(weights) or (folder != "timm" and os.path.isdir(folder))
    return weights if HUB_ID.fullmatch(weights) and not local else None


def download(repository: str) -> Path:
    import huggingface_hub  # noqa: PLC0415 - slow to import

    return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))


def common_prefix(keys: list[str]) -> str:
    """The wrappers around the model, such as "module.backbone."."""
    first = next((key for key in keys if ".features." in key), "")
    candidates = [first[: found.start()] for found in re.finditer(r"(?<=\.)features\.", first)]
    return max((prefix for prefix in candidates if all(key.startswith(prefix) for key in keys)), key=len, default="")


def unnested(contents: Any) -> Any:
    """The `state_dict` inside a training checkpoint."""
    if isinstance(contents, Mapping):
        for key in ("state_dict", "model_state_dict", "model"):
            if key in contents:
                return unnested(contents[key])
    return contents


def torchvision_keys(contents: Any, source: str) -> dict[str, Tensor]:
    contents = unnested(contents)
    if not isinstance(contents, Mapping):
        raise ValueError(f"{source} holds a {type(contents).__name__}; expected a state_dict")
    renamed = {}
    prefix = common_prefix(list(map(str, contents)))
    for original, value in contents.items():
        key = str(original).removeprefix(prefix)
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if key in renamed:
            raise ValueError(f"{source} holds {key} twice, once as {original}")
        # timm's VGG keeps its first linear layers as convolutions.
        if key.startswith("classifier") and getattr(value, "ndim", 0) == 4:
            value = value.flatten(1)
        renamed[key] = value
    return renamed


def listed(title: str, keys: list[str]) -> str:
    more = f" and {len(keys) - SHOWN_KEYS} more" if len(keys) > SHOWN_KEYS else ""
    return f"\n  {title}: {', '.join(keys[:SHOWN_KEYS])}{more}" if keys else ""


@dataclass(frozen=True)
class Checkpoint:
    source: str
    tensors: dict[str, Tensor]

    @staticmethod
    def find(kind: type, weights: Weights, pretrained: bool, progress: bool) -> "Checkpoint | None":
        if weights is True or (pretrained and not weights):
            weights = "IMAGENET1K_V1"
        if weights is None or weights is False:
            return None
        if isinstance(weights, enum.Enum) or (isinstance(weights, str) and ENUM_NAME.fullmatch(weights)):
            name = next(base.__name__ for base in kind.__mro__ if base.__module__.startswith("bbkernels."))
            chosen = torchvision_enum(f"{name}_Weights").verify(weights)
            contents = chosen.get_state_dict(progress=progress, check_hash=True, weights_only=True)
        elif weights != "" and Path(weights).expanduser().exists():
            path = Path(weights).expanduser()
            contents = read(path / "model.safetensors" if path.is_dir() else path)
        elif isinstance(weights, str) and (repository := hub_id(weights)):
            contents = read(download(repository))
        else:
            raise FileNotFoundError(
                f"weights={weights!r} is not a file, a Hugging Face id such as 'timm/densenet121.tv_in1k', "
                f"or a torchvision name such as 'DEFAULT'. An id that looks like a file needs {HUB_PREFIX} before it"
            )
        return Checkpoint(str(weights), torchvision_keys(contents, str(weights)))

    def with_plain_head(self) -> "Checkpoint":
        """For a DenseNet whose classifier was one linear layer in a sequence, as with a sigmoid after it."""
        matches = [re.match(r"classifier\.(\d+\.)?", key) for key in self.tensors]
        heads = {match[0] for match in matches if match}
        if len(heads) != 1:
            return self
        (head,) = heads
        return Checkpoint(self.source, {key.replace(head, "classifier."): value for key, value in self.tensors.items()})

    def load_into(self, model: nn.Module) -> None:
        own = model.state_dict()
        tensors = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")} | self.tensors
        misshapen = [
            f"{key} is {list(getattr(tensors[key], 'shape', ()))}, not {list(value.shape)}"
            for key, value in own.items()
            if key in tensors and getattr(tensors[key], "shape", None) != value.shape
        ]
        problems = (
            listed("missing", [key for key in own if key not in tensors])
            + listed("unexpected", [key for key in tensors if key not in own])
            + listed("wrong shape", misshapen)
        )
        if problems:
            raise RuntimeError(f"{self.source} does not fit {type(model).__name__}, so nothing was loaded.{problems}")
        model.load_state_dict(tensors)


def count_classes(checkpoint: Checkpoint | None, head: str) -> int:
    """The outputs of the checkpoint's linear layer `head`, or ImageNet's classes if there is none."""
    weight = checkpoint.tensors.get(f"{head}.weight") if checkpoint else None
    return IMAGENET_CLASSES if weight is None else len(weight)
