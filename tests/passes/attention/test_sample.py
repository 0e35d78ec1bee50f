"""A seeded sample of `exhaustive.py`, so that every change meets some of it."""

import itertools
import random

import pytest

from tests.passes.attention import exhaustive


def every_case():
    for name, test in vars(exhaustive).items():
        marks = getattr(test, "pytestmark", []) if name.startswith("test_") else []
        for values in itertools.product(*(mark.args[1] for mark in marks)) if marks else ():
            options = {}
            for mark, value in zip(marks, values, strict=True):
                names = [mark.args[0]] if isinstance(value, str) else mark.args[0]
                options.update(
                    zip(names, [value] if isinstance(value, str) else value, strict=True)
                )
            yield pytest.param(test, options, id="-".join([name, *options.values()]))


@pytest.mark.parametrize(("test", "options"), random.Random(0).sample(list(every_case()), 8))
def test_case(test, options):
    test(**options)
