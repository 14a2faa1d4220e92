"""What raises while it is measured is left out, and the plan goes on."""

import functools

import pytest
import torch
import torch.nn.functional as F
from checks import assert_trains_as_eager, capture, train
from models import Lambda, Scored, convnet, images
from torch import nn

import checkmate_py as cm
from checkmate_py._capture import folding
from checkmate_py._rewrites.slicing import row_slices
from checkmate_py._variants import bit_kernels, bits, convolution, im2col


def breaking(function, when=lambda *args: True):
    @functools.wraps(function)
    def broken(*args):
        if when(*args):
            raise TypeError("no such kernel")
        return function(*args)

    return broken


def two_shapes(model):
    return train(model, [images(8).double(), images(5, 14).double()])


def test_a_variant_that_raises_is_left_out(monkeypatch, empty_cache, caplog):
    monkeypatch.setattr(convolution, "_FORWARD", convolution._FORWARD._replace(im2col=breaking(im2col.forward)))
    ours = assert_trains_as_eager(convnet(1).double(), two_shapes, 1e-9)
    names = {variant.name for op in cm.schedules(ours)[0].problem.ops[:1] for variant in op.variants}
    assert "slices-4" in names and "im2col" not in names
    assert "The variant im2col of convolution_1 is left out: no such kernel." in caplog.messages


def test_an_optional_op_that_raises_takes_its_readers_with_it(monkeypatch, empty_cache, tmp_path):
    for module in (bits, bit_kernels):
        monkeypatch.setattr(module, "pack", breaking(module.pack))
    ours = assert_trains_as_eager(convnet(1, dropout=0.2).double(), lambda m: train(m, [images().double()]))
    cm.schedules(ours)[0].save(tmp_path / "s.json")
    read = [name for op in cm.load(tmp_path / "s.json").problem.ops for v in op.variants for name in v.inputs]
    assert any(name.endswith(".compact") for name in read) and not any(name.endswith(".bits") for name in read)


def classifier():
    def forward(self, x):
        return F.cross_entropy(self.head(x), torch.arange(len(x)) % 50)

    return Lambda(forward, head=nn.Linear(4, 50)).double()


@pytest.mark.parametrize("first_rows", [64, 40], ids=["at a second shape", "at once"])
def test_a_rewrite_that_raises_is_left_out(first_rows, monkeypatch, empty_cache, caplog):
    def script(model):
        for rows in (first_rows, 40):
            model(torch.randn(rows, 4).double()).backward()

    monkeypatch.setattr(row_slices, "run", breaking(row_slices.run, lambda recipe, *_: recipe.rows == 40))
    schedules = cm.schedules(assert_trains_as_eager(classifier(), script, 1e-12))
    assert [bool(schedule.rewrites) for schedule in schedules] == [True] * (first_rows == 64) + [False]
    assert {schedule.capture for schedule in schedules} == {"trace"}
    assert any(message.startswith("The rewrite loss-head is left out") for message in caplog.messages)


def test_a_layout_that_raises_is_left_out(monkeypatch, channels_last):
    channels_last(1)
    monkeypatch.setattr(
        "checkmate_py._rewrites.layout.conversion",
        lambda *values, usual=cm._rewrites.layout.conversion: usual(*values).with_refs(lambda ref: None),
    )
    ours = assert_trains_as_eager(convnet(1).double(), lambda m: train(m, [images().double()]), 1e-9, "200%")
    assert [(schedule.capture, schedule.rewrites) for schedule in cm.schedules(ours)] == [("trace", {})]


def test_norms_that_cannot_be_folded_are_not(monkeypatch, caplog):
    monkeypatch.setattr(folding._Folder, "fold", breaking(folding._Folder.fold))
    assert capture(Scored(convnet(1)).eval(), images())[0].folded is None
    assert "The norms are not folded, since that fails: no such kernel." in caplog.messages
