"""A run's `report.html`, which is also its live page."""

from collections.abc import Iterator, Sequence

from covey.core.errors import listing
from covey.horizontal.rounds import LINE
from covey.report import model_plots
from covey.report.course import Course
from covey.report.plots import MOST_BARS, bars, largest, lines
from covey.report.results import counted_unit, hiding, labels_in_words, spent
from covey.report.story import Chart, Panel, Points, Section, Table, Tile, story
from covey.report.terminal import LABELS, format_scores
from covey.report.units import duration, size

TITLES = {
    "describe": "A description of the sites' data",
    "reinforce": "A policy learnt by many agents",
    "forecast": "A forecast of the homes' load",
    "anomalies": "Faults in the meters' readings",
    "baseline": "What the homes delivered",
    "dispatch": "A plan for the homes' devices",
}
LOSS, MOST_OWN = "Loss (lower is better)", 8  # curves of the clients' own metrics
CURVES = {
    LOSS: ("train_loss", "loss"),
    "Scores (higher is better)": ("accuracy", "auc", "f1", "r2"),
    "Error (lower is better)": ("rmse", "mae"),
    "Return (higher is better)": ("return",),
    "Peak, in kW": ("peak_kw",),
    "The bound on an update's length": ("clip",),
}
PHASES = {
    "earlier": "Before it resumed",
    "waiting": "Waiting for sites",
    "agreeing": "Agreeing the schema",
    "aligning": "Aligning the ids",
    "measuring": "Measuring",
    "training": "Training",
    "summing": "Hiding and summing",
    "scoring": "Scoring",
    "storing": "Storing",
}
ENERGY_PHASES = {"agreeing": "Agreeing the calendar", "training": "Rounds"}
RESUME = "Run the same command again, and it resumes."


def run_page(course: Course, *remarks: str) -> str:
    tiles, results = _outcome(course) if course.summary else ([], [])
    sections = [
        *results,
        *_learning(course),
        *model_plots.reliance(course),
        *_shares(course),
        *_participation(course),
        *_costs(course),
        *_privacy(course),
    ]
    lead = [" ".join([*_lead(course), *remarks])]
    return story(_title(course), sections, lead, tiles + _usual(course), _alert(course))


def _outcome(course: Course) -> tuple[list[Tile], list[Section]]:
    """Each task imports only its own plots."""
    if course.job.energy:
        from covey.report import energy_plots

        return energy_plots.tiles(course), [energy_plots.result(course)]
    if course.job.task == "describe":
        from covey.report import description_plots

        return description_plots.tiles(course), list(description_plots.result(course))
    return model_plots.tiles(course), list(model_plots.result(course))


def _title(course: Course) -> str:
    job = course.job
    target = job.data and job.data.target
    return TITLES.get(job.task) or (f"A model that predicts {target!r}" if target else "A model")


def _lead(course: Course) -> list[str]:
    job, summary = course.job, course.summary
    where = (
        "This was a deployed run, and each party kept its own data."
        if course.deployed
        else "This was a simulation, shown as its coordinator would see it."
    )
    if not (rows := summary.get("rows")):
        return [where] * bool(summary)
    unit = counted_unit(summary["privacy"]["unit"])
    kind = {"linear": "A linear model", "trees": "Boosted trees"}.get(job.kind, "A neural network")
    kind = "A model" if job.task == "transfer" else kind
    whose = (
        f"of the {summary['aligned_rows']:,} that {' and '.join(map(repr, job.parties))} have in "
        "common"
        if job.vertical
        else f"at {course.sites:,} sites"
    )
    return [
        f"{kind}, trained on {'about ' * job.private}{rows['training']:,} {unit} {whose}. {where}"
    ]


def _alert(course: Course) -> str:
    last = course.history[-1] if course.history else None
    reached = f"round {last['round']:,} of at most {course.job.rounds:,}" if last else ""
    scores = f" Latest: {found}." if last and (found := format_scores(last)) else ""
    begun = "no round has ended yet" if course.sites else "waiting for the sites"
    return {
        "running": f"Running: {reached or begun}.{scores}",
        "stopped": f"Stopped after {reached}. {course.reason or RESUME}{scores}",
        "failed": f"Failed after {reached}. {course.reason or 'The command said why.'}{scores}",
        "finished": "",
    }[course.state]


def _usual(course: Course) -> list[Tile]:
    job, tiles = course.job, []
    if course.sites:
        tiles.append(Tile(f"{course.sites:,}", "parties" if job.vertical else "sites"))
    if seconds := _total(course, "seconds"):
        rounds = len(course.history)
        tiles.append(Tile(duration(seconds), f"for {rounds:,} rounds" if rounds > 1 else "in all"))
    if privacy := course.summary.get("privacy"):
        if epsilon := privacy.get("label_epsilon"):
            tiles.append(Tile(f"ε = {epsilon:.3g}", "protects the labels"))
        elif privacy["epsilon"]:
            whom = "" if privacy["epsilon_coordinator"] else ", but not from the coordinator"
            protects = f"protects each {privacy['unit']}{whom}"
            tiles.append(Tile(f"ε = {privacy['epsilon']:.3g}", protects))
        elif job.vertical:
            tiles.append(Tile("None", "protection of the labels"))
        elif job.aggregation == "plain":
            tiles.append(Tile("Plain", "sums hide nothing"))
        else:
            tiles.append(Tile("Hidden", "sums, without noise"))
    return tiles


def _total(course: Course, cost: str) -> float:
    return float(course.summary.get(cost, sum(own[cost] for own in course.phases.values())))


def _by_round(course: Course, title: str, names: Sequence[str]) -> Iterator[Chart]:
    """A score that was taken only once makes no curve."""
    history = course.history
    found = {name: [line.get(name) for line in history] for name in names}
    held_out = not course.job.data or course.job.data.holdout
    series = {
        "held-out loss" if name == "loss" and held_out else LABELS.get(name, name): values
        for name, values in found.items()
        if len(values) - values.count(None) > 1
    }
    if series:
        if len(series) == 1 < len(names):
            (only,) = series
            title = only[0].upper() + only[1:] + title[title.index(" (") :]
        yield lines(title, [line["round"] for line in history], series, "round")


def _curves(course: Course) -> dict[str, Sequence[str]]:
    taken = dict.fromkeys(name for line in course.history for name in line)
    curves: dict[str, Sequence[str]] = dict(CURVES)
    if course.job.data and "rmse" in taken and "train_loss" in taken:
        del curves[LOSS]  # the held-out one is RMSE², and in other units
        curves["Training loss, of the scaled target"] = ("train_loss",)
    if course.job.kind == "client" and course.job.task == "horizontal":
        usual = {*LINE, *(name for names in CURVES.values() for name in names)}
        curves |= {name: (name,) for name in [n for n in taken if n not in usual][:MOST_OWN]}
    return curves


def _learning(course: Course) -> Iterator[Section]:
    curves = _curves(course).items()
    if charts := [chart for title, names in curves for chart in _by_round(course, title, names)]:
        summary = course.summary
        words = [f"Round {summary['kept_round']:,} was kept."] if summary else []
        if course.job.private and course.job.data:
            words.append("Under noise the model is scored once, since each score costs privacy.")
        if course.job.task == "transfer":
            words.append("The loss starts anew with each fit that the transfer takes.")
        if undone := summary.get("rolled_back"):
            words.append(f"Rounds that diverged and were undone: {listing(undone)}.")
        yield Section("Round by round", [" ".join(words)], charts)


def _shares(course: Course) -> Iterator[Section]:
    summary = course.summary
    settled = summary.get("contributions", {})
    for title, words, values in (
        ("Contributions", "How much each site's updates helped the model.", settled.get("scores")),
        ("Deliveries", "The kWh that each site is to be paid for.", summary.get("deliveries")),
    ):
        if values:
            if withheld := list(settled.get("withheld") or summary.get("withheld") or ()):
                words += f" Withheld, since a check failed: {listing(withheld)}."
            words += " summary.json has all." * (len(values) > MOST_BARS)
            yield Section(title, [words], [largest("By site", values)])


def _participation(course: Course) -> Iterator[Section]:
    counted = [line["nodes"] for line in course.history if "nodes" in line]
    words, panels, dropouts = [], list[Panel](), course.dropouts
    who = "parties" if course.job.vertical else "sites"
    if counted and course.sites:
        span = " to ".join(f"{count:,}" for count in sorted({min(counted), max(counted)}))
        words.append(f"Each round counted {span} of the {course.sites:,} {who}.")
        panels += _by_round(course, f"{who.capitalize()} counted", ["nodes"])
    elif course.summary:
        words.append(f"All {course.sites:,} {who} were counted.")
    if dropouts.get("count"):
        words.append(f"Dropouts: {dropouts['count']:,}, at most one for a site in a round.")
        if course.job.privacy.pairs and len(set(counted)) > 1:
            words.append("Sites count in pairs, so one that drops out takes its mate with it.")
        panels.append(largest("Dropouts, by site", dropouts["sites"]))
    elif course.deployed and course.job.training.topology == "tree":
        words.append("Dropouts under an edge are in that edge's log.")
    elif dropouts and course.history and "earlier" not in course.phases:
        words.append("None dropped out.")
    if refused := course.summary.get("refused"):
        panels.append(largest("Updates refused for a failed proof", refused))
    if words:
        yield Section("Who took part", [" ".join(words)], panels)


def _costs(course: Course) -> Iterator[Section]:
    costs, panels = ("seconds", "bytes_up", "bytes_down"), list[Panel]()
    seconds, up, down = (_total(course, cost) for cost in costs)
    words = f"In {duration(seconds)}, the sites sent {size(up)} and received {size(down)}."
    job = course.job
    names = PHASES | (ENERGY_PHASES if job.energy else {})
    names |= {"agreeing": "Preparing"} if job.vertical or not job.data else {}
    shown = {
        name: own
        for phase, name in names.items()
        if (own := course.phases.get(phase))
        and (own["bytes_down"] or own["seconds"] > seconds / 1e3)
    }
    if shown:
        rows = [
            (name, duration(own["seconds"]), size(own["bytes_up"]), size(own["bytes_down"]))
            for name, own in shown.items()
        ]
        panels.append(bars("Time", {name: own["seconds"] for name, own in shown.items()}, duration))
        panels.append(Table("Time and traffic", ("Phase", "Time", "Sent", "Received"), rows))
    if not course.summary.get("privacy", {}).get("full_protocol", True):
        words += " The hiding was skipped, so its bytes are worked out and its time is left out."
    if seconds:
        yield Section("What it cost", [words], panels)


def _privacy(course: Course) -> Iterator[Section]:
    words = []
    if (privacy := course.summary.get("privacy")) and course.job.vertical:
        words = [labels_in_words(privacy)]
    elif privacy:
        unspent = "No noise was added, so no ε is promised."
        words = [hiding(privacy), spent(privacy, "the result") if privacy["epsilon"] else unspent]
    if panels := [Points(heading, points) for heading, points in course.disclosure.items()]:
        yield Section("Privacy: who learns what", [" ".join(words)], panels)
