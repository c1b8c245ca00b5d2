"""The verbs that set up a federation and take part in it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.verbs.options import (
    DAY,
    Address,
    Bind,
    Board,
    DayFirst,
    Decimal,
    Encoding,
    FederationFolder,
    JobFile,
    Live,
    Wait,
)
from covey.core.errors import UserError

app = typer.Typer()


@app.command()
def init(
    folder: FederationFolder,
    host: Annotated[list[str], typer.Option(help="A name or IP that sites dial. Repeat for more.")],
    port: Annotated[int, typer.Option(help="The port that sites dial.")] = 8443,
    bind: Bind = None,
) -> None:
    """Create a federation: its authority and its addresses."""
    from covey.cli import deploy

    deploy.init(folder, host, port, bind)


@app.command()
def invite(
    folder: FederationFolder,
    site: Annotated[str, typer.Argument(help="The member's name.")],
    out: Annotated[Path, typer.Option(help="The invitation file to write.")],
    collaborator: Annotated[
        bool, typer.Option("--collaborator", help="It holds no data, and only helps.")
    ] = False,
    edge: Annotated[bool, typer.Option("--edge", help="It leads sites of its own.")] = False,
    days: Annotated[float, typer.Option(help="How long the invitation lasts.")] = 7,
    address: Address = None,
) -> None:
    """Write a one-time invitation for one member."""
    from covey.cli import deploy

    if collaborator and edge:
        raise UserError("A member is a collaborator or an edge. Choose one.")
    role: Any = "collaborator" if collaborator else "edge" if edge else "site"
    deploy.invite(folder, site, out, role, days, address)


@app.command()
def revoke(folder: FederationFolder, site: str) -> None:
    """Shut a member out, or withdraw its invitation."""
    from covey.cli import deploy

    deploy.revoke(folder, site)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(help="A federation's folder, or a site's home.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how the run is going, and list the members."""
    from covey.cli import deploy

    deploy.show_status(folder, as_json)


@app.command()
def budget(
    home: Annotated[Path, typer.Argument(help="A site's home.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a site has spent of its privacy, and what is left."""
    from covey.cli.budget import show_budget

    show_budget(home, as_json)


@app.command()
def serve(
    folder: FederationFolder,
    job: JobFile,
    out: Annotated[Path, typer.Option(help="The run's folder.")] = Path("run"),
    bind: Bind = None,
    wait: Wait = DAY,
    quorum: Annotated[
        int | None, typer.Option(min=1, help="Sites that are enough once --wait is over.")
    ] = None,
    tensorboard: Board = None,
    live: Live = None,
) -> None:
    """Coordinate a job, then exit. Run again, it resumes."""
    from covey import api
    from covey.cli.results import show
    from covey.cli.watching import watching

    with watching(out, tensorboard, live) as watcher:
        run = api.serve(folder, job, out=out, bind=bind, wait=wait, quorum=quorum, watcher=watcher)
    show(run.summary, out)


@app.command()
def join(
    home: Annotated[Path, typer.Option(help="This member's own folder, for keys and results.")],
    invitation: Annotated[Path | None, typer.Argument(help="Needed the first time.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="This site's table, or its environment's options.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Approve roster and job unasked.")] = False,
    stay: Annotated[bool, typer.Option("--stay", help="Stay connected for later jobs.")] = False,
    address: Address = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to keep dialling.")] = 3600,
    lead: Annotated[Path | None, typer.Option(help="An edge's own federation.")] = None,
    listen: Annotated[str | None, typer.Option(help="The HOST:PORT that peers dial.")] = None,
    bind: Bind = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    encoding: Encoding = None,
) -> None:
    """Take part in a federation's job. Run again, it carries on."""
    from covey import api
    from covey.api.parts import Joined
    from covey.cli.results import show
    from covey.cli.watching import stopping
    from covey.report.terminal import Terminal

    def finished(joined: Joined) -> None:
        terminal.say("The run has finished.")
        if joined.folder:
            show(joined.summary, joined.folder, own=True)

    terminal = Terminal()
    with stopping(terminal, lambda: f"Run this again with --home {home}, and the site carries on."):
        api.join(
            invitation,
            home=home,
            data=data,
            yes=yes,
            stay=stay,
            address=address,
            wait=wait,
            lead=lead,
            listen=listen,
            bind=bind,
            decimal=decimal,
            day_first=day_first,
            encoding=encoding,
            watcher=terminal,
            on_finish=finished,
        )
