"""Every listed pointwise op, over each of its inputs, against its usual form."""

import contextlib

import pytest
import torch
from checks import assert_trains_as_eager
from models import Lambda, table
from torch import nn

import checkmate_py as cm
from checkmate_py._torch.ops import is_pointwise, out_name
from checkmate_py._variants import writing

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int64, torch.bool]


def example(argument, dtype, device):
    kind, shape = str(argument.type), () if argument.name == "value" else (7, 37)
    if argument.name in ("mask", "condition"):
        return torch.rand(shape, device=device) < 0.5
    if "Tensor" in kind:
        return (2 * torch.randn(shape, dtype=dtype if dtype.is_complex else None, device=device)).to(dtype)
    if "number" in kind or "float" in kind:
        return (0.3137 if dtype.is_floating_point or dtype.is_complex else 3) * (-1 if "min" in argument.name else 1)
    return argument.default_value if argument.has_default_value() else {"int": 1, "bool": False}.get(kind)


def with_gaps(item):
    """Such an operand sends the kernel down a loop without vectors."""
    return torch.stack([item, item], -1)[..., 0] if torch.is_tensor(item) else item


def compare_forms(op, dtype, device, others):
    """The number of comparisons, which is zero if the op does not take this dtype."""
    given = {argument.name: example(argument, dtype, device) for argument in op._schema.arguments}
    count = 0
    for at, (name, tensor) in enumerate(given.items()):
        operands, want = {key: others(item) for key, item in given.items()} | {name: tensor}, None
        with contextlib.suppress(RuntimeError):
            want = op(**operands) if torch.is_tensor(tensor) else None
        if want is None or (tensor.shape, tensor.dtype) != (want.shape, want.dtype):
            continue
        in_place, into = at == 0 and writing.in_place_form(op), writing.out_form(op)
        for form in filter(None, (in_place, into)):
            got = tensor.clone()
            form(**operands | {name: got} | ({out_name(form): got} if form is into else {}))
            rtol, where = 1e-5 if dtype.is_complex else 0, f"{form} over {name} in {dtype}"
            torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True, msg=where)
            count += 1
    return count


@pytest.mark.parametrize("others", [lambda item: item, with_gaps], ids=["dense", "strided"])
def test_each_listed_op_writes_its_usual_bits_over_any_input(others, device):
    for name in sorted(writing.NAMES):
        packet = getattr(torch.ops.aten, name)
        ops = (getattr(packet, overload) for overload in packet.overloads())
        usual = [op for op in ops if not op._schema.is_mutable and is_pointwise(op) and "Tensor" in str(op._schema)]
        assert sum(compare_forms(op, dtype, device, others) for op in usual for dtype in DTYPES), name


def test_complex_numbers_are_not_written_in_place_if_exact():
    model = Lambda(lambda self, x: (self.net(x) / x).abs().mean(), net=nn.Linear(16, 16, dtype=torch.complex64))
    for exact in (False, True):
        problem = cm.extract(model, table().to(torch.complex64), exact=exact)
        assert any(v.overwrites for op in problem.ops if op.name == "div_1" for v in op.variants) == (not exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_product_with_a_number_is_exact_in_half_precision(dtype):
    model = Lambda(lambda self, x: (3 ** self.net(x)).mean(), net=nn.Linear(16, 64)).to(dtype)
    ours = assert_trains_as_eager(model, lambda m: m(table().to(dtype)).backward())
    assert "mul_.Tensor" in cm.generated_code(ours)
