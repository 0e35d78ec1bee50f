"""Puts the whole batch's counts in place of a micro-batch's own.

They are computed from the plain loss, and found in the differentiated, autocast step by how they
are made from the batch.
"""

import collections
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts.rows import Count, Rows, Share, is_plain_array
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, Some, Var, is_inexact
from autoprec._policy import safety
from autoprec._training.arrays import as_written
from autoprec._training.microbatches.batch import Batch, Step


class Plain(NamedTuple):
    """The loss of the joined batch, what is known of it, and the counts that it needs."""

    jaxpr: AnyJaxpr
    rows: Rows
    shares: Mapping[Var, Share]
    counts: Collection[Count]


def refusal(why: str) -> ValueError:
    return ValueError(
        f"With microbatches=, this loss would differ from that of the joined batch: {why}. "
        "Take the batch whole, or pass weight_fn= to average the micro-batches' own losses, as "
        "`weight_fn=lambda *_, **__: 1` does."
    )


def with_whole(step: Step, state: Any, batch: Batch, plain: Plain) -> Step:
    """Returns the step with the loss's counts replaced. Its aux and its state keep their own."""
    trace = jax.make_jaxpr(lambda part, state: step(state, part), return_shape=True)
    traced, shapes = trace(batch.part(jnp.int32(0)), state)
    jaxpr = _jax.inlined(traced, _body, lines=True)
    names = _Names(batch, plain)
    in_plain, in_step = names.of(plain.jaxpr, plain.rows), names.of(jaxpr, None)
    if any(names.called[0][what] != names.called[1][what] for what in names.called[0]):
        raise refusal("a count that it divides by cannot be told from others in its gradient")
    makers = collections.defaultdict(list)
    for eqn in (x for x in jaxpr.eqns if not _hands_on(x)):
        for var in eqn.outvars:
            makers[in_step.get(var)].append(var)

    def own(var: Var) -> list[Var]:
        if var not in in_plain or not makers[in_plain[var]]:
            raise refusal("a count that it divides by cannot be found in its gradient")
        return makers[in_plain[var]]

    wanted = [count.var for count in plain.counts]
    if {in_plain.get(count.var, -1) for count in plain.rows.local} & {*map(in_plain.get, wanted)}:
        raise refusal("one count serves both the loss and a layer's statistics")
    with as_written():
        drawn = {x: _over_parts(jaxpr, own(x)[0], batch) for x in _drawn_sums(plain, wanted)}
        values = _computed(plain.jaxpr, wanted, batch.split, drawn)
        whole = {
            var: _as(var, value / batch.count**count.degree if count.degree else value)
            for count, value in zip(plain.counts, values, strict=True)
            for var in own(count.var)
        }
    marks = jax.tree.leaves(jax.tree.broadcast((True, (False, True, False)), shapes))
    outputs = _jax.split_closed(jaxpr)[0].outvars
    kept = set(_jax.needed(jaxpr.eqns, [x for x, mark in zip(outputs, marks, strict=True) if mark]))

    def apply(eqn: Eqn, pairs: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        results = mine = _jax.bind(eqn, [new for _, new in pairs])
        if eqn in kept and any(old is not new for old, new in pairs):
            mine = _jax.bind(eqn, [old for old, _ in pairs])
        return list(zip(mine, map(whole.get, eqn.outvars, results), strict=True))

    def run(state: Any, part: Some) -> Any:
        given = [(x, x) for x in jax.tree.leaves((part, state))]
        with as_written():
            pairs = _jax.evaluate(jaxpr, given, apply, constant=lambda x, _: (x, x))
        leaves = [pair[not mark] for pair, mark in zip(pairs, marks, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_jax.as_array, leaves))

    return run


class _Names:
    """Numbers the values that rest on no parameter, alike in all programs that make them alike.

    Attributes:
        called: For each program so far, how many of its calls return such a value of each type.
    """

    def __init__(self, batch: Batch, plain: Plain) -> None:
        self._batch = batch
        self.called: list[collections.Counter[Hashable]] = []
        self._numbers: dict[Hashable, int] = {}
        behind = _jax.needed(plain.jaxpr.eqns, [count.var for count in plain.counts])
        self._calls = {x.primitive for x in behind if safety.kind_of(x) == safety.CALL}

    def of(self, closed: AnyJaxpr, rows: Rows | None) -> dict[Var, int]:
        """Returns the names in a micro-batch's program, or in the whole batch's given its rows."""
        jaxpr, consts = _jax.split_closed(closed)
        arrays = jaxpr.invars[: len(self._batch.split)]
        names = {var: self._number(("batch", i)) for i, var in enumerate(arrays)}
        parameters = set(map(id, jax.tree.leaves(self._batch.learned)))
        for var, x in zip(jaxpr.constvars, consts, strict=True):
            key: Hashable = self._constant(*rows.constants[var] if rows else (x, x))
            # The step also closes over parameters and the loss scale, which the plain loss lacks.
            if id(x) not in parameters and (rows or key in self._numbers):
                names[var] = self._number(key)
        data = _jax.downstream(jaxpr.eqns, arrays)
        self.called.append(seen := collections.Counter[Hashable]())
        for eqn in jaxpr.eqns:
            twin = rows.twins[eqn,] if rows else eqn
            operands = [
                names.get(x)
                if isinstance(x, Var)
                else self._number(self._constant(x.val, other.val))
                for x, other in zip(eqn.invars, twin.invars, strict=True)
            ]
            if _hands_on(eqn):
                given = zip(eqn.outvars, operands, strict=False)
                names |= {var: name for var, name in given if name is not None}
                continue
            if safety.kind_of(eqn) != safety.CALL:
                made = [None not in operands] * len(eqn.outvars)
                key = (*operands, *self._params(eqn, twin))
            else:  # Autodiff gives it more operands and results, so its place among them counts.
                wanted = eqn.primitive in self._calls
                made = _made_of(eqn, operands, data) if wanted else [False] * len(eqn.outvars)
                key = None
            within = collections.Counter[Hashable]()
            for i, (var, other) in enumerate(zip(eqn.outvars, twin.outvars, strict=True)):
                if made[i]:
                    sizes = self._of_a_part(*(getattr(x.aval, "shape", ()) for x in (var, other)))
                    what = eqn.primitive, is_inexact(var.aval), *(n for n in sizes if n != 1)
                    place = (seen[what], within[what]) if key is None else (key, i)
                    names[var] = self._number((what, place))
                    within[what] += 1
            seen.update(within.keys() if key is None else ())
        return names

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _constant(self, value: Any, doubled: Any) -> Hashable:
        if not is_plain_array(value):
            return "array", id(value)
        whole, twice = (np.asarray(x, float).ravel() for x in (value, doubled))
        if len(np.unique(whole)) == 1:
            whole, twice = whole[:1], twice[:1]
        if not 0 < whole.size == twice.size <= 16:
            return whole.tobytes()
        part = self._of_a_part(whole.tolist(), twice.tolist())
        return tuple(x if x.is_integer() else f"{x:.5g}" for x in part)

    def _params(self, eqn: Eqn, twin: Eqn) -> list[Hashable]:
        """Returns the parameters that say what an op computes, as opposed to its dtypes."""
        found: list[Hashable] = []
        for name, value in eqn.params.items():
            own, other = (x if type(x) is tuple else (x,) for x in (value, twin.params[name]))
            if all(type(n) is int for n in own):
                found.append(self._of_a_part(own, other))
            elif isinstance(value, (tuple, str, bool)) and name != "weak_type":
                found.append(value)
        return found

    def _of_a_part(self, whole: Any, doubled: Any) -> tuple[float, ...]:
        """Returns what some numbers would be for one micro-batch."""

        def one(a: float, b: float) -> float:
            if a == 2 * b:
                return a * self._batch.count
            return a if a == b else a - (b - a) + (b - a) / self._batch.count

        return tuple(map(one, whole, doubled))


def _hands_on(eqn: Eqn) -> bool:
    """Returns whether an op keeps each value and their order. Autocast adds and drops these."""
    if safety.kind_of(eqn) == safety.CAST:
        return is_inexact(eqn.invars[0].aval) and is_inexact(eqn.outvars[0].aval)
    if safety.has(eqn, safety.RESHAPES) and eqn.primitive.name != "transpose":
        return _jax.size_of(eqn.invars[0].aval) == _jax.size_of(eqn.outvars[0].aval)
    return safety.has(eqn, safety.LABEL)


def _made_of(call: Eqn, names: list[int | None], data: set[Var]) -> list[bool]:
    """Returns, for each result of a call, whether it derives from the batch and no parameter."""
    closed = _jax.trace(lambda *xs: _jax.bind(call, xs), [x.aval for x in call.invars])
    is_data = [isinstance(x, Var) and x in data for x in call.invars]
    learned = _jax.dependent_outputs(closed, [name is None for name in names])
    return [
        a and not b for a, b in zip(_jax.dependent_outputs(closed, is_data), learned, strict=True)
    ]


def _body(eqn: Eqn) -> AnyJaxpr | None:
    """Opens jits, and checkpoints behind the barrier that keeps XLA from saving their values."""
    if eqn.primitive.name != _jax.CHECKPOINT:
        return _jax.jit_body(eqn)

    def run(*arrays: Array) -> list[Any]:
        pinned = eqn.params["differentiated"] and np.any(eqn.params["prevent_cse"])
        return _jax.evaluate(
            eqn.params["jaxpr"], lax.optimization_barrier(arrays) if pinned else arrays
        )

    with as_written():
        return _jax.trace(run, [x.aval for x in eqn.invars])


def _drawn_sums(plain: Plain, wanted: list[Var]) -> list[Var]:
    """Returns the sums of random values behind some counts. Each micro-batch draws its own."""
    random, found = set[Var](), []
    for eqn in _jax.needed(plain.jaxpr.eqns, wanted):
        inside = [eqn, *(x for body in _jax.bodies(eqn) for x in _jax.walk(body))]
        draws = any(x.primitive.name.startswith(("random_", "rng_")) for x in inside)
        for var in eqn.outvars if draws or random.intersection(_jax.variables(eqn.invars)) else ():
            share = plain.shares[var]
            if share.total and (share.bent or share.counts):
                raise refusal("it takes more than a sum of random values over the rows")
            found += [var] * share.total
            random.update(() if share.total else [var])
    return found


def _over_parts(jaxpr: AnyJaxpr, var: Var, batch: Batch) -> Array:
    parts = jax.vmap(lambda i: _computed(jaxpr, [var], batch.part(i), {})[0])
    return parts(jnp.arange(batch.count)).sum(0)


def _computed(closed: AnyJaxpr, wanted: list[Var], arrays: Some, given: Mapping[Var, Array]) -> Any:
    """Returns values that need nothing but the batch's `arrays`, and some `given` ones."""
    jaxpr, consts = _jax.split_closed(closed)
    known = dict(zip(jaxpr.constvars, consts, strict=True))
    known |= dict(zip(jaxpr.invars, arrays.values(), strict=False))
    known |= {var: _as(var, x) for var, x in given.items()}
    inputs = list(dict.fromkeys([*known, *jaxpr.invars]))
    program = _jax.closed_jaxpr({}, inputs, wanted, _jax.needed(jaxpr.eqns, wanted, given))
    program = _jax.without_dead_code(program)  # A scan that counts may compute the loss too.
    return _jax.evaluate(program, list(map(known.get, inputs)))


def _as(var: Atom, value: Array) -> Array:
    return _jax.convert(jnp.reshape(value, var.aval.shape), var.aval.dtype, var.aval.weak_type)
