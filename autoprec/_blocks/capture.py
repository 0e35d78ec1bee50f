"""A block in a program that is being staged: records its body, and runs it after the passes."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import set_current_trace

from autoprec import _jax
from autoprec._cast import marks, misses
from autoprec._cast.caster import Caster
from autoprec._cast.region import CURRENT, Site
from autoprec._cast.values import Value
from autoprec._jax import Var
from autoprec._passes import rewritten
from autoprec._passes.program import Program


class Capture(_jax.Recorder):
    """Records the ops of one block, with those of the blocks and modules inside it.

    Attributes:
        results: What the block is known to return. It may hand out any array that it holds.
        afterwards: Is closed once the ops have been cast.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(_jax.current_trace())
        self._site, self._depth = site, len(_jax.name_stack())
        self.results: list[Any] = []
        self.afterwards = contextlib.ExitStack()

    def site(self) -> Site:
        """Returns where an op bound now would stand."""
        return self._site.descend(_jax.name_stack().stack[self._depth :])

    @contextlib.contextmanager
    def recording(self, caster: Caster) -> Iterator[None]:
        """Records its body. After an exception that runs too: whoever catches it may read it."""
        with self.afterwards:
            try:
                with CURRENT(self._site.region), set_current_trace(self):
                    yield
            except Exception:
                with contextlib.suppress(Exception):
                    self._run(caster)
                raise
            self._run(caster)

    def _run(self, caster: Caster) -> None:
        jaxpr, tracers, returned = self.finish(self.results, self._depth)
        self.results = []
        misses.saw_op(len(jaxpr.eqns))
        with CURRENT(None):  # Or a jit that runs here would fill the block's own cache entry.
            program = rewritten(Program.of(jaxpr, [], self._site, caster, len(tracers) - returned))
            waiting: dict[Var, list[Any]] = collections.defaultdict(list)

            def made(var: Var, value: Value) -> None:
                """A later op's derivative rule may close over the tracer, so this cannot wait."""
                if var in waiting:
                    with jax.named_scope(marks.RESTORE):
                        array = value.visible()
                    for tracer in waiting.pop(var):
                        _jax.settle(tracer, array)

            for tracer, atom in zip(tracers, program.outputs, strict=True):
                if not isinstance(atom, Var):
                    _jax.settle(tracer, atom.val)
                elif atom in program.constants:
                    _jax.settle(tracer, program.constants[atom])
                else:
                    waiting[atom].append(tracer)
            program.run([], made)
