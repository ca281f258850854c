"""The ssh command that runs one of instep's modules on a host."""

import shlex
from collections.abc import Sequence

from instep.launcher.plan import Host

# ssh keeps the first value that it sees for an option, so the user's own come before these.
_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30")


def ssh_argv(ssh: Sequence[str], host: Host, python: str, module: str) -> list[str]:
    """The remote shell sees the quoted interpreter and nothing else of the user's: send data on standard input."""
    user = ["-l", host.user] if host.user else []
    return [*ssh, *_OPTIONS, *user, "--", host.name, f"exec {shlex.quote(python)} -P -m {module}"]
