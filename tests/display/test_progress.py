import io
import sys

import numpy as np
import pytest

import jinit
from jinit._display import progress
from tests.helpers import Mlp

X = np.ones((4, 6), "f4")


@pytest.mark.parametrize(
    ("is_terminal", "is_slow", "option", "is_shown"),
    [
        (True, True, None, True),
        (True, False, None, False),
        (False, True, None, False),
        (True, True, False, False),
        (False, False, True, True),
    ],
)
def test_progress(is_terminal, is_slow, option, is_shown, key, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0 if is_slow else 3600)
    jinit.init(key, Mlp(), X, progress=option)
    assert "100%" in screen.getvalue() if is_shown else not screen.getvalue()
