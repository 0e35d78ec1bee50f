"""The one walker: takes an analysis through calls, branches and loops."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from autoprec._jax.jaxprs import bodies, split_closed, variables
from autoprec._jax.types import AnyJaxpr, Atom, Eqn, Literal, Params

Fact = TypeVar("Fact")
Path: TypeAlias = tuple[Eqn, ...]  # The calls around an op, outermost first.


class Body(NamedTuple):
    """A program that a call runs, and how it gets its inputs.

    Attributes:
        jaxpr: The program.
        operands: For each input, the position of the call's operand.
        carries: The inputs that a loop feeds with the first results.
        rows: The inputs that get one row of their operand at a time.
        returns: Whether its results become the call's, as opposed to a loop's test.
    """

    jaxpr: AnyJaxpr
    operands: Sequence[int]
    carries: range = range(0)
    rows: range = range(0)
    returns: bool = True

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns a loop's operands for this program: constants, first carries and stacks."""
        given = [operands[i] for i in self.operands]
        start, stop = self.carries.start, self.carries.stop
        return given[:start], given[start:stop], given[stop:]


def entered(eqn: Eqn) -> list[Body]:
    """Returns the programs of a call. There are none if we cannot tell what they are given."""
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.invars)
    if name == "scan":
        start, carries = scan_arity(params)
        end = start + carries
        return [Body(params["jaxpr"], range(count), range(start, end), range(end, count))]
    if name == "while":
        first, own = params["cond_nconsts"], params["body_nconsts"]
        read = [*range(first), *range(first + own, count)]
        return [
            Body(params["body_jaxpr"], range(first, count), range(own, count - first)),
            Body(params["cond_jaxpr"], read, range(first, len(read)), returns=False),
        ]
    if name == "cond":
        return [Body(branch, range(1, count)) for branch in params["branches"]]
    arity = count, len(eqn.outvars)
    fitting = (x for x in bodies(eqn)[:1] if (len(x.invars), len(x.outvars)) == arity)
    return [Body(jaxpr, range(count)) for jaxpr in fitting]


def scan_arity(params: Params) -> tuple[int, int]:
    """Returns how many constants and how many carries a scan has."""
    if "num_carry" in params:  # Until JAX 0.10 is dropped.
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def counted_trips(loop: Eqn) -> int | None:
    """Returns how often a while loop runs at most, if it counts up from one literal to another."""
    step, test = entered(loop)
    body, cond = (split_closed(x.jaxpr)[0] for x in (step, test))
    eqns = [eqn for eqn in cond.eqns if eqn.primitive.name != "convert_element_type"]
    if [eqn.primitive.name for eqn in eqns] != ["lt"]:
        return None
    (counter, end), carries = eqns[0].invars, cond.invars[test.carries.start :]
    if counter not in carries or counter.aval.dtype.kind != "i":
        return None
    i = carries.index(counter)
    start, before = step.split(loop.invars)[1][i], body.invars[step.carries[i]]
    for add in (eqn for eqn in body.eqns if eqn.primitive.name == "add"):
        counts = add.invars[0] is before and add.outvars[0] is body.outvars[i]
        if counts and not variables([start, add.invars[1], end]):
            return int(end.val - start.val)
    return None


class Walker(Generic[Fact]):
    """A forward analysis. A subclass says what one op does to its facts, and how two facts join."""

    def constant(self, atom: Atom, path: Path) -> Fact:
        """Returns the fact of a literal or a constant."""
        raise NotImplementedError

    def apply(self, eqn: Eqn, operands: list[Fact], path: Path) -> Sequence[Fact]:
        """Returns the facts of an op's results. For a call, it may ask `call`."""
        raise NotImplementedError

    def join(self, one: Fact, other: Fact) -> Fact:
        """Returns the fact of a value that may be either. Repeated joins must stop changing."""
        raise NotImplementedError

    def row(self, stack: Fact) -> Fact:
        """Returns the fact of one row, as a scan takes it."""
        return stack

    def trips(self, loop: Eqn) -> int | None:
        """Returns how often a loop runs at most, if that is known."""
        return loop.params.get("length")

    def facts(self, jaxpr: AnyJaxpr, inputs: Sequence[Fact], path: Path = ()) -> dict[Any, Fact]:
        """Returns the fact of each of a jaxpr's variables."""
        jaxpr = split_closed(jaxpr)[0]
        env = {var: self.constant(var, path) for var in jaxpr.constvars}
        env.update(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            results = self.apply(eqn, self._read(env, eqn.invars, path), path)
            env.update(zip(eqn.outvars, results, strict=True))
        return env

    def results(self, jaxpr: AnyJaxpr, inputs: Sequence[Fact], path: Path = ()) -> list[Fact]:
        """Returns the facts of a jaxpr's results."""
        return self._read(self.facts(jaxpr, inputs, path), split_closed(jaxpr)[0].outvars, path)

    def call(
        self, eqn: Eqn, operands: Sequence[Fact], path: Path
    ) -> tuple[list[Fact], list[list[Fact]]] | None:
        """Returns the facts of a call's results, and of each body's inputs, if it has any."""
        operands, given, returned = list(operands), [], []
        for body in entered(eqn):
            carried = [body.operands[i] for i in body.carries] if body.returns else []
            for trip in itertools.count(1):
                before = [self.join(operands[i], operands[i]) for i in carried]
                for i, fact in zip(carried, before, strict=True):
                    operands[i] = fact
                inputs = [operands[i] for i in body.operands]
                inputs = [self.row(x) if i in body.rows else x for i, x in enumerate(inputs)]
                results = self.results(body.jaxpr, inputs, (*path, eqn))
                for n, i in enumerate(carried):
                    operands[i] = results[n] = self.join(operands[i], results[n])
                if results[: len(carried)] == before or trip >= (self.trips(eqn) or math.inf):
                    break
            given.append(inputs)
            if body.returns:
                stacks = eqn.primitive.name == "scan"
                returned.append([self.join(x, x) for x in results] if stacks else results)
        if not given:
            return None
        return [functools.reduce(self.join, each) for each in zip(*returned, strict=True)], given

    def _read(self, env: dict[Any, Fact], atoms: Sequence[Atom], path: Path) -> list[Fact]:
        return [self.constant(x, path) if isinstance(x, Literal) else env[x] for x in atoms]
