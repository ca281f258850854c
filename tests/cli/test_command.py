import subprocess
import sys

import click
import pytest
from support.commandline import INSTEP

import instep
from instep import cli
from instep.errors import InstepError, UsageError


def modules_after(*args):
    code = "import sys; from instep import cli; cli.exit_status(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_no_command():
    loaded = {
        name for name in modules_after("--help") if name.startswith(("instep", "torch", "rich", "psutil"))
    }
    assert loaded == {"instep", "instep.cli", "instep.errors"}


def test_planning_loads_nothing_heavy():
    assert not modules_after("run", "--dry-run", __file__) & {"torch", "rich", "psutil", "asyncio", "numpy"}


@pytest.mark.parametrize("command", [[INSTEP], [sys.executable, "-m", "instep"]])
def test_version(command):
    assert subprocess.check_output([*command, "--version"], text=True) == f"instep {instep.__version__}\n"


def test_no_arguments_show_the_commands(capsys):
    assert cli.exit_status([]) == 2
    assert set(cli.COMMANDS) <= set(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("args", "words"),
    [(["train.py"], "instep run train.py"), (["rnu"], "run, status"), (["--nope"], "--nope")],
)
def test_a_wrong_command_is_one_line(capsys, args, words):
    assert cli.exit_status(args) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (UsageError("bad\n  option"), 2, "instep: bad option\n"),
        (InstepError("broken"), 1, "instep: broken\n"),
        (click.exceptions.Exit(75), 75, ""),
        (KeyboardInterrupt(), 130, "\n"),
    ],
)
def test_how_a_command_ends_sets_the_status(monkeypatch, capsys, error, status, shown):
    def fail():
        raise error

    monkeypatch.setattr("instep.cli.run.command", click.Command("run", callback=fail))
    assert cli.exit_status(["run"]) == status
    assert capsys.readouterr().err == shown
