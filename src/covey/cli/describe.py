"""What `covey describe` prints and writes."""

from pathlib import Path

from covey.api.statistics import as_json, described, described_job
from covey.core.errors import UserError
from covey.data.sites import find_files
from covey.report.description import lines
from covey.report.spreadsheet import to_csv, write_text
from covey.report.terminal import READING, Terminal


def show_description(
    job: Path, out: Path | None, federation: Path | None, bind: str | None, wait: float
) -> None:
    """A faulty `out` is refused first, since a private description cannot be had twice."""
    ending = out.suffix.lower() if out else ""
    if out and (ending not in (".csv", ".json") or out.is_dir()):
        raise UserError(f"--out must be a file that ends in .csv or .json, and {out} is not.")
    if out and out.exists() and not federation:
        for path in find_files(described_job(job)[0].table, job.parent):
            if out.samefile(path):
                raise UserError(f"--out would overwrite {path}. Choose another name.")
    with Terminal(READING) as terminal:
        run = described(job, federation, None, False, bind, wait, terminal)
    terminal.say("\n".join(lines(run.model, run.summary)))
    if out:
        write_text(
            to_csv(run.model.table()) if ending == ".csv" else as_json(run.model).decode(), out
        )
        terminal.say(f"Wrote the figures to {out}")
