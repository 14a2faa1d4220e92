"""Has numba compile the search as one program, whose functions share one pointer to the tables.

Left alone, numba optimizes each function and makes machine code of it together with all that it calls, so the
deepest are compiled a dozen times. Here only the outermost function is, which takes a third of the time.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, models, register_model

F = TypeVar("F", bound=Callable[..., Any])


class _Part(JITCodeLibrary):
    """Code that is only ever linked into its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def compiled(function: F) -> F:
    """Compile a function that only other compiled functions call. It must not raise or allocate."""

    @cache
    def part(*arguments: Any) -> Any:
        flags, target = compiler.Flags(), cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model = "numpy"
        library = _Part(target.codegen(), function.__name__)
        return compiler.compile_extra(cpu_target.typing_context, target, function, arguments, None, flags, {}, library)

    class Call(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            # Without `unliteral` it would be compiled again for each constant that it is called with.
            return part(*map(types.unliteral, arguments)).signature

    templates.infer_global(function, types.Function(Call))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = part(*signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal_no_propagate(builder, callee.fndesc, signature, arguments)[1]

    return function


def pointers_to(items: Mapping[str, Any]) -> Any:
    """A compiled function that turns an array of addresses into a record of bare pointers, to items of these types.

    A numba array is seven words and a reference count, and a tuple of them is copied at every call.
    """

    class Pointers(types.Type):
        pass

    record = Pointers("Pointers")
    register_model(Pointers)(models.OpaqueModel)

    @templates.infer_getattr
    class Field(templates.AttributeTemplate):
        key = Pointers

        def generic_resolve(self, owner: Any, name: str) -> Any:
            return types.CPointer(items[name])

    @lower_getattr_generic(Pointers)
    def field(context: Any, builder: Any, owner: Any, addresses: Any, name: str) -> Any:
        kind = context.get_value_type(types.CPointer(items[name]))
        address = cgutils.gep(builder, builder.bitcast(addresses, kind.as_pointer()), list(items).index(name))
        pointer = builder.load(address)
        pointer.set_metadata("invariant.load", builder.module.add_metadata([]))
        return pointer

    @intrinsic
    def as_pointers(context: Any, addresses: Any) -> Any:
        def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(target.make_array(addresses)(target, builder, arguments[0]).data, cgutils.voidptr_t)

        return record(addresses), generate

    return as_pointers
