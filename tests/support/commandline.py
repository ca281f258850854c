"""Turns a command line into its plan in this process, in a clean environment."""

import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import click
import pytest

from instep.cli import run
from instep.errors import UsageError

INSTEP = str(Path(sys.executable).with_name("instep"))


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A working folder with a train.py, and a PATH whose ssh and srun can be found but do nothing."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    Path("bin").mkdir()
    for name in ("ssh", "srun"):
        Path("bin", name).touch(0o755)
    return tmp_path


def planned(line, **env):
    """The plan and the notes for `instep run LINE`."""
    variables = {"PATH": os.path.abspath("bin"), **{name: str(value) for name, value in env.items()}}
    with mock.patch.dict(os.environ, variables, clear=True):
        return run.plan_of(run.command.make_context("run", shlex.split(line)))


def plan_for(line, **env):
    return planned(line, **env)[0]


def refusal(line, **env):
    with pytest.raises((UsageError, click.UsageError)) as caught:
        planned(line, **env)
    return getattr(caught.value, "format_message", caught.value.__str__)()
