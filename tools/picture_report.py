"""Fails a real job on a terminal, and draws what the screen shows into docs/images/report.svg."""

import io
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.jobs import INSTEP  # noqa: E402
from support.terminal import Terminal  # noqa: E402

SCRIPT = """\
import torch
import torch.distributed as dist


def collate(row):
    return torch.tensor(row["input_ids"])


dist.init_process_group("gloo")
for step in range(1000):
    row = {} if (step, dist.get_rank()) == (811, 3) else {"input_ids": [1]}
    dist.all_reduce(collate(row))
    if step % 400 == 0 and dist.get_rank() == 0:
        print("step", step)
"""
WORDS = ["run", "-n", "4", "--log-dir", "runs/a", "train.py"]

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "train.py").write_text(SCRIPT)
    with Terminal([INSTEP, *WORDS], folder) as terminal:
        terminal.finish()
screen = f"$ instep {' '.join(WORDS)}\n" + terminal.text.replace("\r", "").replace(f"{folder}/", "")
console = Console(record=True, width=96, file=io.StringIO())
console.print(Text.from_ansi(screen.rstrip()))
svg = console.export_svg(title="", unique_id="report")
# The template loads a web font, which a page of docs should not do.
start, end = svg.index("@font-face"), svg.index(".report-matrix")
(ROOT / "docs/images/report.svg").write_text(svg[:start] + svg[end:])
