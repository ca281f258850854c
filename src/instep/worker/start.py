"""Readies the template, and turns a fork of it into a rank: in place when warm, else by a new interpreter."""

import json
import os
import signal
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn

from instep.worker import linux, preload, scan, script, torch_internals
from instep.worker.entry import LAUNCH_VARIABLE, python_command
from instep.worker.preload import Tainted as Tainted

Json = dict[str, Any]
LAUNCHER_SIGNALS = frozenset(
    {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
)


@dataclass(frozen=True)
class Template:
    method: str
    reason: str
    warning: str = ""
    """Set where the user asked for something that can't be had."""
    loaded: preload.Preloaded = field(default_factory=preload.Preloaded)


@dataclass(frozen=True)
class Rank:
    place: Json
    attempt: int
    keeper: int
    stdout: Any
    stderr: Any
    log: Any


def prepare(config: Json) -> Template:
    kind, target, method, chosen = (config[key] for key in ("kind", "target", "start_method", "preload"))
    insisted = method == "fork" or bool(chosen)
    if kind == "command" or method == "spawn":
        reason = "-c runs any program" if kind == "command" else "--start-method spawn"
        return Template("spawn", reason, f"nothing is preloaded: {reason}" if insisted else "")
    if sys.platform != "linux" and method != "fork":
        return Template("spawn", f"forking is not known to be safe on {sys.platform}")
    root = script.import_root(kind, target)
    steps = scan.scan(kind, target, [root or "", *sys.path])
    if chosen is not None:
        steps = [step for step in steps if not isinstance(step, scan.Import)] + [*map(scan.Import, chosen)]
        # What the user names may be their own module, which lies where the script will look for it.
        sys.path.insert(0, root or "")
    loaded = preload.preload(preload.with_companions(steps), root, config["stop_at"])
    if chosen is not None:
        sys.path.remove(root or "")
    warning = f"preloading stopped early: {loaded.limit}" if insisted and loaded.limit else ""
    if not loaded.modules and method != "fork":
        return Template(
            "spawn", loaded.limit or "the program imports nothing that is worth preloading", warning, loaded
        )
    packages = dict.fromkeys(m if m == "torch._dynamo" else m.partition(".")[0] for m in loaded.modules)
    reason = f"preloaded {', '.join(packages) or 'nothing'}"
    if loaded.limit:
        reason += f"; no more, because {loaded.limit}"
    # Python counts threads before the fork handlers have ended them. Preloading has checked that they do end.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="instep.launcher.keeper")
    return Template("fork", reason, warning, loaded)


def become(rank: Rank, template: Template, config: Json) -> NoReturn:
    os.setpgid(0, 0)
    linux.die_with_parent(rank.keeper)
    for ours, standard in ((rank.stdout, 1), (rank.stderr, 2)):
        os.dup2(ours, standard)
        os.close(ours)
    if rank.place["cpus"]:
        os.sched_setaffinity(0, rank.place["cpus"])
    preload.put_back(template.loaded.before)
    os.environ.update(rank.place["env"])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for background jobs
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHER_SIGNALS)
    argv = [config["target"], *rank.place["args"]]
    if config["kind"] == "command":
        _exec(argv)
    launch = script.Launch(
        config["kind"],
        config["agent"],
        rank.attempt,
        rank.place["rank"],
        rank.log,
        config["temp_folder"],
        template.loaded.watched if template.method == "fork" else {},
    )
    if template.method == "spawn":
        os.set_inheritable(rank.log, True)
        os.environ[LAUNCH_VARIABLE] = json.dumps(vars(launch))
        _exec([*python_command(sys.executable, "instep.worker.entry"), *argv])
    preload.refresh_after_fork()
    torch_internals.join_store_promptly(int(os.environ["MASTER_PORT"]))
    script.run(launch, argv)


def _exec(argv: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"can't run {argv[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
