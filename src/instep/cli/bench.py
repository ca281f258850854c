"""``instep bench``: runs the suites one after the other, and shows each one's figures as it ends."""

import json
import os
import re
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import click
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from instep.bench import figures, results
from instep.bench.jobs import Setup
from instep.bench.suites import SUITES, findings
from instep.bench.suites.checkpoints import GB, MB
from instep.bench.suites.steps import MODELS
from instep.cli import options, parsers, say
from instep.errors import UsageError
from instep.launcher.agent import resources
from instep.launcher.plan.make import make_plan
from instep.launcher.plan.request import Request
from instep.launcher.plan.textfile import read_text
from instep.protocol.plan import Joined, Local, Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
T = TypeVar("T")


def _list_of(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MG])B?", text.upper())
    if not found or (size := round(float(found[1]) * {"M": MB, "G": GB}[found[2]])) < MB:
        raise ValueError("expected sizes from 1MB up, such as 100MB,2GB")
    return size


def _folder(text: str) -> str:
    if not os.path.isdir(text):
        raise ValueError("expected a folder that exists on this machine")
    return text


# fmt: off
_OWN = [
    options.Option("--quick", "quick", help="Few samples and smaller sizes: a check, and not a measurement."),
    options.Option("--json", "as_json", help="Print the results, with every sample, as JSON."),
]
_WORK = [
    options.Option("-n --nproc", "nproc", "N|gpu|cpu|auto", parsers.nproc,
                   "Ranks on each node.  [default: the GPUs if there are several, else 2; all CPUs for sweep]"),
    options.Option("--cpu", "cpu", help="Leave the GPUs alone."),
    options.Option("--models", "models", "A,B", _list_of(options.one_of(*MODELS)),
                   f"Of {', '.join(MODELS)}.  [default: all for steps, cnn for sweep]"),
    options.Option("--batch-sizes", "batch_sizes", "N,M", _list_of(parsers.positive),
                   "The sweep's items a step on each rank.  [default: three round the model's own]"),
    options.Option("--backends", "backends", "A,B", _list_of(options.one_of("shm", "gloo", "nccl")),
                   "The sweep's, of shm, gloo and nccl.  [default: all that the devices allow]"),
]
_CHECKPOINTS = [
    options.Option("--folder", "folder", "DIR", _folder,
                   "Where to save. The disk decides the result, and nothing is left on it.  [default: .]"),
    options.Option("--sizes", "sizes", "A,B", _list_of(_size),
                   "Of the states that are saved. -n and --cpu apply too.  [default: 100MB,2GB]"),
]
# fmt: on
_HOSTS = [
    *options.HOSTS,
    *(one for one in options.NODES if one.name in ("nnodes", "standalone", "srun_args")),
]


@click.command(
    "bench",
    cls=options.Command,
    sections={
        "Options": _OWN,
        "For allreduce, steps and sweep": _WORK,
        "Their hosts": _HOSTS,
        "For checkpoints": _CHECKPOINTS,
    },
    params=[click.Argument(["names"], nargs=-1, metavar="[SUITE]...")],
    epilog="\b\nSuites:\n" + "\n".join(f"  {name:11} {suite.summary}" for name, suite in SUITES.items()),
)
def command(names: tuple[str, ...], **given: Any) -> int:
    """Measure instep against torchrun, stock DDP, Gloo and Open MPI, taking turns in the same run.

    All suites run unless some are named; with hosts, or in a Slurm allocation, those that can use them.
    The status is 1 if a suite could not finish. A missed target is shown, and is no error.
    """
    for name in (name for name in names if name not in SUITES):
        raise UsageError(f"There is no suite {name!r}. The suites are {', '.join(SUITES)}.")
    setup = _setup(given)
    chosen = [*dict.fromkeys(names)] or [
        name for name in SUITES if SUITES[name].travels or not setup.elsewhere
    ]
    for remark in _without_effect(given, setup, chosen):
        say(remark)
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    hardware = results.machine()
    outcomes: dict[str, results.Outcome] = {}
    screen = Console(markup=False, highlight=False, quiet=bool(given["as_json"]))
    screen.width = screen.width if screen.is_terminal else 200
    screen.print(f"{results.describe(hardware)}\nMedians ± half the distance between the quartiles.")
    if setup.quick:
        screen.print("With --quick there are too few samples to trust.")
    try:
        for name in chosen:
            outcomes[name] = results.Outcome()
            try:
                with _Bar(name, chosen, setup.quick):
                    outcomes[name].collect(findings(name, setup))
            finally:
                _show(screen, name, outcomes[name])
    finally:
        if given["as_json"]:
            click.echo(json.dumps(results.document(hardware, setup.quick, outcomes)))
    verdicts = [
        f.met for one in outcomes.values() for f in one.figures if f.met is not None and not f.is_goal
    ]
    if verdicts:
        screen.print(f"\n{sum(verdicts)} of {len(verdicts)} targets met" + ", on few samples" * setup.quick)
    return int(any(outcome.error for outcome in outcomes.values()))


command.context_settings["allow_interspersed_args"] = True


def _lasting(path: str, what: str) -> str:
    """A pipe can be read once, and each job of the benchmark reads its files again."""
    if os.path.isfile(path):
        return path
    copy = click.get_current_context().with_resource(tempfile.NamedTemporaryFile(prefix="instep-"))  # noqa: SIM115
    copy.write(read_text(path, what).encode(errors="surrogateescape"))
    copy.flush()
    return copy.name


def _interrupt_once(*_: object) -> None:
    """The running job is ended on the way out. A second signal, which `timeout` sends, would leave it behind."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _setup(given: dict[str, Any]) -> Setup:
    given["hostfile"] = given["hostfile"] and _lasting(given["hostfile"], "hostfile")
    given["env_files"] = given["env_files"] and tuple(
        _lasting(path, "env file") for path in given["env_files"]
    )
    request = options.record(Request, given | {"argv": ("instep.bench.ranks",), "module": True})
    placement = make_plan(request, Settings(), os.environ)[0].placement
    if isinstance(placement, Joined):
        raise UsageError(
            "instep bench starts its own jobs. Start it once: with --hosts, or in a Slurm allocation."
        )
    chosen: dict[str, Any] = {
        name: given[name] or () for name in ("models", "batch_sizes", "backends", "sizes")
    }
    chosen["folder"] = given["folder"] or "."
    quick, cpu = bool(given["quick"]), bool(given["cpu"])
    if not isinstance(placement, Local):
        return Setup(quick, cpu, hosts=tuple(_words(given)), **chosen)
    if given["include"] or given["exclude"]:
        raise UsageError("On one machine, choose GPUs with CUDA_VISIBLE_DEVICES, not --include or --exclude.")
    gpus = 0 if cpu else resources.visible_gpus(os.environ)
    if placement.nproc == "default":
        nproc, most = (gpus, gpus) if gpus > 1 else (2, max(2, resources.allowed_cpus()))
        return Setup(quick, gpus < 2, nproc, most, **chosen)
    nproc = resources.resolve_nproc(placement.nproc, os.environ)
    if nproc < 2:
        raise UsageError("The benchmark needs at least 2 ranks. Give -n 2 or more.")
    return Setup(quick, not gpus, nproc, nproc, **chosen)


def _words(given: dict[str, Any]) -> Iterator[str]:
    """The options that place a job, written out again for ``instep run``."""
    if given["nproc"]:
        yield f"--nproc={given['nproc']}"
    for option in _HOSTS:
        value, flag = given[str(option.name)], option.shown[-1]
        if option.multiple:
            yield from (f"{flag}={one}" for one in value or ())
        elif option.name == "nnodes" and value:
            yield f"{flag}={value[1]}"
        elif value:
            yield f"{flag}={shlex.join(value) if isinstance(value, tuple) else value}"


def _without_effect(given: dict[str, Any], setup: Setup, chosen: list[str]) -> Iterator[str]:
    users = {"models": {"steps", "sweep"}, "batch_sizes": {"sweep"}, "backends": {"sweep"}}
    users |= {"folder": {"checkpoints"}, "sizes": {"checkpoints"}}
    for name, suites in users.items():
        if given[name] and suites.isdisjoint(chosen):
            yield f"--{name.replace('_', '-')} has no effect: it is for {' and '.join(sorted(suites))}."
    fixed = [
        name for name in chosen if not SUITES[name].travels and (setup.elsewhere or not SUITES[name].scales)
    ]
    if fixed and (setup.elsewhere or given["nproc"]):
        yield f"-n and hosts have no effect on {', '.join(fixed)}."
    if not setup.elsewhere and any(given[name] for name in ("exports", "env_files", "ssh", "srun_args")):
        yield "-x, --env-file, --ssh and --srun-args have no effect on one machine. Export variables instead."


class _Bar(Progress):
    """Moves with the clock through a suite's share, and waits near its end if the suite takes longer."""

    def __init__(self, name: str, chosen: list[str], quick: bool) -> None:
        screen = Console(stderr=True)
        if not screen.is_terminal:
            say(f"measuring {SUITES[name].summary}")
        shares = [SUITES[one].rough_s / (3 if quick else 1) for one in chosen]
        self._before, self._share = sum(shares[: chosen.index(name)]), shares[chosen.index(name)]
        columns = TextColumn(name), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        # Drawing takes CPU time from what is measured.
        super().__init__(
            *columns, console=screen, refresh_per_second=1, transient=True, disable=not screen.is_terminal
        )
        self.add_task(name, total=sum(shares))

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            task.completed = self._before + min(task.elapsed or 0, 0.95 * self._share)
        return super().get_renderables()


def _show(screen: Console, name: str, outcome: results.Outcome) -> None:
    screen.print(f"\n{name}: {SUITES[name].summary}", style="bold")
    headings, *rows = figures.rows_of(outcome.figures)
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for figure, row in zip(outcome.figures, rows, strict=True):
        table.add_row(*row, style="red" if figure.met is False and not figure.is_goal else None)
    for part in [table] * bool(outcome.figures) + [*outcome.notes]:
        screen.print(part)
    if outcome.error:
        click.echo(f"instep: {name} did not finish: {outcome.error}", err=True)
