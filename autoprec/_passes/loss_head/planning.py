"""The pass: replaces each large head that a loss or a metric reads, and says why it leaves any."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.region import change, inside
from autoprec._cast.values import Value
from autoprec._facts import axes, summaries
from autoprec._formats.quantized import is_delayed
from autoprec._jax import AnyJaxpr, Array, Eqn, Var
from autoprec._passes import fragments
from autoprec._passes.fragments import Fragment
from autoprec._passes.loss_head import cuts, finding, spellings
from autoprec._passes.loss_head.derivative import differentiable
from autoprec._passes.loss_head.finding import Head
from autoprec._passes.loss_head.loops import Loops
from autoprec._passes.program import Program, Replacement, copied, replacement, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import FP16

NAME = "loss_head"
# Whether the block's program will be run inside another block, which may hold the loss.
FOR_AN_OUTER_BLOCK = jax.make_user_context(False)
_SERVED = "served"
_PICKED = "a label's logit is picked by a mask, whose gradient needs no array of zeros"
_AT_STAKE = ". They take {:,.0f} MiB, and their gradient more: compute the loss inside the block"
_MEANS = 4  # Each has a gradient of its own in the forward pass, unless nothing reads that.


def chunk(program: Program) -> Program:
    """Returns the program with its heads chunked. A student's comes before its teacher's."""
    heads = [
        finding.follow(program, eqn) for eqn in program.eqns if finding.is_wide(program, eqn, 2)
    ]
    notes = {}
    if program.held is not None and FOR_AN_OUTER_BLOCK.value:
        leaving = (head for head in heads if head.obstacle == finding.ESCAPES)
        undecided = {eqn: _undecided(eqn) for head in leaving for eqn in head.eqns}
        heads = [head for head in heads if head.dot not in undecided]
        program = program.with_changed(undecided)
    for head in sorted(heads, key=lambda head: -len(head.eqns)):
        [logits], reason = head.dot.outvars, head.obstacle
        if not reason and logits in program.makers:
            result = _chunked(program, logits)
            program, reason = (program, result) if isinstance(result, str) else (result, "")
        likely = finding.is_wide(program, head.dot, 8) and not finding.obstacle(head.dot)
        if reason and (head.is_scored or (likely and not head.is_layer)):
            if reason == finding.ESCAPES:
                reason += _AT_STAKE.format(_jax.size_of(logits.aval) * 4 / 2**20)
            notes[logits] = marks.note("declined", NAME, reason)
    left = ((program.maker(logits), note) for logits, note in notes.items())
    changed = {eqn: marks.scoped(eqn, note) for eqn, note in left if eqn}
    return program.with_changed(changed | _picked(program))


def is_undecided(eqn: Eqn) -> bool:
    """Returns whether an op belongs to a head that was left to an outer block."""
    return any(entry.name == change(_SERVED) for entry in eqn.source_info.name_stack.stack)


def _undecided(eqn: Eqn) -> Eqn:
    """Returns an op that is bound as written, for a block around this one to cast or chunk."""
    scope = change(_SERVED, **inside(site_of(eqn).region))

    def run(operands: list[Value]) -> list[Value]:
        with jax.named_scope(marks.RESTORE):
            arrays = [value.visible() for value in operands]
        with jax.named_scope(scope):
            return list(map(Value, _jax.bind(eqn, arrays)))

    return replacement(eqn, eqn.invars, eqn.outvars, Replacement(run))


def _picked(program: Program) -> dict[Eqn, Eqn]:
    """Returns what stands for each gather of a label's logit from logits that stay whole."""
    changed = {}
    for eqn in filter(spellings.picks_one_a_row, program.eqns):
        logits, site = eqn.invars[0], site_of(eqn)
        wanted = site.is_plain and site.policy.recompute and program.past(logits).activation
        if wanted and _jax.size_of(logits.aval) >= finding.MIN_LOGITS:
            found = fragments.cut(program, [eqn], eqn.outvars)
            if axes.has_static_shapes(found.jaxpr):
                scope = found.scope("pick", _PICKED)
                changed[eqn] = found.replaced(eqn.outvars, scope, functools.partial(_pick, found))
    return changed


def _pick(gather: Fragment, *arrays: Array) -> list[Any]:
    bind = spellings.picking(gather.bind, gather.jaxpr.invars[:1])
    return _jax.evaluate(gather.jaxpr, arrays, lambda eqn, args: bind(eqn, *args))


def _chunked(program: Program, logits: Var) -> Program | str:
    """Returns the program with one head chunked, or why it cannot be."""
    head = finding.follow(program, program.makers[logits])
    result = head.obstacle or _replaced(program, head)
    slices = [e for e in head.eqns if e.primitive.name == "slice" and e.outvars[0] in head.whole]
    if not isinstance(result, str) or head.obstacle or not slices:
        return result
    # Each slice has rows of its own, so it becomes a head of its own.
    parts = [logits]
    for eqn in slices:
        path = _jax.needed(head.eqns, eqn.invars)
        path, new = copied([*path, eqn], [var for op in path for var in op.outvars])
        eqns = [x for op in program.eqns for x in (path if op is eqn else [op])]
        program = program.with_eqns(eqns, new)
        parts.append(path[0].outvars[0])
    for part in reversed(parts):
        if (
            part in program.makers
            and (head := finding.follow(program, program.makers[part])).is_scored
        ):
            if isinstance(chunked := head.obstacle or _replaced(program, head), str):
                return result
            program = chunked
    return program


def _replaced(program: Program, head: Head) -> Program | str:
    eqns, outputs = finding.with_sides(program, head), set(_jax.variables(program.outputs))
    within, [logits] = set(eqns), head.dot.outvars
    made = (var for eqn in head.eqns for var in eqn.outvars)
    used = [var for var in made if var in outputs or not within.issuperset(program.readers[var])]
    results = [var for var in used if not head.is_large(var)]
    # A block may hand out its logits beside their maximum, and the two must then agree.
    held = head.whole & outputs
    agreeing = head.selections(held).intersection(results) if held else set()
    shared = [logits] * bool(agreeing)
    if agreeing and any(e.primitive.name == "slice" and e.outvars[0] in head.whole for e in eqns):
        results, shared = [var for var in results if var not in agreeing], []
    eqns = _jax.needed(eqns, results)
    if not results:
        return finding.ESCAPES
    found = fragments.cut(program, eqns, results)
    plan = _plan(found, eqns.index(head.dot), bool(shared))
    if isinstance(plan, str):
        return plan
    new = found.replaced([*results, *shared], found.scope(NAME, plan[1]), plan[0])

    # What is large and still read gets equations of its own, which die if nothing reads them.
    spare = _jax.needed(head.eqns, [var for var in used if var not in results], shared)
    copies, renamed = copied(spare, results)
    twice = marks.note("duplicate", NAME, "")
    own = {
        e: marks.scoped(x, twice) if e is head.dot else x
        for e, x in zip(spare, copies, strict=True)
    }
    gone = set(head.eqns).difference(spare)
    rest = [own.get(eqn, eqn) for eqn in program.eqns if eqn not in gone]
    ordered = _with_inserted(rest, new)
    if ordered is None:
        return "what is made of its logits comes back to them"
    return program.with_eqns(ordered, renamed)


def _with_inserted(eqns: Sequence[Eqn], new: Eqn) -> list[Eqn] | None:
    """Returns the equations with `new` after its operands, and what reads it after that."""
    operands, later = set(_jax.variables(new.invars)), set(new.outvars)
    at = max(
        (i + 1 for i, eqn in enumerate(eqns) if not operands.isdisjoint(eqn.outvars)), default=0
    )
    before, after = list[Eqn](), list[Eqn]()
    for eqn in eqns[:at]:
        # Effects keep their order, and a derivative rule may close over any earlier value.
        closes = eqn.primitive.name in _jax.CUSTOM_RULES and not eqn.source_info.rule
        waits = after and (closes or (eqn.effects and any(x.effects for x in after)))
        if waits or not later.isdisjoint(_jax.variables(eqn.invars)):
            after.append(eqn)
            later.update(eqn.outvars)
        else:
            before.append(eqn)
    return [*before, new, *after, *eqns[at:]] if later.isdisjoint(operands) else None


@_jax.cache
def _plan(fragment: Fragment, head: int, with_logits: bool) -> tuple[Callable[..., Any], str] | str:
    """Returns the function that stands for a head and how it runs, or else why there is none.

    Args:
        fragment: The head, whose results are small.
        head: The position of the dot that they all derive from. Any others are teachers.
        with_logits: Whether the function returns the logits too, from a loop of their own.
    """
    if not axes.has_static_shapes(fragment.jaxpr):
        return "its shapes are symbolic or empty"
    jaxpr: AnyJaxpr = spellings.with_batched_gathers(fragment.jaxpr)
    for _ in range(len(jaxpr.eqns)):
        sliced = (spellings.with_rows_sliced_first(jaxpr, dot.outvars[0]) for dot in _dots(jaxpr))
        if (first := next(filter(None, sliced), None)) is None:
            break
        jaxpr = first
    fragment = fragment.with_jaxpr(jaxpr)
    dots = sorted(_dots(jaxpr), key=lambda dot: fragments.position(dot) != head)
    decided = {dot: fragment.matmul(dot) for dot in dots}
    weight = int(decided[dots[0]][0].activations != (False, True))
    cut = cuts.choose(jaxpr, dots[0], jaxpr.outvars, weight)
    if isinstance(cut, str):
        return cut

    def bind(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
        return fragment.bind(eqn, *arrays, wide=eqn in decided, **changed)

    dtypes = {dot: (f.operand_dtype, m.reduce_dtype) for dot, (m, f, _) in decided.items() if f}
    loops = Loops(jaxpr, cut, jaxpr.outvars, bind, dtypes)
    if not set(dots).isdisjoint(loops.unchunked):
        return "an op on its logits, or that op's derivative rule, mixes their rows"

    # Reports and delayed scaling read the program before it is lowered, so it must be plain.
    delayed = any(is_delayed(format) for _, format, _ in decided.values())
    plain = delayed or fragment.op(dots[0]).site.region.report is not None
    floats = {x for x, _ in dtypes.values()} | {v.aval.dtype for e in jaxpr.eqns for v in e.outvars}
    affine = cut.affine()
    means = [i for i, var in enumerate(jaxpr.outvars) if var in affine and not var.aval.shape]
    how = "the gradient of a sum or a mean comes from the same pass"
    across = any(safety.has(eqn, safety.ACROSS) for eqn in jaxpr.eqns)
    linear = all(map(cuts.has_linear_rule, jaxpr.eqns))
    if FP16 in floats or delayed or across or not means or not linear:
        why = ", where the loss scale is known" * (FP16 in floats)
        means, how = [], f"the backward pass makes each chunk's logits again{why}"
    small = differentiable(loops, means[-_MEANS:], plain)

    def run(*arrays: Array) -> list[Any]:
        if not with_logits:
            return small(*arrays)
        [logits] = dots[0].outvars
        whole = dataclasses.replace(cut, kept=[(logits, None)], tail=[])
        with jax.named_scope(marks.note("duplicate", NAME, "")):
            again = differentiable(Loops(jaxpr, whole, [logits], bind, dtypes), [], plain)(*arrays)
        return [*small(*arrays), *again]

    return run, f"{cut.count} chunks of {-(-cut.rows // cut.count)} rows, float32 logits; {how}"


def _dots(jaxpr: AnyJaxpr) -> list[Eqn]:
    """Returns the dots that make logits, which are those with no other dot behind them."""
    dots = list(filter(summaries.is_product, jaxpr.eqns))
    later = _jax.downstream(jaxpr.eqns, (dot.outvars[0] for dot in dots))
    return [dot for dot in dots if later.isdisjoint(_jax.variables(dot.invars))]
