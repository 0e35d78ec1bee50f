"""Decides how one attention runs, and says why."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import CASTABLE, NARROW, cast
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, FP16, NAMES
from autoprec._policy.policy import Policy
from autoprec._rewrites import axes
from autoprec._rewrites.attention import backends, routes, softmax
from autoprec._rewrites.attention.finding import find
from autoprec._rewrites.attention.kernel import Kernel
from autoprec._rewrites.attention.primitive import Route, attend
from autoprec._rewrites.attention.roles import Roles
from autoprec._rewrites.rewrite import Declined, Replacement, rewrite

# Under "auto", attention with fewer queries, keys or scores than these stays written out.
SHORTEST, FEWEST_SCORES = 128, 2**18
# So does one that cuDNN cannot take, with fewer keys than this. Blocks would move more bytes.
LONG = 1024


def _wanted(policy: Policy) -> bool:
    asked = policy.attention not in ("auto", "written")
    return asked or (policy.recompute and policy.compute != "f32")


@rewrite("attention", find=find, wanted=_wanted, sees_gradients=True)
def plan(window: Any, policy: Policy) -> Replacement | Declined | None:
    """Returns what becomes of an `Attention` window, or None if it holds no softmax after all."""
    wanted = policy.attention

    def written(reason: str) -> Declined:
        if wanted == "cudnn":
            raise routes.refusal(reason)
        return Declined(reason)

    if not _normalises(window.jaxpr):
        return None
    if wanted == "written":
        return Declined('the policy says attention="written"')
    if not axes.has_static_shapes(window.jaxpr):
        return written("its shapes are symbolic or empty")
    matmuls = [window.matmul(eqn) for eqn in _dots(window.jaxpr)]
    if len(matmuls) == 1:
        return written(window.obstacle)
    known = {i: constant.array for i, constant in window.known}
    closed = axes.flat(_jax.with_constants(window.jaxpr, known), also=_is_softmax)
    roles = Roles(closed, _binder(dict(zip(map(id, _dots(closed)), matmuls, strict=True))))
    if not roles.keys or not roles.rows:
        if 1 in matmuls[0][0].dot_sizes()[::2]:
            return Declined("it has a single query, as in decoding")
        if not matmuls[1][0].is_batched or 1 in matmuls[1][0].dot_sizes():
            return None  # A router, or the like.
        return written("another matmul lies between its scores and its values")
    if reason := window.obstacle or _obstacle(roles, [format for _, format, _ in matmuls]):
        return written(reason)
    chosen = _route(roles, matmuls, wanted)
    if isinstance(chosen, Declined):
        return chosen
    route, reason = chosen
    narrowed = _narrowed(roles, matmuls)

    def replacement(*arrays: Any) -> list[Any]:
        xs = enumerate(x for i, x in enumerate(arrays) if i not in known)
        return attend(route, [cast(x, narrowed[i]) if i in narrowed else x for i, x in xs])

    return Replacement(replacement, reason)


def _route(roles: Roles, matmuls: Sequence[Any], wanted: Any) -> tuple[Route, str] | Declined:
    """Returns the way to run an attention that can be cut into blocks, and the reason."""
    keys, rows = (math.prod(axis.size for axis in x) for x in (roles.keys, roles.rows))
    scores = math.prod(axis.size for axis in roles.axes)
    if wanted == "auto" and (min(keys, rows) < SHORTEST or scores < FEWEST_SCORES):
        return Declined("it is too small to gain")
    found = softmax.read(roles)
    first, second = (format for _, format, _ in matmuls)
    result = roles.result.aval.dtype
    if second:  # Only weights that sum to 1 are sure not to overflow float16.
        wide = matmuls[1][0].wide_result or (second.operand_dtype == FP16 and found.obstacle)
        result = F32 if wide else second.operand_dtype
    plain = first and first == second and first.name == NAMES[first.operand_dtype]
    dtype = first.operand_dtype if plain else np.promote_types(result, F32)
    route, reason = routes.blockwise(roles, found, result), found.obstacle
    kernel: Any = None if reason else Kernel(roles, found, dtype, result)
    if callable(wanted):
        name = getattr(wanted, "__name__", "the policy's kernel")
        if reason:
            return route, f"blockwise, since {name} cannot take it: {reason}"
        return routes.with_own(kernel, route, wanted), f"{name}, as the policy asks"

    if not reason and dtype not in NARROW:
        reason = "its matmuls are not both in bf16 or both in fp16"
    if not reason and kernel.width > backends.WIDEST:
        reason = f"its heads have over {backends.WIDEST} features"
    if kernel and plain:
        whole = routes.blockwise(roles, found._replace(skips=False), result)
        cudnn = not reason and wanted != "blockwise"
        route = routes.with_backends(kernel, route, whole, cudnn=cudnn, insist=wanted == "cudnn")
    if wanted == "blockwise":
        return route, "blockwise, as the policy asks"
    if not reason:
        return route, "cuDNN" + " on a GPU that has it, and else blockwise" * (wanted == "auto")
    if wanted == "cudnn":
        raise routes.refusal(reason)
    if keys < LONG:
        return Declined(f"it is too short to gain from blocks, and cuDNN cannot take it: {reason}")
    return route, f"blockwise, since cuDNN cannot take it: {reason}"


def _narrowed(roles: Roles, matmuls: Sequence[Any]) -> dict[int, Any]:
    """Returns the dtype of each input that only matmuls read. The backward pass saves that."""
    dtypes, others = {}, set()
    formats = {roles.first: matmuls[0][1], roles.second: matmuls[1][1]}
    for eqn in roles.open.eqns:
        for atom in eqn.invars if roles.derived(eqn.outvars[0]) else ():
            read = set() if roles.derived(atom) else roles.inputs_of(atom)
            if format := formats.get(eqn):
                dtypes.update(dict.fromkeys(read, format.operand_dtype))
            else:
                others.update(read)
    floats = (i for i, var in enumerate(roles.open.invars) if var.aval.dtype in CASTABLE)
    return {i: dtypes[i] for i in floats if i in dtypes.keys() - others}


def _dots(closed: Any) -> list[Any]:
    return [eqn for eqn in closed.eqns if eqn.primitive.name == "dot_general"]


def _normalises(jaxpr: Any) -> bool:
    """Returns whether something sums exponentials, as a softmax does and an activation does not."""
    exponentials: set[Any] = set()
    for eqn in jaxpr.eqns:
        name, reads = eqn.primitive.name, not exponentials.isdisjoint(_jax.variables(eqn.invars))
        if (reads and name == "reduce_sum") or any(
            _normalises(_jax.inlined(x)) for x in _jax.bodies(eqn)
        ):
            return True
        if name == "exp" or (
            reads and name in {*softmax.MOVES, "convert_element_type", "select_n", "mul"}
        ):
            exponentials.update(eqn.outvars)
    return False


def _obstacle(roles: Roles, formats: Sequence[Any]) -> str:
    """Returns why no route can take an attention, or nothing."""
    if all(map(roles.derived, roles.second.invars)):
        return "its values depend on its scores"
    if roles.queries is None:
        axis = max(roles.rows, key=lambda axis: axis.size)
        eqn = (roles.flow.mixed.get(axis) or roles.flow.reduced[axis])[0]
        return f"its {eqn.primitive.name} mixes the rows of different queries"
    for format in filter(None, formats):
        if format.operand_dtype != F32 and format.name != NAMES[format.operand_dtype]:
            return f"its matmuls run in {format.name}, whose scales span the whole of the scores"
    for var, layout in roles.flow.layouts.items():
        spec: Any = var.aval.sharding.spec  # type: ignore[attr-defined]
        cut = [
            x for x, dim in zip(spec, layout, strict=False) if {roles.queries, *roles.keys} & {*dim}
        ]
        if any(cut) or spec.unreduced or spec.reduced:
            return "its queries or keys are sharded along the sequence"
    return ""


def _is_softmax(eqn: Any) -> bool:
    """JAX's softmax may have a rule of its own, which is just its derivative."""
    body = eqn.params["call_jaxpr"] if eqn.primitive.name == _jax.CUSTOM_JVP else None
    return body is not None and _jax.is_library(body) and _normalises(_jax.inlined(body))


def _binder(dots: dict[int, Any]) -> axes.Bind:
    """Returns the `Bind` that runs each dot in its format, and all else in float32."""

    def bind(eqn: Any, *arrays: Any, **changed: Any) -> list[Any]:
        matmul, format, mark = dots.get(id(eqn), (None, None, None))
        scope = eqn.source_info.name_stack[:1].extend(mark or marks.REPLACED)
        with _jax.located(None, _jax.name_stack() + scope):
            return run(eqn, arrays, changed, matmul, format)

    def run(eqn: Any, arrays: Any, changed: Any, matmul: Any, format: Any) -> list[Any]:
        entry, dtypes = safety.lookup(eqn.primitive.name), [jax.typeof(x).dtype for x in arrays]
        if format:
            shapes = tuple(map(np.shape, arrays))
            matmul = dataclasses.replace(
                matmul, params=eqn.params | changed, shapes=shapes, wide_result=True
            )
            return [format.run(matmul, *(cast(x, format.operand_dtype) for x in arrays))]
        if entry.kind == safety.CAST and {dtypes[0], eqn.params["new_dtype"]} <= CASTABLE:
            return list(arrays)
        if eqn.primitive.name in softmax.MOVES:
            return _jax.bind(eqn, arrays, **changed)
        declared = matmul or (entry.rule == safety.KEEP and entry.kind != safety.POINTWISE)
        operands = [
            cast(x, var.aval.dtype if declared else F32) if dtype in CASTABLE else x
            for x, var, dtype in zip(arrays, eqn.invars, dtypes, strict=True)
        ]
        return _jax.bind(eqn, operands, **changed)

    return bind
