"""Builds a model and its inputs from their names on the command line."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._core.errors import CheckmateError, brief
from .._core.schedule import InputSpec
from .._measure.trainee import Trainee
from .._studies.faults import fault_of, reason_of
from .._torch import private
from .._torch.device import is_out_of_memory
from .shapes import keyword_of, make_input
from .sources import function_in

_FORMS = "torchvision:NAME, timm:NAME, hf:NAME, file.py:function or package.module:function"


def build(name: str, typed: Sequence[InputSpec], device: str | None, fallback: Sequence[InputSpec] = ()) -> Trainee:
    """The inputs are the typed ones, else the model's own, else `fallback`."""
    target = _device(device) if device else None
    torch.manual_seed(0)
    model, args, kwargs = _split(name, _make(name))
    if typed or not (args or kwargs):
        specs = typed or fallback
        if not specs:
            raise CheckmateError(f"{name} needs its inputs. Give each one's shape, as in --input 16x3x224x224.")
        made = [(keyword_of(spec), make_input(spec)) for spec in specs]
        args = tuple(tensor for keyword, tensor in made if keyword is None)
        kwargs = {keyword: tensor for keyword, tensor in made if keyword is not None}
    if target is not None:
        model.to(target)
        args, kwargs = private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), (args, kwargs))
    return Trainee(model, args, kwargs)


@contextlib.contextmanager
def own_faults_named(trainee: Trainee) -> Iterator[None]:
    """Makes a refusal of an error that the model has in eager too."""
    try:
        yield
    except CheckmateError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        if fault := fault_of(trainee):
            raise CheckmateError(f"The model fails on these inputs, with {reason_of(fault)}") from fault
        raise


def _device(name: str) -> torch.device:
    kind, _, number = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise CheckmateError(f"There is no device {brief(name)}. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise CheckmateError(f"The device {name} is needed, and this machine has no such GPU. Plan for the cpu.")
    return torch.device(name.lower())


def _make(name: str) -> Any:
    source, _, item = name.partition(":") if name.startswith(("torchvision:", "timm:", "hf:")) else name.rpartition(":")
    if not source or not item:
        raise CheckmateError(f"Cannot read the model {brief(name)}. Use {_FORMS}.")
    try:
        if source == "torchvision":
            return _extra("torchvision").models.get_model(item, weights=None).train()
        if source == "timm":
            return _extra("timm").create_model(item, pretrained=False).train()
        if source == "hf":
            return _hugging_face(item).train()
        return function_in(source, item, "model")()
    except CheckmateError:
        raise
    except Exception as error:  # the user's code, or a model library's, can raise anything
        raise CheckmateError(f"Cannot build the model {name}: {reason_of(error)}") from error


def _extra(package: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise CheckmateError(f"This model needs the package {package}. Install it with: pip install {package}")
    return importlib.import_module(package)


def _hugging_face(name: str) -> nn.Module:
    """The architecture that the model's configuration names. A schedule does not depend on the weights' values."""
    transformers = _extra("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel):
        return architecture(config)
    return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _split(name: str, made: Any) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """The module alone, or followed by tensors, a tuple of arguments, a dict of keyword arguments, or both."""
    model, *rest = made if isinstance(made, tuple | list) and made else (made,)
    if not isinstance(model, nn.Module):
        raise CheckmateError(f"{name} must return a torch.nn.Module, alone or with its inputs, found {brief(made)}.")
    kwargs = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    args = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
    return model, tuple(args), kwargs
