from collections import Counter

import pytest

from framework.core.cuda_driver import Device


@pytest.fixture(autouse=True)
def _on_a_device(device):
    """Every test here has a GPU: the emulated one, unless `--gpu=real` is given."""


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of the driver by name: "read" is a copy to the host, "write" one from it."""
    counts = Counter()

    def count(name):
        method = getattr(Device, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(Device, name, counted)

    for name in ("read", "write", "launch", "replay", "capture"):
        count(name)
    return counts
