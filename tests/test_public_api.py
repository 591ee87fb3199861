"""What `help`, `inspect.signature` and a type checker show of each public name."""

import inspect
import pydoc
import re
from importlib import resources

import pytest
import torch

import bbkernels
from bbkernels.nn.explanation import Explanation
from bbkernels.nn.survey import Row
from bbkernels.tuning.report import TuningReport

PUBLIC = {name: getattr(module, name) for module in (bbkernels, bbkernels.nn) for name in module.__all__}
PUBLIC |= {"Explanation": Explanation, "Row": Row, "TuningReport": TuningReport}
WITHOUT_ARGUMENTS = {"nn", "FusionError", "FusionWarning", "TuningWarning"}
NAMED_MODELS = [name for name in PUBLIC if re.match(r"(DenseNet|VGG)\d", name)]


def documented_arguments(docstring):
    section = docstring.partition("\nArgs:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)


def defaults(model):
    return {name: parameter.default for name, parameter in inspect.signature(model).parameters.items()}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_itself_and_each_argument(name):
    public = PUBLIC[name]
    assert public.__doc__
    if name not in WITHOUT_ARGUMENTS:
        assert documented_arguments(inspect.cleandoc(public.__doc__)) == list(inspect.signature(public).parameters)


def test_help_shows_a_named_models_arguments():
    shown = pydoc.render_doc(bbkernels.DenseNet121)
    assert "DenseNet-121" in shown
    assert "num_classes: outputs of the classifier" in shown


@pytest.mark.parametrize("name", NAMED_MODELS)
def test_a_named_model_shows_its_familys_keywords_with_their_defaults(name):
    family = bbkernels.VGG if name.startswith("VGG") else bbkernels.DenseNet
    fixed_by_the_name = {"features", "growth_rate", "block_config", "num_init_features"}
    expected = {key: value for key, value in defaults(family).items() if key not in fixed_by_the_name}
    expected |= {"weights": None, "progress": True, "pretrained": False, "num_classes": None}
    assert defaults(PUBLIC[name]) == expected


def test_a_named_densenet_obeys_its_keywords():
    keywords = {"num_classes": 7, "drop_rate": 0.1, "memory_efficient": True, "bn_size": 2, "compression": 0.25}
    keywords |= {"stem": "cifar", "in_channels": 1}
    for bottleneck in (True, False):
        with torch.device("meta"):
            named = bbkernels.DenseNet121(bottleneck=bottleneck, **keywords)
            general = bbkernels.DenseNet(bottleneck=bottleneck, **keywords)
        assert repr(list(named.children())) == repr(list(general.children()))
        layer = named.features.denseblock1.denselayer1
        assert (layer.drop_rate, layer.memory_efficient) == (0.1, True)


def test_a_named_vgg_obeys_its_keywords(monkeypatch):
    monkeypatch.delattr(torch.nn.init, "kaiming_normal_")
    with torch.device("meta"):
        model = bbkernels.VGG11(init_weights=False, dropout=0.1)
    assert (model.classifier[2].p, model.classifier[6].out_features) == (0.1, 1000)


def test_type_checkers_are_told_to_read_our_annotations():
    assert resources.files(bbkernels).joinpath("py.typed").is_file()
