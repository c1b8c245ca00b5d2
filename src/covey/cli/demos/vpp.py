"""A virtual power plant on synthetic homes, from the forecast to the payouts."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from covey.api.ledger import settle
from covey.api.page import PAGE
from covey.cli.demos.stage import play, write_jobs
from covey.energy.synthetic import EVENT_HOURS, RESPONDING, SHED, synthetic_homes
from covey.report import energy_plots
from covey.report.plots import largest, lines
from covey.report.story import Section, story
from covey.report.terminal import Terminal
from covey.runtime.simulation.overheard import overheard

HOMES, FIRST, DAYS, ZONE, BUDGET = 24, date(2025, 1, 6), 77, "Europe/Berlin", "500"
TEST_FROM, SLOTS = FIRST + timedelta(56), 48
EVENTS = [TEST_FROM + timedelta(days) for days in (1, 3, 8, 10)]
METERS = "synthetic-homes-kwh.parquet"
DATA = f'[data]\nmeters = "{METERS}"\ntimezone = "{ZONE}"\ntest_from = {TEST_FROM}\n'
CALLS = "".join(
    "  {{ start = {0}T{1}:00:00, end = {0}T{2}:00:00 }},\n".format(day, *EVENT_HOURS)
    for day in EVENTS
)
SETTINGS = {
    "forecast": "",
    "anomalies": "",
    "baseline": f"\n[baseline]\nsettle = true\nevents = [\n{CALLS}]\n",
    "dispatch": "\n[dispatch.battery]\nkwh = 2\nkw = 1\n",
}
SYNTHETIC = (
    f"The {HOMES} homes are synthetic, so these figures show the method and measure nothing. "
    f"In each event, {RESPONDING:.0%} of them shed {SHED:.0%} of their load."
)


def vpp(folder: Path) -> None:
    write_jobs(folder, {task: f'task = "{task}"\n\n{DATA}{own}' for task, own in SETTINGS.items()})
    homes = synthetic_homes(HOMES, FIRST, DAYS, ZONE, EVENTS)
    homes.write_parquet(folder / METERS)
    terminal = Terminal()
    terminal.say(f"{SYNTHETIC}\n")
    runs = [play(folder, task, full_protocol=False) for task in SETTINGS]
    payouts = folder / "payouts.csv"
    terminal.say(f"covey settle {folder / 'baseline'} --budget {BUDGET} --out {payouts}", "cyan")
    settle(folder / "baseline", BUDGET, out=payouts)
    sections = [
        *map(energy_plots.result, runs),
        _payouts(pl.read_csv(payouts)),
        _masked(homes.tail(SLOTS)),
    ]
    tiles = [energy_plots.tiles(run)[0] for run in runs] + energy_plots.tiles(runs[-1])[1:]
    page = story("A virtual power plant", sections, [SYNTHETIC], tiles)
    (folder / PAGE).write_text(page, encoding="utf-8")
    terminal.say(f"\nThe whole story is in {folder / PAGE}", "bold")


def _payouts(table: pl.DataFrame) -> Section:
    paid = dict(table.select("node", "payout").iter_rows())
    words = (
        f"A budget of {BUDGET} goes to the {sum(amount > 0 for amount in paid.values())} homes "
        "whose delivery stands clear of their own noise. The ledger records it."
    )
    return Section("Payouts", [words], [largest("By home", {n: a for n, a in paid.items() if a})])


def _masked(day: pl.DataFrame) -> Section:
    times, names = day["timestamp"].dt.strftime("%H:%M").to_list(), day.columns[1:]
    wh = np.rint(1000 * day.select(names).to_numpy().T).astype(np.int64)
    uploads, total = overheard(wh)
    seen = uploads[0][:SLOTS]
    charts = [
        lines(f"Wh, known to {names[0]} alone", times, {"load": wh[0].tolist()}),
        lines("Its upload, as a share of 2⁶⁴", times, {"upload": (seen / 2.0**64).tolist()}),
        lines("Wh, the total that is unmasked", times, {"total": total.tolist()}),
    ]
    words = [
        "One day's load, summed under the full protocol. A home's upload is random until all "
        "are added, and then only the total is left.",
        f"The first bytes that the operator got from {names[0]}: {seen.tobytes()[:32].hex(' ')}",
    ]
    return Section("What the operator sees of one home", words, charts)
