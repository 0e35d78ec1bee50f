"""Times a gradient step under autoprec and under torch.autocast, in turns, on this machine.

On a CPU under Linux it runs twice: with the default allocator, then with huge pages for both.
"""

import argparse
import dataclasses
import importlib.metadata
import os
import pathlib
import platform
import subprocess
import sys
from collections.abc import Sequence

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave torch some memory.

import jax

from benchmarks import rows, serving, tables, timing
from benchmarks.models import MODELS, gpt

_OURS = ("autoprec", "autoprec_bf16_activations")
_TUNED = ("torch_like_cudnn", "expert_chunked", *_OURS, "torch_sdpa", "torch_sdpa_compiled")
# size: (its config, its rows). With 8192 tokens, written-out attention would fill the card.
SIZES = {
    "cpu": (gpt.Config(batch=8), ("float32", "torch_like", *_OURS, "int8", *timing.TORCH_ROWS)),
    "cpu_long": (
        gpt.Config(layers=2, context=2048, batch=1, vocab=8192),
        ("float32", "torch_like", *_OURS, *timing.TORCH_ROWS),
    ),
    "gpt2": (gpt.GPT2.configs["full"], ("float32", *_TUNED, "torch_eager")),
    "gpt2_long": (gpt.LONG.configs["full"], _TUNED),
    "tiny": (gpt.TINY, ("float32", "autoprec", *timing.TORCH_ROWS)),
}
HUGE_PAGES = "glibc.malloc.hugetlb=1"
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.


def describe_cpu(cpuinfo: str) -> str:
    """Says what the CPU is, and whether it multiplies in bf16, from the text of /proc/cpuinfo."""
    fields = {k.strip(): v.strip() for k, _, v in (x.partition(":") for x in cpuinfo.splitlines())}
    name = f"{fields.get('model name', platform.machine())}, {os.cpu_count()} cores"
    if not (flags := fields.get("flags") or fields.get("Features")):
        return f"{name}. Whether it has bf16 instructions is unknown."
    if found := sorted(BF16_FLAGS.intersection(flags.split())):
        return f"{name}, with {' and '.join(found)}."
    return f"{name}. It has no bf16 instructions, so bf16 is emulated and gains no speed here."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    on_cpu = jax.default_backend() == "cpu"
    sizes = ["cpu", "cpu_long"] if on_cpu else ["gpt2", "gpt2_long"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", choices=[*SIZES, "decoding"], default=[*sizes, "decoding"])
    add("--rows", nargs="+", choices=[*rows.names(MODELS["gpt2"]), *timing.TORCH_ROWS])
    add("--layers", type=int, help="use this many layers, for shorter compiles")
    add("--rounds", type=int, default=10, help="how many times each row is timed")
    add("--once", action="store_true", help="do not run again with huge pages")
    args = parser.parse_args(argv)
    if args.rounds < 1 or (args.layers or 0) < 0:
        parser.error("--rounds must be at least 1, and --layers at least 0.")
    return args


def time_size(size: str, args: argparse.Namespace) -> None:
    if size == "decoding":
        serving.times(serving.Config(), args.rounds)
        return
    config, default_rows = SIZES[size]
    if args.layers is not None:
        config, size = (
            dataclasses.replace(config, layers=args.layers),
            f"{size}, {args.layers} layers",
        )
    steps = timing.gradient_steps("gpt2", config, args.rows or default_rows)
    times = timing.milliseconds(steps, args.rounds)
    fastest = min((times[row] for row in timing.TORCH_ROWS if row in times), default=None)
    tables.heading(size, "Step, ms", "Times the fastest torch row")
    for row, time in times.items():
        tables.row(row, f"{time:.2f}", f"{time / fastest:.2f}" if fastest else "")


def main(argv: Sequence[str]) -> int:
    args, on_cpu = parse(argv), jax.default_backend() == "cpu"
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    installed = (
        d for name in ("jax", "torch") for d in importlib.metadata.distributions(name=name)
    )
    print(", ".join(dict.fromkeys(f"{d.name} {d.version}" for d in installed)) + ".")
    if on_cpu:
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        print(describe_cpu(cpuinfo.read_text() if cpuinfo.exists() else ""))
        print("With huge pages." if HUGE_PAGES in tunables else "With the default allocator.")
    else:
        print(f"{jax.devices()[0].device_kind}.")
    for size in args.sizes:
        time_size(size, args)
    if args.once or not on_cpu or HUGE_PAGES in tunables or platform.libc_ver()[0] != "glibc":
        return 0
    print(flush=True)
    # The allocator reads its settings when a process starts.
    environment = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{HUGE_PAGES}".lstrip(":")}
    return subprocess.call([sys.executable, "-m", "benchmarks.speed", *argv], env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
