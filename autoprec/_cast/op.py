"""An op that the program wants to run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autoprec import _jax
from autoprec._cast.region import Site
from autoprec._cast.values import Value
from autoprec._jax import Eqn, Params, Primitive
from autoprec._policy import safety


class Op(NamedTuple):
    """A bind, and where it stands.

    Attributes:
        primitive: The op.
        params: Its parameters, as `bind` takes them.
        operands: Its operands.
        site: Where it stands.
        eqn: Its equation, if it comes from a jaxpr.
    """

    primitive: Primitive
    params: Params
    operands: Sequence[Value]
    site: Site
    eqn: Eqn | None = None

    @classmethod
    def of(cls, eqn: Eqn, operands: Sequence[Value], site: Site) -> "Op":
        """Returns the op that an equation makes on these operands."""
        return cls(eqn.primitive, eqn.primitive.get_bind_params(eqn.params), operands, site, eqn)

    @property
    def entry(self) -> safety.Entry:
        """Its row of the safety list."""
        policy = self.site.region.policy
        return safety.lookup(self.primitive.name, policy.ops if policy else ())

    def result_avals(self) -> list[Any]:
        """Returns the declared types of its results."""
        if self.eqn is not None:
            return [var.aval for var in self.eqn.outvars]
        if self.primitive.name == _jax.JIT:
            return list(self.params["jaxpr"].out_avals)
        return _jax.result_avals(self.primitive, self.params, [v.aval for v in self.operands])
