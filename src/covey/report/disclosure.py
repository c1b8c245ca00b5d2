"""Who learns what in a given job, in plain words."""

from collections.abc import Iterator

from covey.aggregate.plan import Group, Manifest, Plan
from covey.aggregate.trust.rules import tolerated
from covey.aggregate.ways import WAYS
from covey.core.errors import listing
from covey.core.job import Job
from covey.data.column import FEWEST_ROWS
from covey.horizontal.schema.follow import FEWEST_SITES
from covey.report import guarantee


def in_words(plan: Plan, totals: list[str] | None = None) -> Iterator[str]:
    """`totals` are what the coordinator learns, for a task other than training."""
    for heading, points in who_learns_what(plan, totals).items():
        yield f"\n{heading}:"
        yield from (f"- {point}" for point in points)


def who_learns_what(plan: Plan, stated: list[str] | None = None) -> dict[str, list[str]]:
    job = plan.manifest.job
    work = "gradients and Hessians" if job.exact else "model update, its weight and the loss"
    totals = [
        *(_histograms(job) if job.boosts else [f"In each round, the {work}, and so the model."]),
        "Row counts; for each column, how many sites and rows hold it, its mean and its spread.",
        f"Names of columns that {min(FEWEST_SITES, len(plan.manifest.names))} or more sites hold; "
        f"classes and categories that {FEWEST_ROWS} or more rows hold; counts, without their "
        "text, of the rarer ones, and whether those mean yes or no where the common ones do; how "
        "many sites use each spelling.",
        "For the scores: summed errors, counts by class, and a fine histogram of predictions "
        "by true class, which for few rows is close to a list of them, without their sites.",
    ]
    totals = stated or [*(totals if job.data else totals[:1]), *_extras(job)]
    if job.private:
        return _under_noise(plan, stated if job.task == "describe" else None)
    sent = "a value" if job.energy else "an update"
    held, size = ("readings", "number of meters") if job.energy else ("rows", "rows")
    if job.privacy.aggregation == "plain":
        return {
            "The coordinator learns, for each site on its own (aggregation is plain)": totals,
            "Limits": [
                f"Nothing is hidden, and one site's update can give away its {held}.",
                *_reliance(plan),
            ],
        }
    return {
        "The coordinator learns only totals over sites, and who answered": [
            *totals,
            "For each total, the largest site's magnitude, to a factor of 16.",
            f"By name: how long each site takes, which hints at its {size}; and any site that "
            f"drops out, refuses, or has {sent} that is not finite.",
        ],
        "Each site learns": _told(job),
        **_collaborator(plan),
        f"What {'hiding' if plan.manifest.collaborator else 'masking'} withstands": list(
            _tolerances(plan)
        ),
        "Limits": [*_reliance(plan), *_limits(plan)],
    }


def _histograms(job: Job) -> list[str]:
    return [
        "For each number, the rows between cuts of its own choosing, from which it draws the bins; "
        "a value that several rows share shows exactly.",
        "For each node of each tree: the rows, gradients and Hessians in every bin of every "
        "column, and so the model. In each round, the loss.",
    ]


def _told(job: Job) -> list[str]:
    if job.energy:
        return [job.energy.tells, "Who is in its group."]
    if job.task == "describe":
        return ["The description, the questions that led to it, and who is in its group."]
    if job.private:
        return ["Each round's model, who is in its group, and any schema and scores."]
    return [
        "Each round's model, and who is in its group.",
        *["The agreed schema, the totals of rows, and the final scores."] * bool(job.data),
    ]


def _extras(job: Job) -> Iterator[str]:
    if job.algorithm == "scaffold":
        yield "In each round, the change in mean gradients; and once, the weight of all sites."
    elif job.algorithm == "fednova":
        yield "In each round, the mean number of local steps."
    elif ":" in job.algorithm:
        yield f"Whatever else {job.algorithm} sums."
    if job.kind == "client":
        yield "The names of metrics that enough clients report, their means, and their rows."
    if job.personal.method and job.data:
        yield "The same scores for the sites' own models, which stay with them."


def _under_noise(plan: Plan, stated: list[str] | None) -> dict[str, list[str]]:
    plain = plan.manifest.job.privacy.aggregation == "plain"
    whose = (
        "for each site on its own (aggregation is plain)"
        if plain
        else "only as totals of a group of sites"
    )
    return {
        f"The coordinator learns, {whose}": stated or guarantee.noisy_totals(plan),
        "Each site learns": _told(plan.manifest.job),
        **_collaborator(plan),
        "Differential privacy": list(guarantee.promises(plan)),
        "Limits": [*_reliance(plan), *guarantee.limits(plan)],
    }


def _collaborator(plan: Plan) -> dict[str, list[str]]:
    if not plan.manifest.collaborator:
        return {}
    job = plan.manifest.job
    scores = bool(job.proves and job.trust.contributions)
    return {
        "The collaborator learns": [
            "The job's settings and sites, and any model or frozen weights that it starts from.",
            "For each sum: its kind, round and size, the amount of any noise, and who is counted.",
            "A hash of each question, against which it can test a complete guess.",
            f"No total, and not the trained model. {WAYS[job.aggregation].collaborator_gets}",
            *["Each round's bound, and whether each site's proof holds."] * job.proves,
            *["Each round's gradient of the validation loss."] * scores,
        ]
    }


def neighbours_in_words(manifest: Manifest, site: str) -> Iterator[str]:
    """In a tree, the roster alone does not show among whom a site hides."""
    if manifest.branches:
        own = manifest.branch(manifest.names.index(site))
        mates = [n for k, n in enumerate(manifest.names) if manifest.branch(k) == own and n != site]
        yield f"This site is summed only with {len(mates):,} others: {listing(mates)}."


def _trust(plan: Plan) -> Iterator[str]:
    job = plan.manifest.job
    if job.rule:
        from scipy.special import betaincinv  # it is slow to import

        groups = plan.usual_groups()
        size = min(len(group.members) for group in plan.small)
        bad = tolerated(job.rule, len(groups))
        spoilt = betaincinv(bad + 1, len(groups) - bad, 0.05)  # each group's chance, at 95%
        share = 1 - (1 - spoilt) ** (1 / size)
        yield (
            f"The {job.rule} rule compares {len(groups)} groups a round. While all answer, it "
            f"withstands any {bad} bad site{'s' * (bad != 1)}; or {share:.0%} of all sites, 19 "
            "times in 20, if the bad fall at random. It does not stop a backdoor."
        )
        if size > 1:
            yield (
                f"A site hides in a fixed crowd of only {size}: the coordinator sees each group's "
                "update and scores, and its columns' means and spreads. Those of a column that "
                "one site of the group holds are that site's."
            )
    if job.proves:
        yield (
            "Each site proves that its update is within a bound. The aggregators learn only "
            "whether the proof holds, and leave out and name a site that fails. That limits each "
            "site's pull; it does not stop a backdoor, or false statistics and held-out scores."
        )
        yield "Either aggregator, by lying, can have an honest site left out and named."
    if job.proves and job.private and job.noise == "local":
        yield (
            "The bound leaves room for a site's own noise, about √d deviations for d values. A "
            "cheater can use all of that room to pull the model."
        )
    if job.proves and job.bounded and not job.trust.bound:
        yield "The coordinator learns how the first updates' norms are spread, without names."
    if job.bounded:
        yield "The coordinator learns the geometric mean of the updates' norms, to bound them."
    if job.trust.contributions and job.proves:
        yield (
            "The aggregators work out each site's score on shares. The coordinator learns one "
            "number a site, the sum of its updates' products with the validation loss's "
            "gradients; one that lies can choose what that measures."
        )
    elif job.trust.contributions:
        yield (
            "Sites are sent the gradient of the validation loss. Each reveals one number, the sum "
            "of its updates' products with those; a coordinator that lies can choose what it "
            "measures."
        )
        if job.data:
            yield "It can ask in each round for the total gradient of the sites' held-out loss."


def _topology(plan: Plan) -> Iterator[str]:
    job = plan.manifest.job
    if job.training.topology == "buffered":
        yield (
            "The coordinator picks each buffer from the pairs that are ready, and each one's base "
            "from recent models. So one that lies can read a pair's total: it can sum the pair "
            "with its own allies, or give the others a model on which their updates vanish."
        )
    elif job.training.topology == "tree":
        yield (
            "A site hides only among those under its own edge, whom that edge chose. It learns all "
            "that a coordinator would of them, and each party above it learns their total."
        )
    elif job.mixes:
        yield "Any peer can see this site's own model in each round, and so its update."
    elif job.training.topology == "gossip":
        yield (
            "There is no coordinator: each peer in turn learns what one would. Any peer can lie, "
            "end the run or replace the model."
        )


def _reliance(plan: Plan) -> Iterator[str]:
    yield from _topology(plan)
    yield from _trust(plan)
    if plan.manifest.collaborator:
        local = plan.manifest.job.private and plan.manifest.job.noise == "local"
        yield (
            "The collaborator must collude with no one. With the coordinator, it can read each "
            f"site's own values{', under its own noise' * local}; and it alone holds sums "
            "to the rules on whom they count. While it is away, sums wait."
        )


def _tolerances(plan: Plan) -> Iterator[str]:
    job = plan.manifest.job
    groups = plan.everyone if job.counts_everyone else plan.usual_groups()
    group = min(groups, key=lambda group: len(group.members))
    size = len(group.members)
    if len(plan.everyone) > 1:
        lone = " A column or category may have a single holder within a group."
        yield (
            f"All sites form {len(plan.everyone)} groups, and the coordinator sees each group's "
            f"total.{lone * (not job.energy)}"
        )
    if job.preset:
        yield f"This job's privacy.preset is {job.preset!r}, which sets how many may collude."
    if group.fewest - group.colluders < 2:
        yield (
            "A lying coordinator, but no colluding site: with min_nodes = 2, a site can subtract "
            "its own update from the sum and see the other's."
        )
    else:
        yield (
            f"A lying coordinator that colludes with up to {group.colluders} of a group's "
            f"{size} sites. A sum counts at least {group.fewest}."
        )
    if not job.counts_everyone and (spare := _spare(group)):
        yield f"The loss of any {spare} sites in a training round. Other sums wait for every site."
    else:
        yield "No lost site: a sum waits for every site, and then the run stops, resumable."


def _spare(group: Group) -> int:
    """The most sites that may be lost, if each is in another pair."""
    size, lost = len(group.members), 0
    counted = size
    for unit in sorted(group.units, key=len, reverse=True):
        counted -= len(unit)
        if counted < group.fewest or size - lost - 1 < group.threshold:
            break
        lost += 1
    return lost


def _of_meters(job: Job) -> Iterator[str]:
    yield (
        "A total over time moves whenever one home's load does, as when it starts or leaves for "
        "good. Only the others' variation hides that, and it hides a large site little."
    )
    yield (
        "Totals are withheld where fewer than three sites have a reading, but only the coordinator "
        "can tell where. One that lies can ask for them, or send a crafted model, so that a total "
        "depends on a single home. Colluding sites can fake their presence, to the same effect."
    )
    if job.settles:
        yield "Sites take the coordinator's word that all have committed before any reveals."
    if job.baseline.settle:
        yield "A second run with one more event gives that event's delivery by name."
    if job.anomalies.alerts:
        yield (
            "One site can forge an alert in another's name. A coordinator that lies can date "
            "alerts by its choice of period."
        )


def _limits(plan: Plan) -> Iterator[str]:
    job = plan.manifest.job
    exposed = "totals can reveal readings" if job.energy else "totals and the model can reveal rows"
    yield f"There is no differential privacy (privacy.epsilon): {exposed}."
    if job.boosts:
        yield (
            f"No node of a tree has under {job.privacy.leaf_rows} rows (privacy.leaf_rows), but "
            "one of its bins may hold a single row. That shows the row's label and, matched across "
            "columns, its other bins, though not its site. Only the coordinator can count a node's "
            "rows, so one that lies can ask about any."
        )
    if not job.counts_everyone and job.privacy.pairs:
        yield (
            "Sites are counted in fixed pairs. Sums over changing cohorts can still isolate a "
            "pair, and so a site whose mate colludes."
        )
    elif not job.counts_everyone:
        yield "Pairs are off: sums over changing cohorts can isolate a single site."
    yield "Totals of two runs can be subtracted, which shows a site that left or changed its data."
    if job.energy:
        yield from _of_meters(job)
        return
    yield "A site with far more rows or weight than the others is hidden by them only a little."
    if job.task == "describe":
        yield "Figures can be subtracted too: a lone thin cell is the total less the others."
        yield "A total over a category or cell that few sites hold describes those sites."
        yield (
            "With a colluding site, the coordinator can read thin cells, rare column names, and "
            "rare categories of any column whose categories the job does not list."
        )
        return
    yield (
        "A coordinator that lies can send every site one crafted model or scale, so that the "
        "total depends on a single site or row. Hiding does not stop that. It can also learn one "
        "bit a round from whether a site's update is finite."
    )
    if not job.data:
        return
    yield (
        "A total over a category or class that few sites hold describes those sites; over a "
        "declared one, possibly a single row."
    )
    yield (
        "With a colluding site, the coordinator can read rare column names, classes and "
        "categories. Those in data.ignore, data.classes and data.categories are never tallied."
    )
