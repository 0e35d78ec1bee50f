"""What a pass takes and returns: a jaxpr, and the few facts that stand beside it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import decisions, marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import CURRENT, Site
from autoprec._cast.values import Value
from autoprec._facts import summaries
from autoprec._facts.pasts import UNKNOWN, Past, of_array
from autoprec._formats.matmul import Format, Matmul
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, Primitive, Var
from autoprec._policy import safety


class Placed(_jax.SourceInfo):
    """The `source_info` of an equation once calls are opened.

    Attributes:
        site: Where it stands.
        rule: For a cheap `custom_jvp`, what stands for its parameters in a comparison.
        cheap: Whether it is ours to compute again, for little, and the same up to a rounding.
    """

    def __init__(self, eqn: Eqn, site: Site) -> None:
        super().__init__(eqn.source_info.traceback, eqn.source_info.name_stack)
        self.site = site
        self.rule: Hashable = None
        is_custom = eqn.primitive.name == _jax.CUSTOM_JVP
        if is_custom and not site.handled and summaries.summarise_eqn(eqn).cheap:
            with CURRENT(site.region):
                self.rule = _jax.rule_key(eqn)
        self.cheap = not site.handled and (bool(self.rule) or summaries.is_cheap(eqn))


def site_of(eqn: Eqn) -> Site:
    return eqn.source_info.site


def is_cheap(eqn: Eqn) -> bool:
    return eqn.source_info.cheap


class Replacement(NamedTuple):
    """What stands for some equations.

    Attributes:
        run: Gives its results from its operands, when the caster reaches it.
        reads: For each operand that only its matmuls read, their dtype.
        stores: The dtype in which its results are computed, if that is not float32.
    """

    run: Callable[[list[Value]], Sequence[Value]]
    reads: Sequence[np.dtype | None] = ()
    stores: np.dtype | None = None


replacement_p = Primitive(_jax.REPLACEMENT)  # Only ever part of a `Program`.
replacement_p.multiple_results = True


def replacement(at: Eqn, operands: Sequence[Atom], results: Sequence[Var], how: Replacement) -> Eqn:
    """Returns the equation of a replacement that stands where `at` does."""
    eqn = at.replace(list(operands), list(results), replacement_p, {"how": how}, frozenset())
    eqn.source_info = Placed(eqn, site_of(at))
    return eqn


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A block, or the body of a call.

    Attributes:
        jaxpr: Its ops, with the types that the program declared. Its constants may be tracers.
        site: Where it stands.
        caster: What will bind its ops.
        pasts: The past of its inputs and constants, and of all its values once calls are opened.
        held: How many of its last outputs may never be read, as a `with` block's locals. It is
            None for the body of a call.
    """

    jaxpr: AnyJaxpr
    site: Site
    caster: Caster
    pasts: Mapping[Var, Past]
    held: int | None = None

    @classmethod
    def of(
        cls,
        jaxpr: AnyJaxpr,
        inputs: Sequence[Past],
        site: Site,
        caster: Caster,
        held: int | None = None,
    ) -> Program:
        """Returns the program of a jaxpr, given the past of each input."""
        ops, consts = _jax.split_closed(jaxpr)
        given = [*map(of_array, consts), *inputs]
        pasts = dict(zip([*ops.constvars, *ops.invars], given, strict=True))
        return cls(jaxpr, site, dataclasses.replace(caster, staging=True), pasts, held)

    @property
    def eqns(self) -> list[Eqn]:
        return self.jaxpr.eqns

    @property
    def inputs(self) -> list[Var]:
        return _jax.split_closed(self.jaxpr)[0].invars

    @property
    def outputs(self) -> list[Atom]:
        return _jax.split_closed(self.jaxpr)[0].outvars

    @functools.cached_property
    def constants(self) -> dict[Var, Any]:
        jaxpr, consts = _jax.split_closed(self.jaxpr)
        return dict(zip(jaxpr.constvars, consts, strict=True))

    @functools.cached_property
    def makers(self) -> dict[Var, Eqn]:
        return _jax.makers(self.jaxpr)

    @functools.cached_property
    def readers(self) -> dict[Var, list[Eqn]]:
        return _jax.readers(self.jaxpr)

    @functools.cached_property
    def order(self) -> dict[Eqn, int]:
        return {eqn: i for i, eqn in enumerate(self.eqns)}

    @functools.cached_property
    def before_matmuls(self) -> set[Eqn]:
        """The matmuls, and the ops that they need."""
        products = [var for eqn in self.eqns if summaries.is_product(eqn) for var in eqn.outvars]
        return set(_jax.needed(self.eqns, products))

    @functools.cached_property
    def _matmuls(self) -> dict[Eqn, Any]:
        return {}

    def maker(self, atom: Atom) -> Eqn | None:
        return self.makers.get(atom) if isinstance(atom, Var) else None

    def behind(
        self, atoms: Sequence[Atom], takes: Callable[..., Any], through: Callable[..., Any] = bool
    ) -> list[Eqn]:
        """Returns, in order, the makers of the values that it `takes`, back from `atoms`."""
        found, pending = set[Eqn](), _jax.variables(atoms)
        while pending:
            if takes(var := pending.pop()) and (eqn := self.maker(var)) and eqn not in found:
                found.add(eqn)
                pending += _jax.variables(eqn.invars) if through(eqn) else []
        return sorted(found, key=self.order.__getitem__)

    def past(self, atom: Atom) -> Past:
        return self.pasts.get(atom, UNKNOWN) if isinstance(atom, Var) else UNKNOWN

    def matmul(self, eqn: Eqn) -> tuple[Matmul, Format | None, marks.Mark]:
        """Returns how the policy runs one of its matmuls; see `decisions.matmul_format`."""
        if eqn not in self._matmuls:
            operands = [Value(None, x.aval, self.past(x)) for x in eqn.invars]
            self._matmuls[eqn] = decisions.matmul_format(Op.of(eqn, operands, site_of(eqn)))
        return self._matmuls[eqn]

    def operand_dtypes(self, eqn: Eqn) -> Sequence[np.dtype | None]:
        """Returns the dtype in which an op's matmuls read each operand, if we cast any."""
        if eqn.primitive is replacement_p:
            return eqn.params["how"].reads
        is_ours = safety.kind_of(eqn) == safety.MATMUL and not site_of(eqn).handled
        format = self.matmul(eqn)[1] if is_ours else None
        return [format.operand_dtype] * 2 if format else []

    def with_eqns(self, eqns: Sequence[Eqn], copies: Mapping[Var, Atom] | None = None) -> Program:
        """Returns it with other equations, less dead ones, given each new variable's original."""
        jaxpr = _jax.closed_jaxpr(self.constants, self.inputs, self.outputs, eqns)
        new = {var: self.past(old) for var, old in (copies or {}).items()}
        return dataclasses.replace(self, jaxpr=jaxpr, pasts={**self.pasts, **new})

    def with_changed(self, changed: Mapping[Eqn, Eqn]) -> Program:
        """Returns it with others in place of some equations."""
        return self.with_eqns([changed.get(eqn, eqn) for eqn in self.eqns]) if changed else self

    def run(
        self, operands: Sequence[Value], made: Callable[[Var, Value], None] | None = None
    ) -> list[Value]:
        """Binds its ops, and returns its results. `made` is told of each value once it exists."""

        def apply(eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
            try:
                if eqn.primitive is replacement_p:
                    results = eqn.params["how"].run(operands)
                else:
                    results = self.caster.apply(Op.of(eqn, operands, site_of(eqn)))
            except Exception as error:
                error.add_note(f"autocast was running the op from {_jax.user_line(eqn)}")
                raise
            for var, value in zip(eqn.outvars, results, strict=True):
                if safety.kind_of(eqn) == safety.CALL or eqn.primitive is replacement_p:
                    value.past = self.past(var)
                if made:
                    made(var, value)
            return results

        def constant(array: Array, aval: _jax.Aval) -> Value:
            return Value(array, aval, of_array(array))

        return _jax.evaluate(self.jaxpr, operands, apply, constant=constant)


def renamed(eqn: Eqn, new: Mapping[Var, Var]) -> Eqn:
    """Returns an equation with others in place of some of its variables."""
    both = (eqn.invars, eqn.outvars)
    return eqn.replace(*([new.get(x, x) if isinstance(x, Var) else x for x in xs] for xs in both))


def copied(eqns: Sequence[Eqn], replaced: Sequence[Var]) -> tuple[list[Eqn], dict[Var, Var]]:
    """Returns the equations with new variables for those `replaced`, and the original of each."""
    new = {var: Var(var.aval) for var in replaced}
    copies = [renamed(eqn, new) for eqn in eqns]
    return copies, {copy: var for var, copy in new.items()}


def in_rewrite(scope: marks.Labels, mark: marks.Mark) -> Any:
    """Returns the context in which a replacement binds its ops."""
    return _jax.located(None, _jax.name_stack().extend(scope).extend(mark))


def named_jit(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Returns `fn` in a jit, so that JAX differentiates it once for all equal layers."""

    def call(*arrays: Array) -> Any:
        return fn(*arrays)

    call.__name__ = name
    return jax.jit(call)
