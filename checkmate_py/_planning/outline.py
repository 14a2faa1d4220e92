"""Tells a schedule's own model from another, where the two graphs are not op for op the same.

One model has several graphs: with and without an attention mask, under other torch.backends flags, and in other
releases of this package or of its own libraries. They agree on what each module does, which is the outline.
"""

import re
from collections import Counter
from collections.abc import Sequence

from .._core.problem import Op
from .._graph import Node

_BOOKKEEPING = re.compile(r"boundary|clone|generator_state|gradient|gradients|output|snapshot|weights|.*\.copy")
_ATTENTION = re.compile(r"attention|(?<!log_)softmax")
_BESIDE_ATTENTION = re.compile(r"(?!.*(attention|softmax|dropout|slice|select)).*_backward")


def same_model(ours: Sequence[Node], theirs: Sequence[Op]) -> bool:
    """For graphs whose fingerprints differ. The very same ops must then be wired otherwise, or use other dtypes."""
    return _names(ours) != _names(theirs) and _outline(ours) == _outline(theirs)


def _names(ops: Sequence[Node] | Sequence[Op]) -> list[str]:
    return [op.name for op in ops if not op.optional and not op.name.endswith(".copy")]


def _outline(ops: Sequence[Node] | Sequence[Op]) -> Counter[tuple[str, str]]:
    """How often each module runs each op, whichever library provides it.

    Attention can be one op or a dozen, so in its modules only activations and norms count. Its masks are made in the
    forward of the modules around it.
    """
    named = [(op, re.sub(r"_\d+|^(cudnn|miopen|mkldnn|native)_", "", op.name)) for op in ops if not op.optional]
    attending = {op.module for op, name in named if _ATTENTION.search(name)}
    paths = [module.split(".") for module in attending]
    around = {".".join(path[:length]) for path in paths for length in range(len(path))}

    def counts(op: Node | Op, name: str) -> bool:
        if op.module in attending:
            return bool(_BESIDE_ATTENTION.fullmatch(name))
        return not (_BOOKKEEPING.fullmatch(name) or (op.module in around and op.kind == "forward"))

    return Counter((op.module, name) for op, name in named if counts(op, name))
