"""How each verb is run in a cell's folder, and the proof that it did its work."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import polars as pl

import covey

JOB, TRAINED = "job.toml", "trained"
PARTIES = {"bank": "bank.csv", "site-000": "sites/site-000.csv"}
# A score that shows learning, and the range in which it must lie.
SOUND = {"auc": (0.55, 1), "return": (10, 500), "error": (0, 0.5), "portfolio_error": (0, 50)}


class Verb(NamedTuple):
    command: str
    python: Callable[[], object]
    proof: Callable[[Path], str]  # raises, or says what was made
    network: str | None = None  # the coordinator's command
    follows_training: bool = False  # it needs the job's run in `trained`, which is not timed


def _printed(call):
    return lambda: Path("printed.txt").write_text(repr(call()))


def _learned(folder):
    """Peers have no coordinator, and keep the run in their homes."""
    paths = [*folder.glob("out/summary.json"), *folder.glob("homes/*/runs/*/summary.json")]
    summary = json.loads(paths[0].read_text())
    if summary["task"] in ("anomalies", "dispatch"):
        table = pl.read_csv(folder / "out" / f"{summary['task']}.csv")
        assert len(table), "its table is empty"
        if summary["task"] == "anomalies":
            assert sum(table.select(pl.selectors.integer()).sum().row(0)), "no fault was found"
            return "flagged some days"
        before, after = table["before_kw"].max(), table["after_kw"].max()
        assert after < before, "the peak did not fall"
        return f"peak {before:.0f} to {after:.0f} kW"
    name = next(name for name in SOUND if name in summary["metrics"])
    score, (low, high) = summary["metrics"][name], SOUND[name]
    assert low <= score <= high, f"{name} is {score:.3f}"
    return f"{name} {score:.3f} after {summary['rounds']} rounds"


def _common_ids(folder):
    ours, theirs = (set(pl.read_csv(folder / file)["customer"]) for file in PARTIES.values())
    return ours & theirs


def _aligned(folder):
    ids = pl.read_csv(folder / "out.csv")["customer"]
    assert sorted(ids) == sorted(_common_ids(folder)), "it is not the intersection"
    return f"{len(ids):,} ids"


def _predicted(folder):
    new = folder / "new.csv"
    rows = len(pl.read_csv(new) if new.exists() else _common_ids(folder))
    chances = pl.read_csv(folder / "out.csv")["probability_ill"]
    assert chances.is_between(0, 1).sum() == rows, "a row has no prediction"
    return f"{rows:,} rows"


def _described(folder):
    mean = pl.read_csv(folder / "sites/*.csv")["age"].mean()
    figures = pl.read_csv(folder / "out.csv", infer_schema=False).filter(column="age")
    assert ((figures["value"].cast(float) - mean).abs() < 1e-6).any(), "the mean age is missing"
    return f"mean age {mean:.2f}"


def _imported(folder):
    ours, theirs = pl.read_parquet(folder / "out.parquet"), pl.read_csv(folder / "sites/*.csv")
    assert abs(ours["kwh"].sum() / theirs["kwh"].sum() - 1) < 1e-5, "the total differs"
    return f"{len(ours):,} readings"


def _exported(folder):
    import onnx

    graph = onnx.load(folder / "out.onnx").graph
    assert "age" in [column.name for column in graph.input], "it has no preprocessing"
    return f"{len(graph.node)} operators"


def _paid(folder):
    payouts = pl.read_csv(folder / "out.csv")["payout"]
    assert round(payouts.sum(), 2) == 1000, "the payouts miss the budget"
    return f"{len(payouts)} payouts"


def _audited(folder):
    return json.loads((folder / "out" / "audit.json").read_text())["verdict"]


def _says(word):
    def proof(folder):
        assert word in (folder / "printed.txt").read_text().lower(), f"it never says {word!r}"
        return f"says {word!r}"

    return proof


SIMULATE = Verb(
    f"simulate {JOB} --out out",
    lambda: covey.simulate(JOB, out="out"),
    _learned,
    f"serve fed {JOB} --out out",
)
FULL_PROTOCOL = SIMULATE._replace(
    command=f"{SIMULATE.command} --full-protocol",
    python=lambda: covey.simulate(JOB, out="out", full_protocol=True),
)
DESCRIBE = Verb(
    f"describe {JOB} --out out.csv",
    lambda: covey.describe(JOB).table().write_csv("out.csv"),
    _described,
    f"describe {JOB} --out out.csv --federation fed",
)
ALIGN = Verb(
    f"align {JOB} --out out.csv",
    lambda: covey.align(JOB).write_csv("out.csv"),
    _aligned,
    f"align {JOB} --out out.csv --federation fed",
)
PREDICT = Verb(
    f"predict {TRAINED} new.csv --out out.csv",
    lambda: covey.predict(TRAINED, "new.csv").write_csv("out.csv"),
    _predicted,
    follows_training=True,
)
PREDICT_JOINTLY = Verb(
    f"predict {TRAINED} {' '.join(map('='.join, PARTIES.items()))} --out out.csv",
    lambda: covey.predict(TRAINED, PARTIES).write_csv("out.csv"),
    _predicted,
    f"predict {TRAINED} bank=bank.csv --out out.csv --federation fed",
    follows_training=True,
)
METERS = Verb(
    "meters sites/*.csv --out out.parquet",
    lambda: covey.meters("sites/*.csv", out="out.parquet"),
    _imported,
)
EXPORT = Verb(
    f"export {TRAINED} --out out.onnx",
    lambda: covey.export(TRAINED, "out.onnx"),
    _exported,
    follows_training=True,
)
CHECK = Verb(f"check {JOB}", _printed(lambda: covey.check(JOB).schema), _says("income"))
VERIFY = Verb(
    f"verify {TRAINED}",
    _printed(lambda: covey.verify(TRAINED).files),
    _says("summary.json"),
    follows_training=True,
)
SETTLE = Verb(
    f"settle {TRAINED} --budget 1000 --out out.csv",
    lambda: covey.settle(TRAINED, 1000, "out.csv"),
    _paid,
    follows_training=True,
)
AUDIT = Verb(f"audit {JOB} --out out", lambda: covey.audit(JOB, out="out"), _audited)
TRADEOFF = Verb(
    f"tradeoff {JOB} --epsilon 4 --repeats 1",
    _printed(lambda: covey.tradeoff(JOB, epsilons=[4], repeats=1)),
    _says("paillier"),
)
