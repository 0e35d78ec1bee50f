"""The lines that an explanation opens with: what it gained, and what to try next."""

from collections import Counter
from collections.abc import Iterator

from autoprec._passes.loss_head.finding import ESCAPES
from autoprec._policy.dtypes import F32
from autoprec._policy.policy import uses_fp16
from autoprec._reports.explain import tables
from autoprec._reports.explain.records import Found, Remark
from autoprec._reports.render import BAD, GOOD, WARN, Phrase, bytes_text, count_text, percent_text

_FUSIONS = {"attention": "attention", "loss_head": "the head and its loss"}
_MUCH = 0.1  # Of the matmuls' FLOPs.
_ROOM = 60  # Characters for a list of places.


def verdict(found: Found) -> Iterator[Phrase]:
    """Yields a loss that is outside its block, which costs the most, and then five lines."""
    yield from tables.lines("No rewrite {.name}", _outside(found), WARN, full=False)
    lines = {
        "Narrow": (_narrow(found), GOOD if found.narrow_share else ""),
        "Fused": (_fused(found), ""),
        "Memory": (_memory(found), ""),
        "Hazards": (_hazards(found), BAD if found.hazards else ""),
        "Next": (_next(found), ""),
    }
    for name, (text, tone) in lines.items():
        yield Phrase(tables.wrapped(f"{name + ':':9}{text}."), tone)


def _outside(found: Found) -> list[Remark]:
    return [x for x in found.declined if x.reason.startswith(ESCAPES)]


def _narrow(found: Found) -> str:
    if not found.matmul_flops:
        return "nothing, since there are no matmuls" + " in sight" * bool(found.hidden)
    flops = Counter[str]()
    for op in found.ops:
        flops[op.dtype] += op.flops * op.is_matmul
    narrow = {op.dtype for op in found.ops if op.is_matmul and op.is_narrow}
    names = [name for name, _ in flops.most_common() if name in narrow]
    if len(names) > 1:
        names = [f"{name} ({percent_text(flops[name] / found.matmul_flops)})" for name in names]
    share = f"{percent_text(found.narrow_share)} of {count_text(found.matmul_flops)} matmul FLOPs"
    return share + (f", in {' and '.join(names)}" if names else "")


def _fused(found: Found) -> str:
    parts = [
        f"{words} in {tables.where(places, _ROOM)}"
        for name, words in _FUSIONS.items()
        if (places := [x for x in found.rewrites if x.name == name])
    ]
    left = [words for name, words in _FUSIONS.items() if name in {x.name for x in found.declined}]
    text = "; ".join(parts) or "nothing"
    return f"{text}. See below for where {' or '.join(left)} stayed as written" if left else text


def _memory(found: Found) -> str:
    ours, plain = found.saved_bytes, found.plain_saved_bytes
    if ours is None:
        return "unknown without a backward pass"
    text = f"{bytes_text(ours)} is kept for the backward pass"
    if not plain:
        return text
    other = "in float32" if found.plain_is_float32 else "without autocast"
    text += f", against {bytes_text(plain)} {other} ({ours / plain:.2f} times)"
    copies = ours > plain and found.narrow_share > 0 and found.plain_is_float32
    return text + ". It counts narrow copies of weights, which can outweigh a small batch" * copies


def _hazards(found: Found) -> str:
    kinds = dict.fromkeys(f"{x.dtype} {x.kind}" for x in found.hazards)
    return f"{', '.join(kinds)}, in {tables.where(found.hazards, _ROOM)}" if kinds else "none"


def _next(found: Found) -> str:
    policy, wide = found.policy, found.wide_matmuls
    if _outside(found):
        return "move the loss into the autocast block, so that the logits are never held whole"
    if policy is None:
        return "nothing is under autocast, so try explain(fn, 'bf16')"
    if found.hazards:
        return "mend the hazards below, or measure what they cost with autoprec.audit"
    if found.duplicates:
        return f"stop using a value inside {found.duplicates[0].name}, which runs twice for it"
    if found.hidden:
        return "put autocast inside the hidden call below, or autoprec.cast_inputs around it"
    if policy.compute == "f32":
        return "try the policy 'bf16'"
    if sum(op.flops for op in wide) > _MUCH * found.matmul_flops:
        largest = tables.where([max(wide, key=lambda op: op.flops)], _ROOM)
        return f"see below why the matmul in {largest} is wide, and whether it must be"
    if uses_fp16(policy):
        return "run autoprec.audit on one batch, to find overflows and the loss scale"
    leaner = policy.activation_dtype == F32 and policy.compute_dtype != F32
    check = "check the accuracy on one batch with autoprec.audit"
    return check + ". To save more memory, try activation_dtype='bf16'" * leaner
