"""Every switch reads on and off in one way."""

import pytest

from moe_layer import MoEError, settings

SWITCHES = {"STRICT": settings.strict, "PORTABLE": settings.portable, "NO_COMPILE": lambda: not settings.may_compile()}


@pytest.mark.parametrize("name", SWITCHES)
def test_on_and_off(monkeypatch, name):
    variable = f"MOE_LAYER_{name}"
    monkeypatch.delenv(variable, raising=False)
    assert SWITCHES[name]() is False
    for expected, texts in (
        (True, ["1", "true", "True", "YES", "on", "1\r"]),
        (False, ["", "0", "false", "No", "OFF"]),
    ):
        for text in texts:
            monkeypatch.setenv(variable, text)
            assert SWITCHES[name]() is expected, text
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(MoEError, match=f"{variable} is 'maybe'"):
        SWITCHES[name]()
