"""Inputs as they are typed: `16x3x224x224`, `16,3,224,224`, `input_ids=4x512:int64`."""

import re

import torch

from .._core.errors import CheckmateError, brief
from .._core.schedule import InputSpec

_INPUT = re.compile(
    r"(?:([A-Za-z_]\w*)\s*=)?\s*[(\[]?\s*(\d{1,18}(?:\s*[xX,\u00d7]\s*\d{1,18})*),?\s*[)\]]?\s*(?::\s*([\w.]+))?"
)
_DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


def parse_input(text: str) -> InputSpec:
    """A positional input has an empty name."""
    match = _INPUT.fullmatch(text.strip())
    shape = tuple(map(int, re.findall(r"\d+", match[2]))) if match else ()
    if match is None or 0 in shape:
        raise CheckmateError(
            f"Cannot read the input {brief(text)}. Give positive sizes, as in 16x3x224x224 or 16,3,224,224, "
            "and a dtype for integers, as in 4x512:int64."
        )
    if re.search(r",0\d", match[2]):
        raise CheckmateError(f"Cannot read the input {brief(text)}. A comma separates sizes, so write 1024, not 1,024.")
    dtype = str(dtype_named(match[3] or "float32")).removeprefix("torch.")
    return InputSpec(f"kwargs[{match[1]!r}]" if match[1] else "", shape, dtype)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or str(dtype).removeprefix("torch.") not in _DTYPES:
        raise CheckmateError(f"There is no input dtype {brief(name)}. Choose from: {', '.join(_DTYPES)}.")
    return dtype


def keyword_of(spec: InputSpec) -> str | None:
    """The input's keyword, or None if it is positional."""
    match = re.fullmatch(r"|args\[\d+\]|kwargs\['(\w+)'\]", spec.name)
    if match is None:
        raise CheckmateError(
            f"The input {brief(spec.name)} is nested, and cannot be made from a shape. "
            "Name a function that returns the model and its inputs."
        )
    return match[1]


def make_input(spec: InputSpec) -> torch.Tensor:
    """Integers are zeros and ones, which are valid as tokens, labels and masks."""
    dtype = dtype_named(spec.dtype)
    try:
        if dtype.is_floating_point:
            return torch.randn(spec.shape, dtype=dtype)
        return torch.randint(0, 2, spec.shape, dtype=dtype)
    except RuntimeError as error:
        raise CheckmateError(f"An input of shape {spec} does not fit in memory. Check its sizes.") from error
