"""A training graph seen as a chain of groups, for the solvers that need one and for repeated blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from .._core.errors import CheckmateError, brief
from .numbered import NOTHING, NumberedProblem, Plan, remembered
from .plans import plain_plan, realize, swap_variants, turn_of

# A value is common, and does not prevent a cut, if it is tiny beside the largest, or is read again and again over
# much of forward, as an attention mask is.
_TINY_SHARE = 1 / 256
_COMMON_READERS = 3
_COMMON_SPAN = 0.4

Action = tuple[str, int]
"""("F", group) or ("B", group)."""


@dataclass
class Group:
    """Steps of the plain plan. `output` is the one value that later groups' forward reads, or NOTHING."""

    forward: Plan
    output: int
    backward: Plan = field(default_factory=list)


@dataclass(frozen=True)
class Chain:
    """`kept` are the forward values that no schedule of groups drops: common ones, and those read out of turn."""

    numbered: NumberedProblem
    groups: list[Group]
    kept: set[int]

    def made_by(self, group: Group) -> set[int]:
        return {value for k in group.forward for value in self.numbered.variants[k].outputs}

    def saved(self, group: Group) -> set[int]:
        """What the group's backward needs of its forward, and its output."""
        read = {value for k in group.backward for value in self.numbered.variants[k].inputs}
        return (self.made_by(group) & (read | {group.output})) - self.kept

    def plan(self, actions: Iterable[Action]) -> Plan | None:
        parts = (self.groups[at].forward if kind == "F" else self.groups[at].backward for kind, at in actions)
        return realize(self.numbered, (k for part in parts for k in part))


def linearize(
    numbered: NumberedProblem, common_nodes: Collection[str] = (), most_groups: int | None = None
) -> Chain | None:
    return _linearize(numbered, tuple(common_nodes), most_groups)


@remembered
def _linearize(numbered: NumberedProblem, common_nodes: tuple[str, ...], most_groups: int | None) -> Chain | None:
    """Cut forward at its articulation points, and give each backward op to the group whose values it reads."""
    named = _named(numbered, common_nodes)
    plain = plain_plan(numbered)
    if plain is None:
        return None
    turn = turn_of(numbered, plain)
    forward = plain[:turn]
    readers: dict[int, list[int]] = defaultdict(list)
    for at, k in enumerate(forward):
        for value in numbered.variants[k].inputs:
            readers[value].append(at)
    made = {value: at for at, k in reversed(list(enumerate(forward))) for value in numbered.variants[k].outputs}
    tiny = _TINY_SHARE * max((numbered.sizes[value] for value in made), default=0)
    common = named | {
        value
        for value, at in readers.items()
        if numbered.sizes[value] <= tiny or (len(at) >= _COMMON_READERS and at[-1] - at[0] > _COMMON_SPAN * turn)
    }
    overwritten = {numbered.variants[k].overwrites for k in swap_variants(numbered, plain)[:turn]}
    groups = _cut(numbered, forward, {v: at[-1] for v, at in readers.items() if v not in common}, overwritten)
    if most_groups is not None and len(groups) > most_groups:
        groups = _merge(groups, -(-len(groups) // most_groups))
    home = {
        value: at for at, group in enumerate(groups) for k in group.forward for value in numbered.variants[k].outputs
    }
    kept = {v for v, at in made.items() if numbered.once[numbered.variants[forward[at]].op] or v in numbered.results}
    kept |= {
        v
        for v in common & made.keys()
        if any(home.get(v) != home.get(w) for w in _read_into(numbered, forward, readers[v]))
    }
    _assign_backward(numbered, groups, plain[turn:], home, kept)
    return Chain(numbered, groups, kept)


def _read_into(numbered: NumberedProblem, forward: Plan, readers: list[int]) -> list[int]:
    return [value for at in readers for value in numbered.variants[forward[at]].outputs]


def _named(numbered: NumberedProblem, names: Collection[str]) -> set[int]:
    known = {name: [value] for value, name in enumerate(numbered.problem.values)}
    for op, group in zip(numbered.problem.ops, numbered.of_op, strict=True):
        known.setdefault(op.name, list(numbered.variants[group[0]].outputs))
    for name in names:
        if name not in known:
            raise CheckmateError(f"The common node {brief(name)} is neither a value nor an op of the problem.")
    return {value for name in names for value in known[name]}


def _cut(numbered: NumberedProblem, forward: Plan, last_read: dict[int, int], overwritten: set[int]) -> list[Group]:
    """A group ends where the one value that crosses is fresh, and no in-place op is about to write over it.

    A value stays fresh through ops that make nothing, such as those at which Python lets go of a live model's tensors.
    """
    groups, start, crossing, fresh = [], 0, set[int](), set[int]()
    for at, k in enumerate(forward):
        variant = numbered.variants[k]
        crossing -= {value for value in variant.inputs if last_read.get(value) == at}
        crossing |= {value for value in variant.outputs if last_read.get(value, -1) > at}
        fresh = set(variant.outputs) if numbered.bytes_of(variant.outputs) else fresh.union(variant.outputs)
        if len(crossing) == 1 and crossing <= fresh and crossing.isdisjoint(overwritten):
            groups.append(Group(forward[start : at + 1], min(crossing)))
            start, fresh = at + 1, set()
    return [*groups, Group(forward[start:], NOTHING)]


def _merge(groups: list[Group], count: int) -> list[Group]:
    runs = (groups[at : at + count] for at in range(0, len(groups), count))
    return [Group([k for group in run for k in group.forward], run[-1].output) for run in runs]


def _assign_backward(
    numbered: NumberedProblem, groups: list[Group], backward: Plan, home: dict[int, int], kept: set[int]
) -> None:
    """Each op goes to the earliest group that it can, with the groups in reverse order."""
    current = 0
    for at in reversed(range(len(backward))):
        read = [value for value in numbered.variants[backward[at]].inputs if value in home and value not in kept]
        current = len(groups) - 1 if at == 0 else max([current, *(home[value] for value in read)])
        groups[current].backward.append(backward[at])
        before = groups[current - 1].output if current else NOTHING
        kept.update(value for value in read if home[value] != current and value != before)
    for group in groups:
        group.backward.reverse()
