"""The agent that ssh or srun starts on a node. Its orders come on standard input."""

import contextlib
import json
import os
import socket
import sys
from typing import BinaryIO

from instep.codec import decode, encode
from instep.diagnosis.report import Report
from instep.discovery import network
from instep.errors import InstepError
from instep.launcher import dialing, signals
from instep.launcher.agent import Agent
from instep.launcher.changes import Tasks, in_thread
from instep.launcher.desk import Desk
from instep.launcher.hello import introduce
from instep.launcher.job import in_event_loop
from instep.launcher.link import Link, Stranger
from instep.launcher.node import Node
from instep.launcher.starters import Orders


async def _serve(orders: Orders, lifeline: BinaryIO) -> Report:
    desk, tasks = Desk(), Tasks()
    await desk.open()
    keyboard, keys = os.pipe()
    os.set_blocking(keys, False)
    node = Node(orders.plan, orders.nproc, desk.address, keyboard)
    agent = Agent(node, orders.plan.settings, None)
    desk.welcome_rank, desk.answer = node.welcome, agent.answer
    signals.handle(agent.pass_on_signal, agent.suspend)

    async def follow_lifeline() -> None:
        with open(keys, "wb", buffering=0) as debugger:
            while line := await in_thread(lifeline.readline):
                message = json.loads(line)
                if message["rank"] in node.ranks:
                    with contextlib.suppress(OSError):
                        # At the end of the user's input, the debugger quits as it would on a terminal.
                        debugger.write(bytes.fromhex(message["typed"]) or b"EOF\n")
        agent.give_up("its ssh or srun connection closed", ours=True)

    tasks.start(follow_lifeline())
    try:
        link = await _call_back(orders)
        node_rank = int(os.environ["SLURM_PROCID"]) if orders.node_rank is None else orders.node_rank
        link.send("hello", **encode(introduce(orders.job, node.nproc, node_rank)))
        report = await agent.serve(link)
        if node.folder is not None:
            with contextlib.closing(node.folder):
                node.folder.write_report(encode(report), replace=False)
        return report
    finally:
        tasks.cancel()
        await agent.close()
        desk.close()


async def _call_back(orders: Orders) -> Link:
    """Of the coordinator's addresses, the one that ssh or srun came from is the likeliest."""
    caller = (os.environ.get("SSH_CONNECTION", "") + " ").split(" ")[0]
    caller = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", caller) if orders.node_rank is None else caller
    addresses = sorted(orders.addresses, key=lambda address: address != caller)
    if orders.host == network.loopback_id():
        addresses.insert(0, "127.0.0.1")
    try:
        return await dialing.dial(addresses, orders.port, orders.secret)
    except (OSError, Stranger) as error:
        raise InstepError(
            f"{socket.gethostname()} can't reach the launcher at {', '.join(addresses) or 'any address'}"
            f" port {orders.port} ({dialing.why(error)}). Launch from a host that the nodes can connect to."
        ) from None


def main() -> int:
    # Not sys.stdin, whose lock a thread that still reads would hold against the interpreter's exit.
    lifeline = open(0, "rb", closefd=False)  # noqa: SIM115
    try:
        orders = decode(Orders, json.loads(lifeline.readline()))
    except ValueError:
        print("instep: its orders make no sense here. Install the same instep on all hosts.", file=sys.stderr)
        return 1
    try:
        in_event_loop(lambda: _serve(orders, lifeline))
    except InstepError as error:
        print(f"instep: {error}", file=sys.stderr)
        return 1
    return 0  # the coordinator tells the job's status; srun would only repeat it as an error for each node


if __name__ == "__main__":
    os._exit(main())
