"""What a problem was captured from: all that its solutions need, beside their steps, to run on the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import CheckmateError, brief
from .fields import Fields

TRACE, LIVE = "trace", "live"


@dataclass(frozen=True)
class InputSpec:
    """A tensor argument of the model. `name` is its place in the call, such as `args[0]`."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape)) or 'scalar'}:{self.dtype}"

    def covers(self, other: "InputSpec") -> bool:
        alike = self.dtype == other.dtype and len(self.shape) == len(other.shape)
        return alike and all(ours >= theirs for ours, theirs in zip(self.shape, other.shape, strict=True))


@dataclass(frozen=True)
class Origin:
    """A schedule has each of these fields under the same name. Without a fingerprint, no model is known."""

    fingerprint: str
    weights_digest: str
    device_type: str
    inputs: tuple[InputSpec, ...]
    exact: bool
    reserve_bytes: int
    eager_peak_bytes: int
    eager_time_s: float
    rewrites: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    drop_logits: bool = False
    arena: bool = False
    eager_memory: tuple[tuple[float, int], ...] = ()
    capture: str = TRACE
    model: str = ""


def origin_to_data(origin: Origin) -> dict[str, Any]:
    return {
        **({"model": origin.model} if origin.model else {}),
        "capture": origin.capture,
        "fingerprint": origin.fingerprint,
        "weights_digest": origin.weights_digest,
        "device_type": origin.device_type,
        "inputs": [{"name": i.name, "shape": list(i.shape), "dtype": i.dtype} for i in origin.inputs],
        "exact": origin.exact,
        "reserve": origin.reserve_bytes,
        "eager_peak": origin.eager_peak_bytes,
        "eager_time": origin.eager_time_s,
        "drop_logits": origin.drop_logits,
        "arena": origin.arena,
        "eager_memory": [{"time": time_s, "bytes": nbytes} for time_s, nbytes in origin.eager_memory],
        "rewrites": {name: list(sites) for name, sites in origin.rewrites.items()},
    }


def origin_from_data(fields: Fields) -> Origin:
    inputs = [Fields(item, "An input of the model") for item in fields.items("inputs")]
    eager_steps = [Fields(item, "A step of 'eager_memory'") for item in fields.items("eager_memory", [])]
    rewrites, capture = Fields(fields.get("rewrites", {}), "'rewrites'"), fields.text("capture", TRACE)
    if capture not in (TRACE, LIVE):
        raise CheckmateError(f"{fields.where} cannot have the capture {brief(capture)}.")
    model = fields.get("model", "")  # earlier releases ignored this key, whatever it held
    return Origin(
        fingerprint=fields.text("fingerprint"),
        weights_digest=fields.text("weights_digest"),
        device_type=fields.text("device_type"),
        inputs=tuple(InputSpec(i.text("name"), i.counts("shape"), i.text("dtype")) for i in inputs),
        exact=fields.flag("exact"),
        reserve_bytes=fields.count("reserve"),
        eager_peak_bytes=fields.count("eager_peak"),
        eager_time_s=fields.figure("eager_time"),
        rewrites={name: rewrites.names(name) for name in rewrites.data},
        drop_logits=fields.flag("drop_logits"),
        arena=fields.flag("arena"),
        eager_memory=tuple((step.figure("time"), step.count("bytes")) for step in eager_steps),
        capture=capture,
        model=model if isinstance(model, str) else "",
    )
