import os

import pytest
from support import processes


def pytest_configure():
    processes.adopt_orphans()


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path_factory, monkeypatch):
    """Keep runs out of the user's state folder, and fail a test that leaks a process or a variable."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    before = set(os.environ)
    yield
    leaked = processes.kill_survivors(within_s=3)
    assert not leaked, f"the test left processes behind: {leaked}"
    monkeypatch.undo()
    added = {name for name in set(os.environ) - before if name.startswith(("INSTEP_", "MASTER_", "RANK"))}
    assert not added, f"the test left variables behind: {added}"
