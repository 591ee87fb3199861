"""Finds a checkpoint, brings its keys to torchvision's, and loads it whole or not at all."""

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

Weights = enum.Enum | str | os.PathLike[str] | bool | None

ENUM_NAME = re.compile(r"(\w+_Weights\.)?(DEFAULT|IMAGENET1K_\w+)")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
RENAMES = (
    (r"(^|\.)_orig_mod\.", r"\1"),
    (r"^((module|model)\.)+", ""),
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),
    (r"^pre_logits\.fc1\.", "classifier.0."),
    (r"^pre_logits\.fc2\.", "classifier.3."),
    (r"^head\.fc\.", "classifier.6."),
)
SHOWN_KEYS = 5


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
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def download(repository: str) -> Path:
    import huggingface_hub  # noqa: PLC0415 - slow to import

    return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))


def torchvision_keys(contents: Any, source: str) -> dict[str, Tensor]:
    while isinstance(contents, Mapping) and (
        nests := [key for key in ("state_dict", "model_state_dict", "model") if key in contents]
    ):
        contents = contents[nests[0]]
    if not isinstance(contents, Mapping):
        raise ValueError(f"{source} holds a {type(contents).__name__}; expected a state_dict")
    renamed = {}
    for original, value in contents.items():
        key = str(original)
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if key in renamed:
            raise ValueError(f"{source} holds {key} twice, once as {original}")
        # timm's VGG keeps its first linear layers as convolutions.
        renamed[key] = value.flatten(1) if key.startswith("classifier") and getattr(value, "ndim", 0) == 4 else value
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
        elif (path := Path(weights).expanduser()).exists():
            contents = read(path / "model.safetensors" if path.is_dir() else path)
        elif isinstance(weights, str) and HUB_ID.fullmatch(weights) and path.suffix not in FILE_SUFFIXES:
            contents = read(download(weights))
        else:
            raise FileNotFoundError(
                f"weights={weights!r} is not a file, a Hugging Face id such as 'timm/densenet121.tv_in1k', "
                "or a torchvision name such as 'DEFAULT'"
            )
        return Checkpoint(str(weights), torchvision_keys(contents, str(weights)))

    def sizes(self, head: str) -> dict[str, Any]:
        """The constructor's arguments that the checkpoint decides, unless the caller gives them."""
        weight = self.tensors.get(f"{head}.weight")
        return {} if weight is None else {"num_classes": len(weight)}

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
