"""A window: the program behind a consumer, without its arrays, so that equal layers are equal."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from autoprec import _jax
from autoprec._cast import decisions, marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, Past, Value, dtype_of
from autoprec._formats.matmul import Format, Matmul
from autoprec._policy.dtypes import NAMES
from autoprec._rewrites.tape import Step, Tape


class Input(NamedTuple):
    """An array that a window starts from: its declared type, its stored dtype and its past."""

    aval: Any
    dtype: Any
    past: Past

    @property
    def activation(self) -> bool:
        return self.past.activation


class _Scalar(NamedTuple):
    """A literal, held as bits so that NaN equals itself."""

    bits: bytes
    aval: Any


@dataclasses.dataclass(frozen=True)
class _Node:
    """A step whose operands are literals, positions of inputs, or (node, result) pairs."""

    what: Hashable
    site: Site
    operands: tuple[_Scalar | int | tuple[int, int], ...]
    avals: tuple[Any, ...]
    eqn: JaxprEqn = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Window:
    """Some steps of the tape, as a pure function from `inputs` to its results."""

    inputs: tuple[Input, ...]
    _nodes: tuple[_Node, ...]
    _results: tuple[tuple[int, int], ...]
    caster: Caster = dataclasses.field(compare=False)

    @functools.cached_property
    def jaxpr(self) -> Jaxpr:
        """Its ops with their declared types. Jits are inlined, and `custom_jvp` calls are kept."""
        inputs = [Var(source.aval) for source in self.inputs]
        eqns: list[JaxprEqn] = []

        def atom(where: Any) -> Any:
            if isinstance(where, _Scalar):
                return _jax.literal(np.frombuffer(where.bits, where.aval.dtype)[0], where.aval)
            return inputs[where] if isinstance(where, int) else eqns[where[0]].outvars[where[1]]

        for number, node in enumerate(self._nodes):
            label = _jax.SourceInfo(None, _jax.NO_NAMES.extend(marks.Label(number)))
            operands, results = list(map(atom, node.operands)), list(map(Var, node.avals))
            eqns.append(node.eqn.replace(operands, results, source_info=label))
        flat = _jax.inlined(_jax.assemble(inputs, list(map(atom, self._results)), eqns))
        return _jax.split_closed(flat)[0]

    def with_jaxpr(self, jaxpr: Jaxpr) -> "Window":
        """Returns this window spelt another way. Each op must keep the label of one of its own."""
        other = dataclasses.replace(self)
        vars(other)["jaxpr"] = jaxpr
        return other

    def op(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Op:
        """Returns one of its ops, at the site where the program wrote it."""
        return Op.of(eqn, operands, self._nodes[int(eqn.source_info.name_stack.stack[0].name)].site)

    def matmul(self, eqn: JaxprEqn) -> tuple[Matmul, Format | None, marks.Mark]:
        """Returns how the policy runs one of its matmuls; see `decisions.matmul_format`."""
        return decisions.matmul_format(self.op(eqn, [self._values(atom) for atom in eqn.invars]))

    def bind(self, eqn: JaxprEqn, *arrays: Any, wide: bool = False, **changed: Any) -> list[Any]:
        """Runs one of its ops under the policy, on arrays of any size and floating-point dtype.

        `wide` gives a matmul a float32 result.
        """

        def operand(atom: Any, array: Any) -> Value:
            aval = jax.typeof(array)
            if dtype_of(atom.aval) in CASTABLE:
                aval = aval.update(dtype=atom.aval.dtype, weak_type=atom.aval.weak_type)
            return Value(array, aval, self._values(atom).past)

        resized = eqn.replace(params=eqn.params | changed) if changed else eqn
        op = self.op(resized, list(map(operand, eqn.invars, arrays)))
        if "subfuns" not in op.params:
            op = op._replace(eqn=None)
        with jax.named_scope(eqn.source_info.name_stack.stack[0].name):
            if "precision" in eqn.params and (decided := self.matmul(eqn))[1]:
                # A block runs in the format that the whole would.
                shapes = tuple(value.aval.shape for value in op.operands[:2])
                matmul = dataclasses.replace(decided[0], params=op.params, shapes=shapes)  # type: ignore[arg-type]
                matmul = dataclasses.replace(matmul, wide_result=wide or matmul.wide_result)
                return [self.caster.multiply(op, matmul, *decided[1:]).data]
            return [value.data for value in self.caster.bind(op)]

    @functools.cached_property
    def _values(self) -> Callable[[Any], Value]:
        """Maps each atom to a value with its type and past, and no array."""
        known = {
            var: Value(None, var.aval, source.past)
            for var, source in zip(self.jaxpr.invars, self.inputs, strict=True)
        }

        def value(atom: Any) -> Value:
            return Value(None, atom.aval) if isinstance(atom, Literal) else known[atom]

        for eqn in self.jaxpr.eqns:
            op = self.op(eqn, list(map(value, eqn.invars)))
            for var in eqn.outvars:
                past = Past(True) if "precision" in eqn.params else decisions.past_of(var.aval, op)
                known[var] = Value(None, var.aval, past)
        return value


class Cut(NamedTuple):
    """A window as it stands in one program: the values of its inputs, and its steps."""

    window: Window
    sources: list[Value]
    steps: list[Step]

    def scope(self, name: str, why: str) -> Any:
        """Returns the scope to bind a replacement under, so that reports can place its ops."""
        return jax.named_scope(marks.labels(name, why, [s.eqn.source_info for s in self.steps]))


def cut(
    tape: Tape,
    wanted: Step | Sequence[Value],
    is_source: Callable[[Value], bool],
    stored_dtype: Callable[[Value], Any] = lambda value: value.stored_dtype,
) -> Cut:
    """Returns the window that ends in a step, bound or not, or in some values of the tape.

    It reaches back to the values that `is_source` accepts, and to those that no step made.
    """
    sources: dict[Value, int] = {}
    steps: dict[Step, int] = {}
    nodes: list[_Node] = []

    def locate(value: Value) -> Any:
        step = tape.maker(value)
        if step is not None and not is_source(value):
            return visit(step), step.results.index(value)
        scalar = _jax.known_scalar(value.data)
        if scalar is not None and value.stored_dtype == value.dtype:
            return _Scalar(np.asarray(scalar).astype(value.dtype).tobytes(), value.aval)
        return sources.setdefault(value, len(sources))

    def visit(step: Step) -> int:
        if step not in steps:
            eqn, operands = step.eqn, tuple(map(locate, step.operands))
            what = eqn.primitive, step.rule or tuple(eqn.params.items()), eqn.ctx
            avals = tuple(var.aval for var in eqn.outvars)
            steps[step] = len(nodes)
            nodes.append(_Node(what, _shared(step), operands, avals, _jax.emptied(eqn)))
        return steps[step]

    if isinstance(wanted, Step):
        results = tuple((visit(wanted), i) for i in range(len(wanted.results)))
    else:
        results = tuple(map(locate, wanted))
    inputs = tuple(Input(value.aval, stored_dtype(value), value.past) for value in sources)
    window = Window(inputs, tuple(nodes), results, Caster(tape.reenter, staging=True))
    return Cut(window, list(sources), list(steps))


def _shared(step: Step) -> Site:
    """Returns a step's site without its path, unless a format or a report may read that."""
    site = step.site
    if not site.path or (
        step.is_matmul and (site.policy.compute not in NAMES.values() or site.region.report)
    ):
        return site
    return dataclasses.replace(site, path=())
