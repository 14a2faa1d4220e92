"""Calls a model through Dynamo, which guards each trace and replays the Python side effects of `forward`."""

import contextlib
import logging
import random
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from .._core.errors import CannotTrace, CheckmateError
from .._core.garbage import only_young_collections
from .._core.progress import phase
from .._torch import private, private_autograd, private_dynamo
from .._torch.flags import kernel_flags
from .foresight import Foresight
from .layer_drop import NeverBelowZero
from .places import frames_in, place
from .shortcuts import Checker, WrongGuess, start_guessing, watch_library
from .trace import Trace
from .tracer import TraceFailure, trace_step
from .trust import Doubt, Inspector

log = logging.getLogger("checkmate_py")

T = TypeVar("T")

Runner = Callable[[Trace, Sequence[Any], list[Any]], Sequence[Any]]
"""Runs a trace on Dynamo's arguments. The list holds the user's dispatch modes, which are lifted until then."""

_ADVICE = 'Pass capture="live", rewrite that part, or call optimize on a submodule that can be traced whole.'
_thread = threading.local()


@torch.compiler.assume_constant_result
def is_capturing() -> bool:
    """Whether this thread is inside a Capture. A planned submodule is then just part of the outer model."""
    return bool(getattr(_thread, "calls", None))


private.silence_fake_errors(is_capturing)


def check_traceable(model: nn.Module) -> None:
    """Names the way out for set-ups that would otherwise be refused deep inside PyTorch."""
    kinds = [{kind.__name__ for kind in type(module).__mro__} for module in model.modules()]
    if "ScriptModule" in kinds[0]:
        raise CannotTrace('A TorchScript module cannot be traced. Pass capture="live".', "it is a TorchScript module")
    if any(names & {"FSDPModule", "FullyShardedDataParallel"} for names in kinds[1:]):
        holds = "holds sharded modules, which gather their weights in the middle of forward"
        advice = 'Pass capture="live", or call optimize on each sharded block instead.'
        raise CannotTrace(f"{type(model).__name__} {holds}. {advice}", f"it {holds}")
    if any(names & {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel"} for names in kinds):
        raise CannotTrace(
            "A data-parallel wrapper cannot be traced. Call optimize on its `.module` instead.",
            "it is a data-parallel wrapper, and only its `.module` can be traced",
        )


class _Running(NamedTuple):
    runner: Runner
    modes: list[Any]
    end_tracing: Callable[[], None]
    begin_tracing: Callable[[], None]
    inspector: Inspector
    foresight: Foresight | None
    call: Any


class _Stopped(Exception):
    pass


class _NeedsNumbers(Exception):
    """A trace has failed that had symbols for sizes which have not changed yet."""


@torch.compiler.assume_constant_result
def _start(flags: str, guesses: str) -> bool:
    """Runs as Dynamo starts to trace, which makes it guard both arguments. It does not notice the flags by itself."""
    _thread.calls[-1].begin_tracing()
    start_guessing(guesses)
    return True


def _changing_dims(name: str, tensor: torch.Tensor) -> set[int]:
    running = _thread.calls[-1] if is_capturing() and name.startswith(("L['args']", "L['kwargs']")) else None
    return running.foresight.changing_dims(running.call, tensor) if running and running.foresight else set()


class Capture:
    """If it `is_strict`, any doubt about a trace is a refusal. Otherwise one that is not certain is a warning."""

    def __init__(
        self, forward: Callable[..., Any], model_name: str, frozen: bool = False, is_strict: bool = False,
        foresight: Foresight | None = None,
    ) -> None:  # fmt: skip
        def call(args: tuple[Any, ...], kwargs: dict[str, Any], flags: str, guesses: str) -> tuple[Any, bool]:
            _start(flags, guesses)
            return forward(*args, **kwargs), torch.compiler.is_compiling()

        def call_with_layer_drop(args: Any, kwargs: Any, flags: str, guesses: str) -> tuple[Any, bool]:
            _start(flags, guesses)
            with NeverBelowZero():
                return forward(*args, **kwargs), torch.compiler.is_compiling()

        watch_library(is_capturing)
        if foresight:
            private_dynamo.foresee_changes(_changing_dims)
        if not torch.cuda.is_available():
            private_autograd.start_autograd()
        self._model_name, self._guesses, self._is_strict = model_name, "", is_strict
        self._inspector, self._told = Inspector(self.weigh), set[Doubt]()
        self.modules = self._inspector.modules
        backend = _compile_frozen if frozen else _compile
        self._compiled = lambda: [private.compiled(each, backend) for each in (call, call_with_layer_drop)]
        (self._call, self._slower_call), self._foresight = self._compiled(), foresight

    def __call__(self, runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `forward`, with `runner` in place of its tensor work."""
        if private.dynamo_is_off():
            raise _switched_off()
        guesses, python_state = self._guesses, random.getstate()
        flags = repr((kernel_flags(), self._inspector.patches()))
        while True:
            try:
                return self._call_once(runner, (args, kwargs, flags, guesses))
            except WrongGuess as wrong:  # nothing has run yet, but Dynamo has drawn the numbers that it will need
                guesses = self._guesses = wrong.guesses
                random.setstate(python_state)
            except _NeedsNumbers:
                (self._call, self._slower_call), self._foresight = self._compiled(), None
                random.setstate(python_state)

    def weigh(self, doubt: Doubt) -> None:
        if self._is_strict or doubt.is_certain:
            message = f"A trace of {self._model_name} would differ from eager: {doubt.reason}. {_ADVICE}"
            raise CannotTrace(message, doubt.reason, doubt.is_certain)
        if doubt not in self._told:
            self._told.add(doubt)
            log.warning("The trace of %s may differ from eager: %s.", self._model_name, doubt.reason)

    def require_exact(self, trace: Trace) -> None:
        if trace.inexact:
            self.weigh(Doubt(f"it must be exact, and {trace.inexact}"))

    def _call_once(self, runner: Runner, arguments: tuple[Any, ...]) -> Any:
        calls, has_begun, is_traced = _thread.__dict__.setdefault("calls", []), list[bool](), list[bool]()
        with private.modes_set_aside() as modes, contextlib.ExitStack() as whole, contextlib.ExitStack() as tracing:
            tracing.enter_context(private.dynamo_settings())
            tracing.enter_context(private_dynamo.listening(self._inspector.around))
            if private_autograd.outer_saving_hooks() is not None:
                tracing.enter_context(private_autograd.without_saving_hooks())

            def begin_tracing() -> None:
                if not has_begun:  # Dynamo may start over
                    has_begun.append(True)
                    whole.enter_context(only_young_collections())
                    tracing.enter_context(phase("Tracing"))

            def end_tracing() -> None:
                is_traced.append(True)
                tracing.close()

            calls.append(
                _Running(runner, modes, end_tracing, begin_tracing, self._inspector, self._foresight, arguments[:2])
            )
            try:
                result, was_traced = self._try(arguments)
            except Exception as error:  # not all that stops Dynamo comes as one of its own errors
                if is_traced:
                    raise
                if self._foresight and self._foresight.was_used and _own_refusal(error) is None:
                    raise _NeedsNumbers from None
                raise self._refusal(error) from error
            finally:
                calls.pop()
        if not was_traced:
            raise _switched_off()
        return result

    def peek(self, look: Callable[[Trace, Sequence[Any]], T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """What `look` makes of the call's trace. The call ends there, before anything has run."""

        def stop(trace: Trace, arguments: Sequence[Any], _: list[Any]) -> Sequence[Any]:
            raise _Stopped(look(trace, arguments))

        state = random.getstate()
        try:
            self(stop, args, kwargs)
        except _Stopped as stopped:
            return stopped.args[0]
        finally:
            random.setstate(state)
        raise CheckmateError(f"{self._model_name} runs no tensor op on these inputs, so there is nothing to plan.")

    def _try(self, arguments: tuple[Any, ...]) -> tuple[Any, bool]:
        """Tracing under a function mode is slow, so only a model that branches on a tensor gets it."""
        try:
            return self._call(*arguments)
        except private.TRACING_ERRORS as error:
            if self._call is self._slower_call or "data-dependent branching" not in str(error).lower():
                raise
        self._call = self._slower_call
        return self._call(*arguments)

    def _refusal(self, error: BaseException) -> CannotTrace:
        if own := _own_refusal(error):
            return CannotTrace(str(own), own.reason, own.is_certain)
        if private.is_trace_limit(error):
            why = (
                f"has been traced {private.MOST_TRACES} times, because something that its forward reads keeps changing"
            )
            advice = "Pass a changing float as a tensor; TORCH_LOGS=recompiles shows the cause."
            return CannotTrace(f"{self._model_name} {why}. {advice}", f"it {why}")
        cause = private.compiler_error(error)
        if isinstance(cause, TraceFailure):
            frames = frames_in(cause.stack)
            reason = str(cause)
        else:
            frames = [(frame.filename, str(frame.lineno)) for frame in private.user_stack(error)]
            reason = _reason(str(cause or error))
        why = f"whole{place(frames)}: {reason.rstrip('.')}"
        return CannotTrace(f"Cannot trace {self._model_name} {why}. {_ADVICE}", f"it cannot be traced {why}")


def _own_refusal(error: BaseException) -> CannotTrace | None:
    """Dynamo wraps ours in its errors."""
    link: BaseException | None = error
    while link is not None and not isinstance(link, CannotTrace):
        link = private.compiler_error(link) or link.__context__
    return link


def _compile(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    return _running(_trusted_trace(module, inputs, frozen=False))


def _compile_frozen(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    """Weights are folded once and for all, unless a forward, this or another, turns out to change them."""
    trace = _trusted_trace(module, inputs, frozen=True)
    if trace.baked is None:
        return _running(trace)
    baked_in = [
        (at, inputs[at], private.version(inputs[at])) for at in trace.read - trace.baked.read if at < len(inputs)
    ]
    baked, plain = _running(trace.baked), _running(trace)

    def run(*arguments: Any) -> Sequence[Any]:
        is_same = all(arguments[at] is was and private.version(was) == version for at, was, version in baked_in)
        return (baked if is_same else plain)(*arguments)

    return run


def _trusted_trace(module: fx.GraphModule, inputs: Sequence[Any], frozen: bool) -> Trace:
    inspector = _thread.calls[-1].inspector
    inspector.check_graph(module)
    trace = trace_step(module, inputs, frozen)
    inspector.check_backward(trace)
    return trace


def _running(trace: Trace) -> Callable[..., Sequence[Any]]:
    checker = Checker(trace) if trace.questions else None

    def run(*arguments: Any) -> Sequence[Any]:
        runner, modes, end_tracing, *_ = _thread.calls[-1]
        end_tracing()
        if checker:
            checker.check(arguments)
        return runner(trace, arguments, modes)

    return run


def _switched_off() -> CannotTrace:
    return CannotTrace(
        "Dynamo is switched off, so the model cannot be traced and the budget would not hold. Unset "
        "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and leave torch.compiler's stance at its default.",
        "Dynamo is switched off",
    )


def _reason(message: str) -> str:
    """The headline and explanation of Dynamo's long message."""
    if op_error := re.search(r"failed to run FX node.*: got \w+\(['\"](.+)['\"]\)", message):
        return f"an op rejects its arguments ({op_error[1].rstrip('.')})"
    headline = message.strip().partition("\n")[0]
    explanation = re.search(r"Explanation: (.+)", message)
    return f"{headline.rstrip('.')}. {explanation[1]}" if explanation else headline
