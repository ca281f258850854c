"""``instep stacks``."""

import click

from instep.codec import decode
from instep.diagnosis import wording
from instep.diagnosis.evidence import RankState
from instep.launcher import door


@click.command("stacks")
@click.argument("job", required=False)
def command(job: str | None) -> None:
    """Print where each rank of a running job is, with equal stacks folded.

    JOB is a name from `instep status`, a launcher's process id or a run folder. With one job, leave it out.
    """
    answer = door.ask(door.find_job(job), "ranks")
    blocks = wording.folded_stacks(decode(tuple[RankState, ...], answer["ranks"]))
    texts = ["\n".join(map(wording.printable, block)) for block in blocks]
    click.echo("\n\n".join(texts) or f"The job has no ranks at the moment: it is {answer['state']}.")
