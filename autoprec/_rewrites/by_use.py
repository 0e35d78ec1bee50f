"""The rules by use that rest on a later op. They bind a matmul again, and all that followed it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from autoprec import _jax
from autoprec._cast import by_use, decisions, marks
from autoprec._cast.op import Op
from autoprec._cast.values import CASTABLE, Value, size_of
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import F32
from autoprec._rewrites.tape import PASSES_ON, Step, Tape

_REACH = 16  # How many steps may lie between a matmul and its use.
_SQUARES = frozenset(("square", "integer_pow", "pow"))
_SCALES = safety.LINEAR_KINDS | {safety.POINTWISE}


def look_back(
    tape: Tape, op: Op, redo: Callable[[Sequence[Step]], None], body: bool
) -> list[marks.Note]:
    """Widens the matmuls that `op` uses unsafely. Returns a hazard for those that it could not.

    Args:
        tape: The ops so far.
        op: The next one.
        redo: Binds steps again.
        body: Whether this is a call's body, whose uses are all known.
    """
    if op.site.handled or not op.site.policy.by_use:
        return []
    hazards = []
    for use, step in dict.fromkeys(_unsafe(tape, op)):
        site, [result] = step.site, step.results
        matmul, format, _ = decisions.matmul_format(Op.of(step.eqn, step.operands, site))
        done = result.stored_dtype == F32 if use.gets == uses.RESULT else False
        if done or format is None or format.name in ("f32", "bf16x6") or not site.policy.by_use:
            continue
        later = tape.after(result)
        contracted = size_of(matmul.dot_sizes()[1]) if matmul.is_dot else _kernel_size(step)
        large = size_of(result.aval) * contracted > by_use.LARGE and not matmul.is_batched
        if site.region.has_own_format or site.region.depth != op.site.region.depth:
            obstacle = "" if use.gets == uses.RESULT else "a module rule or a block sets its format"
        elif result in tape.fixed or any(tape.fused.intersection(s.results) for s in later):
            obstacle = "something else had already read its result"
        elif large and use.gets == uses.RESULT and not body:
            # What a `with` block's code still holds keeps the first copy alive, unseen by us.
            obstacle = "it is large, and widening it here could run it twice"
        else:
            step.site = dataclasses.replace(site, region=dataclasses.replace(site.region, use=use))
            redo([step, *later])
            continue
        if obstacle:
            reason = f"a {format.name} matmul {use.matmul}, and needs {use.gets}, but {obstacle}"
            hazards.append(marks.note("hazard", use.name, reason))
    return hazards[:1]


def _unsafe(tape: Tape, op: Op) -> Iterator[tuple[uses.Use, Step]]:
    """Yields each matmul that `op` uses unsafely, with the rule."""
    names = op.names
    if op.entry.kind == safety.CALL and not op.is_library and names & safety.MATMULS:
        return  # It may do anything with its operands first.
    if names & {"add", "sub"} and len(op.operands) == 2:
        for pair in op.operands, op.operands[::-1]:
            steps = _cross_terms(tape, *pair) if _may_follow_matmul(op, pair[0]) else ()
            yield from ((uses.DISTANCE, step) for step in steps)
    for value in op.operands[: op.params.get("num_keys")]:
        if (
            value.dtype in CASTABLE
            and _may_follow_matmul(op, value)
            and (use := _use(tape, op, value))
        ):
            for step in _matmuls_behind(tape, value):
                if use not in (uses.SHARP, uses.ROUTER) or not _is_toy(step):
                    yield uses.SHARP if use is uses.ROUTER and not _is_matrix(step) else use, step


def _may_follow_matmul(op: Op, value: Value) -> bool:
    return value.past.activation or op.site.differentiated


def _is_toy(step: Step) -> bool:
    """People try autocast on such products first, and expect to see it."""
    sizes = [size_of(value.aval) * _jax.mapped_size(value.data) for value in step.operands[:2]]
    return max(*sizes, size_of(step.results[0].aval)) <= 256 and min(sizes) <= 64


def _is_matrix(step: Step) -> bool:
    return step.names == {"dot_general"} and not step.eqn.params["dimension_numbers"][1][0]


def _use(tape: Tape, op: Op, value: Value) -> uses.Use | None:
    names = op.names
    if names & safety.FACTORISES:
        return uses.LINEAR_ALGEBRA
    if names & safety.RANKS and value.aval.shape:
        choices = size_of(value.aval.shape[by_use.sorted_axis(op.params)])
        return uses.ROUTER if choices <= by_use.FEW_CHOICES else uses.SHARP
    if names & {"argmax", "argmin", "sin", "cos", "sinpi", "cospi"}:
        return uses.SHARP
    if "reduce_sum" in names:
        near = (step.names for step in _steps_behind(tape, value, 3))
        return uses.SHARP if names.union(*near) & {"exp", "exp2"} else None
    if op.entry.kind == safety.CAST and op.params["new_dtype"].kind in "iu":
        return uses.INDEX if op.params["new_dtype"].itemsize > 1 else None  # Else it quantises.
    return None


def _steps_behind(
    tape: Tape, value: Value, reach: int, through: Callable[[Step], bool] = lambda step: True
) -> list[Step]:
    """Returns the steps that lead to `value`, nearest first, looking behind no matmul."""
    found: dict[Step, None] = {}
    values = [value]
    for _ in range(reach):
        steps = [tape.maker(v) for v in values if v.dtype in CASTABLE and v not in tape.fused]
        new = [step for step in dict.fromkeys(steps) if step and step not in found]
        found.update(dict.fromkeys(new))
        open_ = (step for step in new if step.is_cheap or step.names & PASSES_ON)
        values = [v for step in open_ if through(step) for v in step.operands]
    return list(found)


def _matmuls_behind(tape: Tape, value: Value) -> list[Step]:
    """Returns the matmuls whose rounding `value` shows. Those of earlier layers don't count."""

    def unread(step: Step) -> bool:
        return not any(reader.is_matmul for v in step.results for reader in tape.readers(v))

    steps = _steps_behind(tape, value, _REACH, lambda s: value in s.results or unread(s))
    size = 16 * size_of(value.aval)  # A mean over more than this averages the rounding out.
    found = [step for step in steps if step.is_matmul and size_of(step.results[0].aval) <= size]
    return [step for step in found if step is found[0] or step.results[0] not in tape.fixed]


def _cross_terms(tape: Tape, product: Value, norms: Value) -> list[Step]:
    """Returns the matmuls in `product` of whose rows or columns `norms` holds the squared norms."""

    def behind(value: Value, reach: int) -> list[Step]:
        return _steps_behind(
            tape, value, reach, lambda step: step.kinds <= _SCALES and _is_linear(step)
        )

    def same(value: Value) -> set[Value]:
        """The value and its near ancestors, since a model may write `x / scale` twice."""
        steps = _steps_behind(tape, value, 3, lambda step: safety.REDUCTION not in step.kinds)
        near = (v for step in steps if step.is_cheap for v in step.operands)
        return {v for v in (value, *near) if size_of(v.aval) == size_of(value.aval)}

    squared = set().union(*(same(v) for step in behind(norms, 5) for v in _squared(tape, step)))
    if not squared:
        return []
    matmuls = [step for step in behind(product, 5) if step.is_matmul]
    return [step for step in matmuls if any(squared & same(v) for v in step.operands[:2])]


def _is_linear(step: Step) -> bool:
    """Whether a step only moves, adds, or scales by a number. A norm's square counts too."""
    scales = step.names & {"mul", "div"} and any(not v.aval.shape for v in step.operands)
    return step.kinds <= safety.LINEAR_KINDS or bool(scales or step.names & _SQUARES)


def _squared(tape: Tape, step: Step) -> list[Value]:
    """Returns the value whose squares a step sums, if it does."""

    def squares(step: Step | None) -> list[Value]:
        if step is None or not step.operands:
            return []
        by_itself = step.names & {"mul", "dot_general"} and len(set(step.operands)) == 1
        return step.operands[:1] if by_itself or step.names & _SQUARES else []

    if step.is_matmul:
        return (
            squares(step) if size_of(step.results[0].aval) < size_of(step.operands[0].aval) else []
        )
    if "reduce_sum" not in step.names:
        return []
    return squares(step) or squares(tape.maker(step.operands[0]))


def _kernel_size(step: Step) -> int:
    """Returns about how many products go into one result of a convolution or a ragged dot."""
    kernel = step.operands[1].aval
    return size_of(kernel) // max(map(size_of, kernel.shape))
