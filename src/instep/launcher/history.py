"""What has happened in a job so far, and the report that sums it up."""

import datetime
import signal
import time
from dataclasses import dataclass, field

from instep import STOPPED
from instep.diagnosis import wording
from instep.diagnosis.report import Culprit, Failure, Report
from instep.diagnosis.verdict import Verdict
from instep.launcher.policy import Over


@dataclass
class History:
    run: str
    command: tuple[str, ...]
    started: float = field(default_factory=time.time)
    attempts: int = 0
    restarts: int = 0
    resizes: int = 0
    world_size: int = 0
    resumable: bool = False
    """The script called ``should_stop`` in an attempt that the job went on after."""
    verdicts: list[Verdict] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def over(self, ending: Over, stopped_by: str, remark: str = "") -> Report:
        took = wording.duration(time.time() - self.started)
        if self.resumable and ending.exit_code - 128 in (signal.SIGTERM, signal.SIGUSR1):
            # It came between two attempts, or before the next had got as far as asking.
            stopped_by = stopped_by or wording.signal_name(ending.exit_code - 128)
            ending = Over("stopped", STOPPED)
        if ending.outcome == "success":
            restarts = f", with {self.restarts} restart{'s' * (self.restarts > 1)}" if self.restarts else ""
            text = f"finished after {took}{restarts}"
        elif ending.exit_code == STOPPED:
            why = stopped_by or "the script"
            text = f"stopped by {why} after {took}. Run the same command to resume (status {STOPPED})."
        else:
            text = f"stopped by {stopped_by or wording.signal_name(ending.exit_code - 128)} after {took}"
        return self._report(ending.outcome, ending.exit_code, None, f"{text}\n{remark}")

    def failed(self, remark: str = "") -> Report:
        """Of the last failure."""
        failure = self.failures[-1]
        return self._report("failed", failure.exit_code, failure.culprit, f"{failure.text}\n{remark}")

    def left(self, exit_code: int) -> Report:
        """For one node."""
        return self._report(
            "stopped", exit_code, None, "this node has left the job, which goes on without it"
        )

    def abandoned(self, host: str, reason: str) -> Report:
        """For lack of nodes."""
        self.failures.append(Failure(self.attempts, Culprit(None, host, "lost-node", reason), 1, reason))
        return self.failed()

    def _report(self, outcome: str, exit_code: int, culprit: Culprit | None, text: str) -> Report:
        return Report(
            outcome,
            exit_code,
            self.restarts,
            culprit,
            tuple(self.failures),
            self.resizes,
            self.world_size,
            self.run,
            self.command,
            datetime.datetime.fromtimestamp(self.started).astimezone().isoformat(timespec="seconds"),
            round(time.time() - self.started, 3),
            text.strip(),
        )
