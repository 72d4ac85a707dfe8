"""How Numba kernels are compiled. Importing this module imports Numba."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba.core import codegen, compiler, event
from numba.extending import intrinsic


class _Notice(event.Listener):
    """Says once, in a terminal or a notebook, why a first run is slow."""

    is_due = True

    def on_start(self, started: Any) -> None:
        if self.is_due and started.data["dispatcher"].py_func.__module__.startswith("fgdsl."):
            self.is_due = False
            if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
                print("fgdsl: compiling kernels, which takes a few seconds; later runs reuse them", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def kernel(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """Compile on first use. Sums may be reordered and fused, which lets loops vectorise; NaN and infinity are kept."""
    return _compiled(function, cache=True, inline="always" if inline else "never")


def inlined(function: Callable[..., Any]) -> Any:
    """A small kernel that is compiled into its callers."""
    return kernel(function, inline=True)


def borrowing(function: Callable[..., Any]) -> Any:
    """A kernel that allocates nothing. It counts no references, which would cost more than a small table does."""
    return _compiled(function, cache=True, _nrt=False)


def nested(function: Callable[..., Any], *, merged: bool = False) -> Any:
    """A borrowing kernel that only kernels may call. It is optimised and cached only as a part of them."""
    part = _compiled(function, _nrt=False, no_cpython_wrapper=True, forceinline=merged, pipeline_class=_PartCompiler)
    if part is not function:  # by itself, Numba compiles a copy for each constant argument
        template = part.get_call_template
        part.get_call_template = lambda arguments, named: template(tuple(map(numba.types.unliteral, arguments)), named)
    return part


def fused(function: Callable[..., Any]) -> Any:
    """A nested kernel whose machine code is merged into its callers'."""
    return nested(function, merged=True)


@intrinsic
def short_loops(typing: Any) -> Any:
    """Called in a kernel, it keeps LLVM from unrolling and vectorising there, which takes long to compile."""
    return numba.types.none(), lambda context, builder, *_: builder.function.attributes.add("optsize")


def _compiled(function: Callable[..., Any], cache: bool = False, **options: Any) -> Any:
    options.update(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}, no_cfunc_wrapper=True)
    try:
        compiled: Any = numba.njit(function, cache=cache, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache folder is writable
        compiled = numba.njit(function, **options)
    if compiled is not function:  # as it is under NUMBA_DISABLE_JIT
        compiled.compile = _collector_paused()(compiled.compile)
    return compiled


class _Part(codegen.JITCodeLibrary):
    """Code for callers to link. Numba would optimise and assemble it by itself, and again at each level of callers."""

    def _optimize_final_module(self) -> None:
        if hasattr(self, "_shared_module"):  # what callers link; a Numba without it merely takes longer
            for function in self._final_module.functions:
                if not function.is_declaration and function.linkage.name == "external":
                    function.linkage = "linkonce_odr"  # so the optimiser drops it here, where nothing calls it
            self._shared_module = self._final_module.clone()
        super()._optimize_final_module()


class _PartCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _Part(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba's compiler makes so many objects that searching them for garbage would take a tenth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
