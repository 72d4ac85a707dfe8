"""Passing a named tuple between kernels as one pointer.

Numba passes every field of every array in a tuple as an argument of its own. With hundreds of them, the calls take
longer to compile, and to make, than the kernels that they call.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model


class Reference(types.Type):
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")

    @property
    def key(self) -> Any:
        return self.record


@register_model(Reference)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.record).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        return kind.record[kind.record.fields.index(name)]


@lower_getattr_generic(Reference)
def _field(context: Any, builder: Any, kind: Reference, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, kind.record.fields.index(name)))


@intrinsic
def refer(typing: Any, record: Any) -> Any:
    """Its fields are read by name as before. Only for borrowing kernels, and valid until the one that made it ends."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = cgutils.alloca_once(builder, arguments[0].type)
        builder.store(arguments[0], pointer)
        return pointer

    return Reference(record)(record), emit
