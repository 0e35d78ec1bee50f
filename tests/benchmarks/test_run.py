"""The benchmark's command line, at a toy size."""

import shlex

import pytest

from benchmarks import run, targets


def table(text):
    lines = (line.strip("|").split("|") for line in text.splitlines() if line.startswith("| "))
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines}


def test_it_prints_the_chosen_rows_and_says_what_it_did_not_time(capsys):
    run.main(shlex.split("--tiny --models gpt --rows float32 autoprec --measure error trace"))
    out = capsys.readouterr().out
    found = table(out)
    assert list(found) == ["gpt", "float32", "autoprec"]
    assert found["gpt"] == ["Gradient error", "Trace, s"]
    assert float(found["float32"][0]) == 0
    assert 2**-11 < float(found["autoprec"][0]) < 2**-5  # a few bf16 roundings
    assert "No step is timed" in out


def test_an_unknown_row_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        run.main(["--models", "resnet50", "--rows", "hand_tuned"])
    assert "no row 'hand_tuned'. Use one of float32, torch_like" in capsys.readouterr().err


def test_targets_are_ratios_of_the_rows_that_were_measured():
    results = {
        ("gpt", "torch_like"): {"memory": 1000, "traffic": 10, "error": 0.01},
        ("gpt", "autoprec"): {"memory": 890, "traffic": 10.3},
        ("llama", "autoprec"): {"memory": 1},
    }
    assert [(target.what, target.met) for target in targets.of_results(results)] == [
        ("gpt: autoprec / torch_like, memory", True),
        ("gpt: autoprec / torch_like, traffic", False),
    ]
