"""Which ops have run before which others in every valid schedule."""

from functools import reduce
from operator import and_, or_

from .numbered import NumberedProblem
from .task import Clock

MOST_OPS = 20_000  # the sets take memory by the square of the ops


class Precedence:
    """A set of ops is an integer with a bit for each. What can never run waits for all of them."""

    def __init__(self, numbered: NumberedProblem, clock: Clock) -> None:
        every = (1 << len(numbered.of_op)) - 1
        of_value = [every] * len(numbered.sizes)
        self._of_variant = [every] * len(numbered.variants)
        has_changed = True
        while has_changed:  # more than two passes only where a variant reads what a later op makes
            has_changed = False
            for op, group in enumerate(numbered.useful):
                clock.check()
                for k in group:
                    variant = numbered.variants[k]
                    self._of_variant[k] = waits = reduce(or_, (of_value[value] for value in variant.inputs), 0)
                    for value in variant.outputs:
                        common = of_value[value] & (waits | 1 << op)
                        has_changed |= common != of_value[value]
                        of_value[value] = common
        self._of_op = [reduce(and_, (self._of_variant[k] for k in group)) for group in numbered.useful]
        self.spine = self._longest_chain([op for op, optional in enumerate(numbered.optional) if not optional])

    def variant_waits(self, k: int, op: int) -> bool:
        """Whether variant `k` can run only after `op` has."""
        return bool(self._of_variant[k] >> op & 1)

    def precedes(self, op: int, later: int) -> bool:
        return bool(self._of_op[later] >> op & 1)

    def _longest_chain(self, ops: list[int]) -> list[int]:
        """Required ops that first run in this order. It passes by what little waits for, such as weights' gradients."""
        chain: list[int] = []
        for op in sorted(ops, key=lambda op: -self._of_op[op].bit_count()):
            if not chain or self.precedes(op, chain[-1]):
                chain.append(op)
        return chain[::-1]
