"""``breakpoint()`` for ranks that share one terminal: each prompt waits for its turn."""

import os
import sys
from typing import Any

from instep.worker.probe import Probe


def install(probe: Probe) -> None:
    def breakpointhook(*args: Any, header: str | None = None, **options: Any) -> Any:
        if os.environ.get("PYTHONBREAKPOINT") or not probe.active:
            return sys.__breakpointhook__(*args, **({"header": header} if header else {}), **options)
        import pdb  # slow to import, and rarely needed

        class TakingTurns(pdb.Pdb):
            def interaction(self, *args: Any) -> None:
                probe.has_terminal.clear()
                probe.send("wants_terminal")
                while probe.active and not probe.has_terminal.wait(1):
                    pass
                try:
                    super().interaction(*args)
                finally:
                    print(end="\r", file=sys.__stdout__)  # or the prompt would head the rank's next line
                    probe.send("leaves_terminal")

        debugger = TakingTurns(nosigint=True)
        if header is not None:
            debugger.message(header)
        return debugger.set_trace(sys._getframe(1))

    sys.breakpointhook = breakpointhook
