"""Where an equation sits in the user's program: its module, source line and pass."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.marks import Label, Labels, Mark, Note, last_mark
from autoprec._frameworks.registry import FRAMEWORKS
from autoprec._frameworks.wrapping import ModulePath
from autoprec._jax import Eqn
from autoprec._policy import safety

# A line in one of these, or in a framework, says less than the line of the user's that called it.
_LIBRARIES = ("jax", "jaxlib", "optax", "chex", "jmp", "opt_einsum")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_RECOMPUTED = "rematted_computation"
_JAX_SCOPES = (_RECOMPUTED, "checkpoint")


class AsWritten(str):
    """The named scope of ops that keep their narrow types in an audit's float32 run."""


@dataclasses.dataclass(frozen=True)
class Place:
    """The position of one equation, counting the equations around it.

    Attributes:
        path: The named scopes, outermost first.
        by_attribute: Whether `path` is instead the attribute path of an NNX or Equinox module.
        source: `"file:line"` in the user's code, or "" if JAX kept none.
        backward: Whether it runs in the backward pass.
        recomputed: Whether it is a forward op that the backward pass repeats.
        as_written: Whether it belongs to a probe's narrow copy of a matmul.
        mark: What autocast decided, or None if it never saw the op.
        iteration: The index of each enclosing loop, when the program is being run.
        notes: What rewrites and rules said of it, outermost first.
        shared: Inside a trace that equal layers share, the place of each op that it replaces.
    """

    path: tuple[str, ...] = ()
    by_attribute: bool = False
    source: str = ""
    backward: bool = False
    recomputed: bool = False
    as_written: bool = False
    mark: Mark | None = None
    iteration: tuple[int, ...] = ()
    notes: tuple[Note, ...] = ()
    shared: tuple[Place, ...] | None = dataclasses.field(default=None, compare=False)

    @property
    def module(self) -> str:
        """The path as a module rule would spell it."""
        return "/".join(self.path)

    @property
    def is_replaced(self) -> bool:
        """Whether it belongs to a rewrite's replacement."""
        return any(isinstance(note, Labels) for note in self.notes)

    def enter(self, eqn: Eqn) -> Place:
        """Returns the place of `eqn`, which belongs to a program held by the equation here."""
        stack = eqn.source_info.name_stack.stack
        scopes = [entry.name for entry in stack if _jax.is_scope(entry)]
        transforms = [entry.name for entry in stack if not _jax.is_scope(entry)]
        recomputed = self.recomputed or _RECOMPUTED in scopes
        transposed = any(name == "transpose" and type(name) is str for name in transforms)
        backward = self.backward or recomputed or transposed
        here = self if self.shared is not None else self._at_line(stack, eqn.source_info.traceback)
        shared, mark = self.shared, last_mark(stack) or self.mark
        for index, entry in enumerate(stack):
            if isinstance(entry.name, Labels):
                shared = tuple(self._replaced(stack[:index], entry.name))
            elif isinstance(entry.name, Label) and int(entry.name) < len(shared or ()):
                here = (shared or ())[int(entry.name)]
        if mark is not None and mark.ran_in:
            shared = shared or ()  # Matmuls of one shape share a trace too.
        if mark is not None and mark.reason == marks.WHOLE:
            shared = shared or ()  # JAX's own functions have their first caller's tracebacks.
            if not _jax.bodies(eqn):
                row = safety.lookup(eqn.primitive.name)
                mark = marks.mark(row.rule, row.why, mark.origin, mark.policy)
        return dataclasses.replace(
            here,
            backward=backward,
            recomputed=recomputed,
            as_written=self.as_written or any(isinstance(scope, AsWritten) for scope in scopes),
            mark=mark,
            iteration=self.iteration,
            notes=tuple(dict.fromkeys((*self.notes, *(x for x in scopes if isinstance(x, Note))))),
            shared=shared,
        )

    def _at_line(self, stack: Sequence[Any], traceback: Any) -> Place:
        """Returns this place with the path and the source of an op inside it."""
        labels = [entry.name for entry in stack if isinstance(entry.name, ModulePath)]
        if labels:
            path = tuple(labels[-1].replace("<unknown>", "*").split("/"))
        elif self.by_attribute:  # A rule reads attributes or scopes, never a mix of them.
            path = self.path
        else:
            path = _scope_path(self.path, stack)
        return Place(path, self.by_attribute or bool(labels), _user_line(traceback) or self.source)

    def _replaced(self, stack: Sequence[Any], labels: Labels) -> Iterator[Place]:
        """Yields the places of the ops that a rewrite replaced, which is bound under `stack`."""

        def named(stack: Sequence[Any]) -> list[Any]:
            return [
                x
                for x in stack
                if (_jax.is_scope(x) and type(x.name) is str) or isinstance(x.name, ModulePath)
            ]

        outer = named(stack)
        outer = outer[: len(outer) - len(named(labels.here.stack))]
        for step in labels.steps:
            yield self._at_line([*outer, *step.name_stack.stack], step.traceback)

    def at(self, index: int) -> Place:
        """Returns this place in one iteration of the loop here."""
        return dataclasses.replace(self, iteration=(*self.iteration, index))


def label(module: str, source: str, iteration: tuple[int, ...] = ()) -> str:
    """Returns a short name for a place: its module, or else its file and line."""
    return (module or os.path.basename(source) or "?") + "".join(f"[{i}]" for i in iteration)


def _scope_path(path: tuple[str, ...], stack: Sequence[Any]) -> tuple[str, ...]:
    """JAX repeats the scopes around a checkpoint, after a transformation's own entry."""
    after_transform = False
    for is_scope, entries in itertools.groupby(stack, _jax.is_scope):
        scopes = filter(_names_a_module, (entry.name for entry in entries if is_scope))
        names = tuple(name for scope in scopes for name in scope.split("/"))
        path = names if after_transform and names[: len(path)] == path else path + names
        after_transform = not is_scope
    return path


def _names_a_module(scope: str) -> bool:
    is_einsum = "->" in scope or "," in scope  # jnp.einsum opens a scope named after its formula.
    return type(scope) is str and scope not in _JAX_SCOPES and not is_einsum


def _user_line(traceback: Any) -> str:
    if traceback is None:
        return ""
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if _is_user_file(code.co_filename):
            return f"{code.co_filename}:{traceback.code_addr2line(code, instruction)}"
    return ""


@functools.cache
def _is_user_file(name: str) -> bool:
    if name.startswith((_PACKAGE, "<frozen")):
        return False
    _, installed, inside = name.rpartition(f"-packages{os.sep}")
    if installed:
        frameworks = (framework.name.split(".")[0] for framework in FRAMEWORKS)
        return inside.split(os.sep)[0] not in (*_LIBRARIES, *frameworks)
    return not name.startswith(_STDLIB)
