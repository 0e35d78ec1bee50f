import importlib.util
import pathlib

import numpy as np
from absl.testing import flagsaver

TUTORIAL = pathlib.Path(__file__).parents[2] / "examples" / "precision_tutorial.py"


def test_the_lessons_hold_and_the_plot_draws(tmp_path, capsys):
    spec = importlib.util.spec_from_file_location("precision_tutorial", TUTORIAL)
    tutorial = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tutorial)
    data = np.random.default_rng(0).normal(size=(3, 256, 256)).astype(np.float32)

    normal = tutorial.on_normal_data(*data)
    assert all(np.diff([normal[name][0] for name in ("bf16x6", "bf16x3", "bf16", "fp8")]) > 0)
    token = tutorial.with_outliers(*data, np.s_[0, :])
    assert [name for name, curve in token.items() if curve[-1] > 2 * curve[0]] == ["fp8"]
    feature = tutorial.with_outliers(*data, np.s_[:, 0])
    assert feature["mxfp8"][-1] < feature["fp8_blockwise"][-1] < feature["fp8_rowwise"][-1]

    others = tutorial.with_outliers(*data, np.s_[:, 0], ("int8", "nvfp4"))
    assert others["int8"][0] < feature["fp8"][0] < others["nvfp4"][0]
    assert others["int8"][4] > 5 * feature["fp8"][4]

    with flagsaver.as_parsed(plot=str(tmp_path / "plot.png")):
        tutorial.flags.FLAGS.mark_as_parsed()
        tutorial.main(["precision_tutorial.py"])
    assert f"{normal['bf16x3'][0]:.1e}" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
