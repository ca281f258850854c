"""``instep env``: the place that ``instep.init()`` would find for this process."""

import json
import os

import click

from instep import discovery

_FIELDS = (
    *("rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"),
    *("master_addr", "master_port", "job_id"),
)


@click.command("env")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
def command(as_json: bool) -> None:
    """Show this process's rank and where each value came from.

    Run it the way you run the script, as in `srun instep env`. It reads variables and files only.
    """
    topology = discovery.discover(os.environ)
    for warning in topology.warnings:
        click.echo(f"instep: {warning}", err=True)
    # One write, so that the answers of several tasks don't interleave.
    click.echo(_as_json(topology) if as_json else _as_table(topology))


def _as_json(topology: discovery.Topology) -> str:
    values = {name: getattr(topology, name) for name in _FIELDS}
    origins = {name: topology.origins[name] for name in _FIELDS if name in topology.origins}
    return json.dumps({**values, "source": topology.source, "origins": origins})


def _as_table(topology: discovery.Topology) -> str:
    rows = [("source", topology.source, "")]
    for name in _FIELDS:
        value = getattr(topology, name)
        unknown = "not needed" if topology.world_size == 1 else "no variable tells"
        rows.append((name, "-" if value is None else str(value), topology.origins.get(name, unknown)))
    width = max(len(value) for _, value, _ in rows)
    return "\n".join(f"{name:<17} {value:<{width}}  {origin}".rstrip() for name, value, origin in rows)
