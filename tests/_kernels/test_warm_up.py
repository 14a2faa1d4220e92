"""What is compiled ahead is what a step calls."""

from collections import defaultdict

import numba
import pytest
import torch
from checks import QUICK
from models import Scored, convnet, images

import checkmate_py as cm
from checkmate_py import _kernels
from checkmate_py._kernels import bit_loops, norm_loops


def forms_called(work):
    def spy(name, loop):
        def call(*args):
            forms[name].add(tuple(map(numba.typeof, args)))
            return loop(*args)

        return call

    forms = defaultdict(set)
    with pytest.MonkeyPatch.context() as patch:
        for module in (bit_loops, norm_loops):
            for name, loop in [(name, item) for name, item in vars(module).items() if hasattr(item, "py_func")]:
                patch.setattr(module, name, spy(name, loop))
        work()
    return forms


def test_planning_needs_just_the_forms_that_are_compiled_ahead(channels_last):
    channels_last(0.5)
    model = Scored(torch.nn.Sequential(convnet(3, dropout=0.1)))
    needed = forms_called(
        lambda: (cm.plan(model, images(), budget="90%", time_limit=QUICK), cm.extract(model, images()))
    )
    assert needed == forms_called(lambda: (_kernels.NORMS.run(), _kernels.BITS.run()))
