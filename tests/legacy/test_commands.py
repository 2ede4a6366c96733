"""The commands of `python -m framework`."""

import numpy as np
import pytest

import framework as fw
import prim
from framework.__main__ import main


def test_check_prints_a_table_and_fails_with_an_op(capsys, monkeypatch):
    assert main(["check", "sin", "equal", "--order", "3"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:3] == [
        ["sin", "primitive", "1", "orders", "0-3", "ok"],
        ["equal", "primitive", "1", "values", "ok"],
    ]

    monkeypatch.setattr(prim.sin, "partials", (lambda x, _out: prim.sin(x),))
    assert main(["check", "sin", "exp"]) == 1
    assert "1 passed, 1 failed" in capsys.readouterr().out


def test_check_refuses_an_unknown_op(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "sine"])
    assert "no op is named sine" in capsys.readouterr().err


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(
        word in printed for word in (fw.__version__, np.__version__, "CPU features", "threads")
    )
