"""PyTorch's own samples of its ops and modules, each between trained layers, held against eager."""

import copy
import itertools
import random
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import checkmate_py as cm

TOGETHER = 12  # samples that share a model, until one of them fails or goes live
TOLERANCE = 1e-4  # of a tensor's largest element, without exact=True
GOOD, APART = ("trace", "live"), ("untrainable", "unrepeatable")


@dataclass(frozen=True)
class Setting:
    """An op takes the first of `dtypes` that it has gradients for."""

    dtypes: tuple
    exact: bool = True
    transposed: bool = False
    in_place: bool = False


SETTINGS = {
    "plain": Setting((torch.float32, torch.complex64), exact=False),
    "transposed": Setting((torch.float32,), transposed=True),
    "in-place": Setting((torch.bfloat16, torch.float32), in_place=True),
    "complex": Setting((torch.complex64,)),
}


@cache
def entries():
    """By name, such as `nn.functional.gelu` and `nn.GELU`."""
    with torch.random.fork_rng(devices=[]), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as ops
        from torch.testing._internal.common_modules import module_db

    ops.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # it would hide a wrong draw
    return {op.full_name: op for op in ops.op_db if op.supports_autograd} | {each.name: each for each in module_db}


def _calls(entry, setting):
    """Each is a function or a module, its args and its kwargs."""
    if hasattr(entry, "module_cls"):
        dtype = next((dtype for dtype in setting.dtypes if dtype in entry.dtypes), None)
        for training in (True, False)[: 1 + entry.train_and_eval_differ] if dtype else ():
            for sample in entry.module_inputs_func(entry, "cpu", dtype, True, training):
                if (call := sample.forward_input) is not None:
                    module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                    yield module.to(dtype).train(training), call.args, call.kwargs
        return
    dtype = next((dtype for dtype in setting.dtypes if dtype in entry.supported_backward_dtypes("cpu")), None)
    function = (setting.in_place and entry.supports_inplace_autograd and entry.inplace_variant) or entry.op
    for sample in entry.sample_inputs("cpu", dtype, requires_grad=True) if dtype else ():
        yield entry.op if sample.broadcasts_input else function, (sample.input, *sample.args), sample.kwargs


def _is_dense(item):
    return torch.is_tensor(item) and item.layout == torch.strided and not item.is_nested


def _transposed(tensor):
    order = list(reversed(range(tensor.ndim))) if tensor.ndim < 3 else [0, *range(2, tensor.ndim), 1]
    if tensor.ndim > 2 and tensor.numel() % 3:  # some are channels-last, and the others in no usual order
        order = [1, 0, *range(tensor.ndim - 1, 1, -1)]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())


class Shift:
    """A trained layer that gives a sample's tensor, with its values, strides and offset."""

    def __init__(self, tensor):
        tensor, self.layout = tensor.detach().resolve_conj().resolve_neg(), None
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        if length != tensor.numel() or tensor.clone().stride() != tensor.stride():
            self.layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            tensor = tensor.as_strided((length,), (1,), 0)
        self.tensor, self.bias = tensor.clone(), nn.Parameter(torch.zeros_like(tensor))


class Compressed:
    """A sparse tensor of a kind that cannot be copied."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __deepcopy__(self, _):
        return self


class Sample(nn.Module):
    """The layer after the op reads each of its results in backward, so they must be kept or made again."""

    def __init__(self, name, function, args, kwargs, transposed):
        super().__init__()
        self.name, self.function, self.before, self.after = name, function, nn.ParameterList(), nn.ParameterList()

        def prepare(item):
            if not torch.is_tensor(item):
                return item
            if item.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
                return Compressed(item.detach())
            tensor = _transposed(item) if transposed and _is_dense(item) else item.detach()
            if not (item.requires_grad and _is_dense(item)):
                return tensor
            shift = Shift(tensor)
            self.before.append(shift.bias)
            return shift

        leaves, tree = tree_flatten((list(args), dict(kwargs)))
        self.args, self.kwargs = tree_unflatten(list(map(prepare, leaves)), tree)
        self.trained_kwargs = [name for name, item in self.kwargs.items() if Shift in map(type, tree_leaves(item))]

    def results(self):
        kwargs = dict(self.kwargs)
        for name in self.trained_kwargs:
            kwargs[name] = _given(kwargs[name])
        return _tensors(self.function(*_given(self.args), **kwargs))

    def add_last_layer(self):
        twin = copy.deepcopy(self)  # a lazy module gets its weights only there
        results = twin.results()
        self.weights = [nn.Parameter(torch.randn(r.shape, dtype=r.dtype)) if r.requires_grad else None for r in results]
        self.after.extend(weight for weight in self.weights if weight is not None)
        self.nbytes = sum(t.numel() * t.element_size() for t in (*results, *twin.parameters()))

    def add_to(self, losses, outputs):
        for at, result in enumerate(self.results()):
            if self.weights[at] is not None:
                result = result * self.weights[at]
                losses.append(result.real.sum())
            outputs.append(result.detach())


def _given(item):
    if type(item) is Shift:
        shifted = item.tensor + item.bias
        return shifted if item.layout is None else shifted.as_strided(*item.layout)
    if type(item) is Compressed:
        return item.tensor
    return type(item)([_given(each) for each in item]) if type(item) in (list, tuple) else item


def _tensors(item):
    if isinstance(item, torch.Tensor):
        return [item if item.layout == torch.strided else item.to_dense()]
    return [tensor for each in item for tensor in _tensors(each)] if isinstance(item, list | tuple) else []


class Model(nn.Module):
    """Its peak is a large tensor at the end of forward. So the smallest budget keeps nothing that it can do without."""

    def __init__(self, samples):
        super().__init__()
        self.samples = nn.ModuleList(map(copy.deepcopy, samples))
        self.length = 2 ** max(sum(sample.nbytes for sample in samples).bit_length(), 14)

    def forward(self):
        losses, outputs = [], []
        for sample in self.samples:
            sample.add_to(losses, outputs)
        return torch.stack(losses).sum().float().expand(self.length).clone().mean(), outputs


def samples_of(name, setting, most=None, seed=0):
    """All of them, or a seeded choice of `most`. Also how many there are."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = list(enumerate(_calls(entries()[name], SETTINGS[setting])))
    chosen = sorted(random.Random(f"{name} {setting} {seed}").sample(calls, min(most or len(calls), len(calls))))
    return [Sample(f"{name}:{at}", *call, SETTINGS[setting].transposed) for at, call in chosen], len(calls)


def _two_steps(model):
    """A live model's first step has no plan."""
    seen = {}
    torch.manual_seed(1)
    for step in (1, 2):
        model.zero_grad()
        loss, outputs = model()
        loss.backward()
        seen |= {f"output {at} of step {step}": output for at, output in enumerate(tree_leaves(outputs))}
        seen |= {f"gradient of {name} in step {step}": p.grad for name, p in model.named_parameters()}
    constants = tree_leaves([(sample.args, sample.kwargs) for sample in model.samples])
    seen |= {f"argument {at}": item for at, item in enumerate(constants) if _is_dense(item)}
    return seen | dict(model.state_dict()) | {"generator": torch.get_rng_state()}


def _difference(got, want, exact):
    """The first one, in words."""
    if got.keys() != want.keys():
        return "other outputs"
    for name, b in want.items():
        a = got[name]
        if a is None or b is None:
            if a is not b:
                return f"{name}: None on one side"
            continue
        a, b = a.to_dense(), b.to_dense()
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name}: {a.dtype} {list(a.shape)}, where eager has {b.dtype} {list(b.shape)}"
        strides = zip(b.shape, a.stride(), b.stride(), strict=True)
        if exact and name.startswith("output") and b.numel() and any(n > 1 and s != t for n, s, t in strides):
            return f"{name}: strides {a.stride()}, where eager has {b.stride()}"
        if a.dtype != torch.complex32 and torch.equal(a, b):
            continue
        a, b = a.cdouble(), b.cdouble()
        allowed = 0 if exact else TOLERANCE * max(float(b.abs().nan_to_num(0, 0, 0).max()), 1)
        if not torch.isclose(*map(torch.view_as_real, (a, b)), rtol=0, atol=allowed, equal_nan=True).all():
            return f"{name}: off by {float((a - b).abs().max()):.1e}"
    return None


def _in_eager(sample):
    """Why the sample is counted apart, if it is."""
    try:
        sample.add_last_layer()
        first, second = (_two_steps(Model([sample])) for _ in range(2))
    except Exception as error:
        return "untrainable", _first_line(error)
    return (difference := _difference(first, second, exact=True)) and ("unrepeatable", difference)


def _first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _planned(samples, capture, exact):
    """The outcome, and a word on it."""
    want, model = _two_steps(Model(samples)), Model(samples)
    try:
        got = _two_steps(cm.optimize(model, "min", capture=capture, exact=exact, time_limit=0.02))
    except Exception as error:
        return "refused" if isinstance(error, cm.CheckmateError) else "crashed", _first_line(error)
    schedule = cm.schedules(model)[-1]
    difference = _difference(got, want, exact or schedule.capture == "live")
    return ("differs", difference) if difference else (schedule.capture, "")


def outcomes(samples, setting):
    """For each sample and capture: the sample's name, the capture, the outcome and a word on it."""

    def sweep(group, capture):
        outcome, word = _planned(group, capture, SETTINGS[setting].exact)
        if len(group) == 1 or outcome == {"auto": "trace", "live": "live"}[capture]:
            return [(sample.name, capture, outcome, word) for sample in group]
        alone = [row for sample in group for row in sweep([sample], capture)]
        if outcome not in GOOD and all(row[2] in GOOD for row in alone):
            return [(sample.name, capture, outcome, f"only together: {word}") for sample in group]
        return alone

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apart = {sample: why for sample in samples if (why := _in_eager(sample))}
        rows = [(sample.name, capture, *why) for sample, why in apart.items() for capture in ("auto", "live")]
        rest = [sample for sample in samples if sample not in apart]
        for at, capture in itertools.product(range(0, len(rest), TOGETHER), ("auto", "live")):
            rows += sweep(rest[at : at + TOGETHER], capture)
    return rows
