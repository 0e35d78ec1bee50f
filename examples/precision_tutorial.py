"""A tutorial: what each matmul format does to the error of one dense layer.

python examples/precision_tutorial.py --plot=formats.png
"""

import functools
import sys

import jax
import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import autoprec

PLOT = flags.DEFINE_string("plot", "formats.png", "Where to save the plot.")

SIZE = 256
FP8_RECIPES = ("fp8", "fp8_rowwise", "fp8_blockwise", "mxfp8")
QUANTISED = ("int8", *FP8_RECIPES, "nvfp4")
FORMATS = ("bf16x6", "bf16x3", "bf16", *QUANTISED)
MATMULS = ("output", "input gradient", "weight gradient")
OUTLIERS = 10.0 ** np.arange(0, 8.5, 0.5)

Curves = dict[str, list[float]]


def layer(x: jax.Array, w: jax.Array) -> jax.Array:
    """The model. It has no casts, and stays the same for every format."""
    return x @ w


@functools.partial(jax.jit, static_argnums=0)
def three_matmuls(name: str, x: jax.Array, w: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
    """Training runs three matmuls for a layer, and one word chooses the format of all three."""
    out, pullback = jax.vjp(autoprec.autocast(name)(layer), x, w)
    return out, *pullback(g)


def error(actual: jax.Array, exact: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(actual) - exact) / np.linalg.norm(exact))


def on_normal_data(x: np.ndarray, w: np.ndarray, g: np.ndarray) -> Curves:
    """Lesson 1: compares each format with float64."""
    x64, w64, g64 = (array.astype(np.float64) for array in (x, w, g))
    exact = x64 @ w64, g64 @ w64.T, x64.T @ g64
    return {name: list(map(error, three_matmuls(name, x, w, g), exact)) for name in FORMATS}


def with_outliers(
    x: np.ndarray, w: np.ndarray, g: np.ndarray, where: tuple, names: tuple = FP8_RECIPES
) -> Curves:
    """Lessons 2 and 3: enlarges `x[where]`, and measures the damage to everything else."""
    w = w.copy()
    w[0] = 0  # The first feature adds nothing to the output, and the first token is not measured.
    exact = x[1:].astype(np.float64) @ w
    curves: Curves = {name: [] for name in names}
    for factor in OUTLIERS:
        spiked = x.copy()
        spiked[where] *= factor
        for name, curve in curves.items():
            curve.append(error(np.asarray(three_matmuls(name, spiked, w, g)[0])[1:], exact))
    return curves


def draw(normal: Curves, token: Curves, feature: Curves) -> Figure:
    figure = Figure(figsize=(12, 4), layout="constrained")
    bars, left, right = figure.subplots(1, 3, width_ratios=(1.3, 1, 1))
    rows = np.arange(len(FORMATS))
    for i, (matmul, shade) in enumerate(zip(MATMULS, ("0.15", "0.5", "0.75"), strict=True)):
        errors = [normal[name][i] for name in FORMATS]
        bars.barh(rows + (i - 1) * 0.27, errors, 0.27, label=matmul, color=shade)
    bars.set(xscale="log", xlim=(1e-8, 1), xlabel="relative error", title="Normal data")
    bars.set_yticks(rows, FORMATS)
    bars.invert_yaxis()
    bars.legend(loc="upper right", frameon=False)

    for axes, curves, what in ((left, token, "token"), (right, feature, "feature")):
        for (name, curve), marker in zip(curves.items(), "^osx+d", strict=True):
            axes.loglog(OUTLIERS, curve, marker=marker, fillstyle="none", label=name)
        axes.set(title=f"One outlying {what}", xlabel="size of the outliers", ylim=(0.006, 1.5))
    left.set_ylabel("relative error of the rest of the output")
    left.legend(loc="upper left", frameon=False)
    return figure


def report(title: str, columns: list[str], rows: Curves, lesson: str) -> None:
    print(f"{title}\n\n{'':14}" + "".join(f"{column:>17}" for column in columns))
    for name, errors in rows.items():
        print(f"{name:14}" + "".join(f"{value:17.1e}" for value in errors))
    print(f"\n{lesson}\n")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"Unexpected argument {argv[1]!r}. To name the plot, pass --plot={argv[1]}.")
    x, w, g = np.random.default_rng(0).normal(size=(3, SIZE, SIZE)).astype(np.float32)
    normal = on_normal_data(x, w, g)
    report(
        f"1. Relative error against float64, on normal {SIZE} x {SIZE} matrices",
        list(MATMULS),
        normal,
        "bf16 is one pass. More passes add the bits that it drops, until six match float32.\n"
        "The FP8 recipes are alike here, since three bits of mantissa set the error. Only fp8\n"
        "gives up one of those bits, for more range in its gradients. int8 spends all its bits\n"
        "on digits, which suits normal data. nvfp4 has four bits, and noisier gradients because\n"
        "it rounds them at random, to keep their mean right.",
    )

    token, feature = (with_outliers(x, w, g, at, QUANTISED) for at in (np.s_[0, :], np.s_[:, 0]))
    sizes = [f"times {factor:.0e}" for factor in OUTLIERS[4::4]]
    report(
        "2. One token is far larger than the rest. Error of the other tokens",
        sizes,
        {name: curve[4::4] for name, curve in token.items()},
        "The largest value sets the scale, and pushes what shares that scale towards zero.\n"
        "A scale for each row keeps the damage to one token. The scales of nvfp4's blocks\n"
        "have a limited range, under one scale for the tensor.",
    )
    report(
        "3. One feature is far larger than the rest. Error from the other features",
        sizes,
        {name: curve[4::4] for name, curve in feature.items()},
        "Now every row has an outlier. int8 has no exponent, so it fails first. Blocks lose\n"
        "only the outlier's neighbours: 128 features, 32, or at first 16.",
    )
    try:
        draw(normal, token, feature).savefig(PLOT.value, dpi=100)
    except (OSError, ValueError) as problem:
        sys.exit(f"Cannot save the plot as {PLOT.value!r}: {problem}")
    print(f"Saved the plot as {PLOT.value}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
