"""A graph with sizes is, at each shape that its formulas admit, the graph that would be made there."""

import math

import pytest
import torch
from models import Lambda, Scored, convnet, images, perceptron, table, token_model, tokens
from torch import nn

from checkmate_py._capture import Capture
from checkmate_py._graph import Layout
from checkmate_py._graph.sizes import Formulas
from checkmate_py._measure.profile import signature
from checkmate_py._planning.captured import CapturedCall
from checkmate_py._planning.rewrite_sites import lean_rewrites
from checkmate_py._rewrites import LAYOUT, RELEASE, layout


def size(number):
    formulas = Formulas((number,))
    return formulas, formulas.given(lambda sizes: sizes[0])


def test_arithmetic_is_done_again_at_another_shape():
    def work(n):
        return [3 * n + 1, n - 2, 100 - n, -(-n // 8), 100 // n, n % 5, divmod(n, 4), n / 2, math.prod((2, n, n))]

    formulas, n = size(13)
    results = work(n)
    assert formulas.at((31,))(results) == work(31)


def test_a_shape_is_refused_where_a_comparison_comes_out_otherwise():
    formulas, n = size(13)
    assert max(n, 10) is n and n != 20 and n - 15
    assert [number for number in range(8, 23) if formulas.at((number,)) is None] == [8, 9, 15, 20]


@pytest.mark.parametrize("use", [int, float, range, lambda n: torch.empty(n), lambda n: [0] * n])
def test_a_size_never_turns_into_a_number_unnoticed(use):
    with pytest.raises(TypeError):
        use(size(13)[1])


def test_binding_copies_only_what_has_a_size_and_only_once():
    formulas, n = size(13)
    fixed, sized = (Layout((rows, 2), (2, 1), torch.float32, torch.device("cpu")) for rows in (3, n))
    first, second, third = formulas.at((5,))([sized, {"again": sized}, fixed])
    assert first.size == (5, 2) and second["again"] is first and third is fixed


def slices(self, x):
    y = self.net(x)
    return (y[:, 1:] * y[:, :-1]).sum() + y[:, -1].sin().sum() + y[2:, -3::2].cos().sum() + y.tanh().sum()


CASES = {
    "tokens": lambda: (token_model(dropout=0.1), [tokens(3, length) for length in (41, 50, 29, 77)]),
    "rows": lambda: (Scored(perceptron(2)), [table(rows) for rows in (41, 50, 29, 77)]),
    "images": lambda: (Scored(convnet(2, 0.1)), [images(5, side) for side in (20, 22, 24, 26)]),
    "slices": lambda: (
        Lambda(slices, net=nn.Linear(6, 6)),
        [torch.randn(4, length, 6, requires_grad=True) for length in (11, 13, 9, 21)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_variant_is_the_one_that_is_made_with_numbers(name):
    model, batches = CASES[name]()
    capture = Capture(model.forward, "")
    _, (trace, arguments), *others = (capture.peek(lambda *found: found, (x,), {}) for x in batches)
    formulas = Formulas(trace.sizes(arguments))
    plain = CapturedCall.of("", trace, arguments, ((), {})).graph
    rewrites = {**lean_rewrites(plain, ()), LAYOUT: layout.flexible(plain), RELEASE: ["all"]}
    sized = CapturedCall.of("", trace.with_formulas(formulas), arguments, ((), {})).rewritten(rewrites)

    def described(graph):
        return [(n.name, n.once, n.kept, v.name, v.spare, signature(v)) for n in graph.nodes for v in n.variants]

    for same, arguments in others:
        assert same is trace
        bound = formulas.at(trace.sizes(arguments))(sized)
        assert described(bound) == described(CapturedCall.of("", trace, arguments, ((), {})).rewritten(rewrites))
