"""PyTorch's private names are spelled in bbkernels/private.py alone, so that an upgrade has one file to check."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import bbkernels

PACKAGE = Path(bbkernels.__file__).parent
PRIVATE_WORD = re.compile(r"\b_[A-Za-z]\w*")
PRIVATE_PATH = re.compile(r"\btorch(\.\w+)*[.:]_[A-Za-z]\w*")
#: Refused everywhere, since `self` may be a module.
MODULE_NAMES = {*dir(nn.Conv2d(1, 1, 1)), *dir(nn.BatchNorm2d(1)), *dir(nn.Sequential()), "_orig_mod"}
#: Refused except on `self`, where a class of ours may have an attribute of the same name.
OTHER_NAMES = {*dir(torch.Tensor), "_convolution", "_dynamo_marked_constant"}


def spellings(tree):
    """Each line number with a name, a dotted path or a string that is on that line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Name):
            yield node.lineno, node.id
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.lineno, node.value
        elif isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)


def is_private(text):
    words = set(PRIVATE_WORD.findall(text))
    not_on_self = {word for word in words if f"self.{word}" not in text}
    return bool(PRIVATE_PATH.search(text) or words & MODULE_NAMES or not_on_self & OTHER_NAMES)


def private_names(source):
    return [f"{line}: {text}" for line, text in spellings(ast.parse(source)) if is_private(text)]


def test_only_private_py_spells_a_private_name_of_pytorchs():
    files = set(PACKAGE.rglob("*.py")) - {PACKAGE / "private.py"}
    found = [f"{file}:{name}" for file in sorted(files) for name in private_names(file.read_text())]
    assert not found, "Move these to bbkernels/private.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "self._modules.items()",
        "module._compiled_call_impl",
        "tensor._base",
        "class Block: _version = 2",
        "getattr(module, '_forward_hooks')",
        "name.replace('._orig_mod', '')",
        "torch._inductor.config",
        "home = 'torch._jit_internal'",
        "import torch._dynamo",
        "from torch.utils import _pytree",
    ],
)
def test_the_scan_sees_each_way_to_spell_one(source):
    assert private_names(source)
