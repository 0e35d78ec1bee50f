"""The passes, in order. Each is a pure function from a `Program` to a `Program`.

A pass may replace equations by one `replacement`, and put a note on those that it leaves. It keeps
every variable's meaning and type, and the order of effects.
"""

from collections.abc import Callable, Sequence

from autoprec._cast.caster import Caster
from autoprec._cast.region import Site
from autoprec._cast.values import Value
from autoprec._jax import AnyJaxpr
from autoprec._passes import adapters, averages, by_use, compensation, gathering, opening, unpacking
from autoprec._passes.attention import plan as attention
from autoprec._passes.loss_head import planning as loss_head
from autoprec._passes.program import Program
from autoprec._passes.recompute import chains

PASSES: tuple[Callable[[Program], Program], ...] = (
    by_use.widen,  # Labels matmuls, at any depth, with what their uses call for.
    opening.open_calls,  # Inlines the calls that would hide a pattern, and places every op.
    adapters.separate,
    unpacking.sink,
    compensation.keep_roundings,
    averages.guard,
    attention.fuse,
    loss_head.chunk,
    opening.close_checkpoints,
    gathering.cast_first,
    unpacking.repeat,
    chains.recompute,
)


def rewritten(program: Program) -> Program:
    """Returns a program after every pass."""
    for step in PASSES:
        program = step(program)
    return program


def run_program(
    caster: Caster, jaxpr: AnyJaxpr, operands: Sequence[Value], site: Site
) -> list[Value]:
    """Returns the results of a call's body, after every pass."""
    return rewritten(Program.of(jaxpr, [x.past for x in operands], site, caster)).run(operands)
