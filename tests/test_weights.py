"""Checkpoints as people really save them load whole, or not at all."""

import enum
import os
import pickle
import re

import pytest
import safetensors.torch
import torch
import torchvision
from helpers import DEVICE, ON_GPU, assert_accurate

import bbkernels
from bbkernels.cli.verify import IMAGENET, load_photos
from bbkernels.models import weights
from bbkernels.models.weights import Checkpoint


@pytest.fixture(scope="module")
def state():
    return dict(torchvision.models.densenet121(num_classes=14).state_dict())


def rekeyed(state, rename):
    return {rename(key): value for key, value in state.items()}


def without_counters(state):
    return {key: value for key, value in state.items() if "num_batches" not in key}


FORMS = {
    "plain": lambda state: state,
    "old": lambda state: rekeyed(
        without_counters(state), lambda key: re.sub(r"(layer\d+\.\w+)([12])\.", r"\1.\2.", key)
    ),
    "DataParallel": lambda state: rekeyed(state, lambda key: f"module.{key}"),
    "compiled in DDP": lambda state: rekeyed(state, lambda key: f"_orig_mod.module.{key}"),
    "compiled features": lambda state: rekeyed(state, lambda key: key.replace("features.", "features._orig_mod.")),
    "trainer": lambda state: {"epoch": 3, "state_dict": rekeyed(state, lambda key: f"model.{key}")},
    "wrapper": lambda state: rekeyed(state, lambda key: f"module.backbone.{key}"),
    "wrapper named features": lambda state: rekeyed(state, lambda key: f"features.{key}"),
    "sigmoid head": lambda state: rekeyed(state, lambda key: "net." + key.replace("classifier.", "classifier.0.")),
    "dropout head": lambda state: rekeyed(state, lambda key: key.replace("classifier.", "classifier.1.")),
    "nested": lambda state: {"model": state, "optimizer": {"lr": 0.1}},
    "named nest": lambda state: {"model": "densenet121", "model_state_dict": state},
}


def assert_holds(model, state):
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_checkpoints_load(form, state, tmp_path):
    torch.save(FORMS[form](state), tmp_path / "my weights.pth")
    assert_holds(bbkernels.DenseNet121(weights=str(tmp_path / "my weights.pth")), state)


def test_safetensors_and_a_folder_of_them(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert_holds(bbkernels.DenseNet121(weights=tmp_path / "model.safetensors"), state)
    assert_holds(bbkernels.DenseNet121(weights=tmp_path), state)


def test_our_checkpoint_loads_into_torchvision(state):
    torchvision.models.densenet121().load_state_dict(bbkernels.DenseNet121().state_dict())


def test_a_mismatch_names_the_keys_and_loads_nothing(state):
    model = bbkernels.DenseNet121()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    broken = {key: value for key, value in state.items() if key != "features.norm5.bias"} | {"extra": torch.ones(1)}
    with pytest.raises(
        RuntimeError, match=r"(?s)missing: features.norm5.bias.*unexpected: extra.*classifier.weight is \[14"
    ):
        Checkpoint("file", broken).load_into(model)
    assert_holds(model, before)


class Payload:
    pass


def test_a_file_that_would_run_code_is_refused(tmp_path):
    torch.save({"state_dict": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(pickle.UnpicklingError, match=r"weights\.pt holds a pickled \S*Payload"):
        bbkernels.DenseNet121(weights=tmp_path / "weights.pt")


def test_a_suffix_in_capitals(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "MODEL.SAFETENSORS")
    assert_holds(bbkernels.DenseNet121(weights=tmp_path / "MODEL.SAFETENSORS"), state)


def test_a_head_of_two_layers_is_not_taken_for_one(state):
    tensors = rekeyed(state, lambda key: key.replace("classifier.", "classifier.2.")) | {
        "classifier.0.bias": torch.ones(3)
    }
    assert Checkpoint("file", tensors).with_plain_head().tensors.keys() == tensors.keys()


@pytest.mark.parametrize("name", ["cut.pth", "cut.safetensors", "legacy.pt"])
@pytest.mark.parametrize(("kept", "cause"), [(0, "is empty"), (0.01, "is truncated"), (0.9, "is truncated")])
def test_a_truncated_file_is_named(name, kept, cause, tmp_path):
    path, tensors = tmp_path / name, {"weight": torch.ones(1000)}
    if name.endswith("safetensors"):
        safetensors.torch.save_file(tensors, path)
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=name != "legacy.pt")
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        bbkernels.DenseNet121(weights=path)


def test_an_id_reaches_the_hub_beside_a_folder_of_its_name(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timm").mkdir(), (tmp_path / "lab").mkdir()
    torch.save(state, tmp_path / "fetched.pth")
    asked = []
    monkeypatch.setattr(weights, "download", lambda name: asked.append(name) or tmp_path / "fetched.pth")
    for name in ("timm/densenet121.tv_in1k", "hf://lab/chest.pt"):
        bbkernels.DenseNet121(weights=name)
    assert asked == ["timm/densenet121.tv_in1k", "lab/chest.pt"]


@pytest.mark.parametrize("name", ["", "old/best.pth", "old/BEST.PTH", "old/best.pkl", "runs/best", "nonsense", "a/b/c"])
def test_a_missing_file_is_named_and_never_sought_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "model.safetensors").write_text("a stray file")
    monkeypatch.setattr(weights, "download", lambda _: pytest.fail("asked the Hub"))
    with pytest.raises(FileNotFoundError, match=f"weights={name!r} is not a file"):
        bbkernels.DenseNet121(weights=name)


@pytest.mark.parametrize(
    "keywords",
    [
        {"weights": IMAGENET},
        {"weights": "DEFAULT"},
        {"weights": "IMAGENET1K_V1"},
        {"pretrained": True},
        {"weights": True},
    ],
)
def test_torchvisions_names_go_through_torchvision(keywords, state, monkeypatch):
    asked = []
    monkeypatch.setattr(type(IMAGENET), "get_state_dict", lambda self, **_: asked.append(self) or FORMS["old"](state))
    assert_holds(bbkernels.densenet121(**keywords), state)
    assert asked == [bbkernels.DenseNet121_Weights.DEFAULT]


def test_weights_of_another_model_or_of_none():
    assert issubclass(bbkernels.VGG16_BN_Weights, enum.Enum)
    with pytest.raises(TypeError, match="DenseNet121_Weights"):
        bbkernels.DenseNet121(weights=bbkernels.VGG16_Weights.DEFAULT)
    with pytest.raises(ValueError, match="DenseNet264_Weights"):
        bbkernels.DenseNet264(pretrained=True)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "score"), [("densenet121", 0.662), pytest.param("vgg16", 0.582, marks=pytest.mark.slow)]
)
def test_the_pretrained_model_sees_an_egyptian_cat(name, score):
    model = getattr(bbkernels, name)(weights=f"timm/{name}.tv_in1k").to(DEVICE).eval()
    with torch.no_grad():
        best, label = model(load_photos([]).to(DEVICE)).softmax(1).max(1)
    assert IMAGENET.meta["categories"][label] == "Egyptian cat"
    assert best.item() == pytest.approx(score, abs=0.002)


@pytest.mark.download
@pytest.mark.parametrize("training", [False, True])
def test_accuracy_with_trained_weights(training):
    model = bbkernels.DenseNet121(weights="timm/densenet121.tv_in1k").to(DEVICE).train(training)
    photo, size = load_photos([]).to(DEVICE), 224 if ON_GPU else 64
    x = torch.nn.functional.interpolate(torch.cat([photo, photo.flip(3), photo.flip(2)]), size)
    assert_accurate(model, x.requires_grad_(), torch.bfloat16)
