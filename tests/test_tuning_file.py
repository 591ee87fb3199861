"""The file of tuned choices, and what recording makes of it."""

import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from compile_for import CHIPS

import bbkernels
from bbkernels.kernels import tuning_file
from bbkernels.kernels.backend import Backend, Precision
from bbkernels.kernels.choice import Chooser, candidates
from bbkernels.kernels.operands import IDENTITY, Sink, channels_last_strides, square_filter
from bbkernels.kernels.runtime.recording import Layout

GPU = "NVIDIA GeForce RTX 4090"
pytestmark = pytest.mark.usefixtures("cache_folder")


def write(content):
    path = tuning_file.user_file(GPU)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def test_saving_adds_to_what_is_there_and_each_gpu_has_its_own(cache_folder):
    tuning_file.save(GPU, {"a": "1", "b": "2"})
    tuning_file.save(GPU, {"b": "3"})
    assert tuning_file.choices_for(GPU) == {"a": "1", "b": "3"}
    assert tuning_file.choices_for("NVIDIA L4") == {}
    saved = json.loads((cache_folder / "geforce-rtx-4090.json").read_text())
    assert saved == {"format": 1, "gpu": GPU, "choices": {"a": "1", "b": "3"}}


def test_the_users_choices_go_over_the_shipped_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_file, "SHIPPED", tmp_path)
    tuning_file.shipped_file(GPU).write_text('{"format": 1, "choices": {"a": "shipped", "b": "shipped"}}')
    tuning_file.save(GPU, {"b": "mine"})
    assert tuning_file.choices_for(GPU) == {"a": "shipped", "b": "mine"}


def test_the_shipped_files_are_readable():
    assert all(tuning_file.read(path) for path in tuning_file.SHIPPED.glob("*.json"))


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BBKERNELS_CACHE", "~/mine")
    assert tuning_file.cache_folder() == tmp_path / "mine"
    monkeypatch.setenv("BBKERNELS_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning_file.cache_folder() == tmp_path / ".cache" / "bbkernels"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved(encoding):
    write('{\r\n"format": 1, "choices": {"a": "1"}}\r\n'.encode(encoding))
    assert tuning_file.choices_for(GPU) == {"a": "1"}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "choi',
        b"\xff\xfe\xfd",
        b"[]",
        b'{"format": 0, "choices": {}}',
        b'{"format": 1, "choices": {"a": 1}}',
    ],
)
def test_a_damaged_or_outdated_file_is_set_aside_whole(content, cache_folder):
    path = write(content)
    with pytest.warns(bbkernels.TuningWarning, match="geforce-rtx-4090.json"):
        assert tuning_file.choices_for(GPU) == {}
    assert not path.exists()
    assert [aside.read_bytes() for aside in cache_folder.glob("*set-aside*")] == [content]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tuning_file.save(GPU, {"a": "1"})
        assert tuning_file.choices_for(GPU) == {"a": "1"}


def test_a_file_that_cannot_be_opened_only_warns():
    tuning_file.user_file(GPU).mkdir(parents=True)
    with pytest.warns(bbkernels.TuningWarning):
        assert tuning_file.choices_for(GPU) == {}


def save_many(rank):
    for index in range(20):
        tuning_file.save(GPU, {f"{rank} {index}": "1"})
        assert f"{rank} {index}" in tuning_file.choices_for(GPU)


def test_ranks_that_write_at_once_lose_nothing():
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        list(pool.map(save_many, range(4)))
    assert len(tuning_file.choices_for(GPU)) == 80


def decide(tuned, batch=64, inputs=200, outputs=96, chip=CHIPS[89]):
    def schedule(k, tensors):
        k.conv(tensors[0], IDENTITY, square_filter(tensors[1]), Sink(k.image((batch, outputs, 28, 28))))
        return {}

    shapes = (batch, inputs, 28, 28), (outputs, inputs, 1, 1)
    layouts = [Layout(shape, channels_last_strides(shape), torch.float16) for shape in shapes]
    backend = Backend(torch.device("meta"), Precision(torch.float16), chip)
    (decision,) = backend.record(schedule, layouts, Chooser(chip, tuned)).decisions
    return decision


def test_nearby_sizes_share_a_choice_and_distant_ones_do_not():
    untuned = decide({})
    assert untuned.problem == decide({}).problem and hash(untuned.problem) == hash(decide({}).problem)
    other = list(candidates(untuned.problem, CHIPS[89]))[-1].name
    tuned = {untuned.problem_class: other}
    assert other != untuned.candidate.name
    assert decide(tuned).candidate.name == decide(tuned, batch=50, inputs=232).candidate.name == other
    assert not decide(tuned, batch=8).tuned and not decide(tuned, inputs=512).tuned


@pytest.mark.parametrize("name", ["hopper_bottleneck", "conv pixels=3", "a kernel of another release"])
def test_a_choice_that_the_problem_does_not_list_leaves_it_to_the_rules(name):
    untuned = decide({})
    assert decide({untuned.problem_class: name}) == untuned
