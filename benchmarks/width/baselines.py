"""The same work on pooled data, with no privacy. Each one's docstring is its name in the table.

They run in a cell's folder, and import only what they use, since a cold start is timed too:
`python -m benchmarks.width.baselines NAME`.
"""

import contextlib
import itertools
import json
import sys
import tomllib
from pathlib import Path

TARGET, CATEGORIES = "outcome", ["region", "plan", "smoker"]
TEST_DAYS = 28


def _job():
    return tomllib.loads(Path("job.toml").read_text())


def _pooled():
    import polars as pl

    table = pl.read_csv("sites/*.csv", try_parse_dates=True)
    if Path("bank.csv").exists():
        return table.join(pl.read_csv("bank.csv"), on="customer").drop("customer")
    return table


def _inputs(table):
    """Standardised numbers with gaps at the mean, and one-hot categories."""
    import polars as pl

    table = table.drop(TARGET, strict=False).with_columns(pl.col("joined").to_physical())
    numbers = pl.exclude(CATEGORIES)
    table = table.with_columns(((numbers - numbers.mean()) / numbers.std()).fill_null(0))
    return table.to_dummies([name for name in CATEGORIES if name in table]).to_numpy()


def _split(table):
    x, y, cut = _inputs(table), (table[TARGET] == "ill").to_numpy(), len(table) * 4 // 5
    return x[:cut], y[:cut], x[cut:], y[cut:]


def _fit(model, table):
    from sklearn.metrics import roc_auc_score

    x, y, held_x, held_y = _split(table)
    assert roc_auc_score(held_y, model.fit(x, y).predict_proba(held_x)[:, 1]) > 0.55
    return model


def logistic():
    """scikit-learn's logistic regression"""
    from sklearn.linear_model import LogisticRegression

    return _fit(LogisticRegression(), _pooled())


def boosting():
    """scikit-learn's histogram boosting"""
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees = {"max_iter": _job()["training"]["rounds"], "max_depth": 4, "max_bins": 32}
    _fit(
        HistGradientBoostingClassifier(learning_rate=0.15, early_stopping=False, **trees), _pooled()
    )


def distilling():
    """two logistic regressions in scikit-learn"""
    import polars as pl
    from sklearn.linear_model import LogisticRegression

    bank = pl.read_csv("bank.csv").with_columns(joined=pl.row_index())
    host = pl.read_csv("sites/*.csv", try_parse_dates=True)
    _fit(LogisticRegression(), bank.drop("customer"))
    shared = host.join(bank.select("customer", TARGET), on="customer")
    _fit(LogisticRegression(), shared.drop("customer"))


@contextlib.contextmanager
def _one_thread():
    """On such small batches, more threads only slow PyTorch down."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@_one_thread()
def torch_loop():
    """a plain PyTorch loop, an epoch for each round"""
    import runpy

    import torch
    from torch import nn

    x, y, held_x, held_y = (torch.tensor(part).float() for part in _split(_pooled()))
    job, inputs = _job(), x.shape[1]
    if ":" in job["model"]["kind"]:
        net = runpy.run_path("own_net.py")["make"](inputs, 2)
    else:
        layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        net = nn.Sequential(*layers)
    batch = -(-len(x) // 100) if "parties" in job else 32  # a split network takes 100 steps a pass
    for _ in range(job["training"]["rounds"]):
        for rows in torch.randperm(len(x)).split(batch):
            net.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows].long()).backward()
            with torch.no_grad():  # torch.optim would add a second of imports
                for weights in net.parameters():
                    weights -= 0.05 * weights.grad
        with torch.no_grad():
            accuracy = (net(held_x).argmax(1) == held_y).float().mean()
    assert accuracy > 0.55


@_one_thread()
def ppo():
    """a plain PyTorch PPO, on all agents' steps"""
    import gymnasium
    import torch
    from torch import nn

    def network(outputs):
        hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    def chances(x):
        return torch.distributions.Categorical(logits=actor(x), validate_args=False)

    job, actor, critic = _job(), network(2), network(1)
    worlds = gymnasium.make_vec("CartPole-v1", len(job["environment"]["each"]), "sync")
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 0.003)
    seen = torch.tensor(worlds.reset(seed=0)[0])
    for _ in range(job["training"]["rounds"]):
        steps = []
        with torch.no_grad():
            for _ in range(512):
                action = chances(seen).sample()
                following, reward, ended, cut, _ = worlds.step(action.numpy())
                steps.append((seen, action, torch.tensor(reward), torch.tensor(~(ended | cut))))
                seen = torch.tensor(following)
            x, actions, rewards, going = map(torch.stack, zip(*steps, strict=True))
            values, gains = critic(torch.cat([x, seen[None]]))[..., 0], torch.zeros(513, len(seen))
            for t in reversed(range(512)):
                ahead = values[t + 1] + 0.95 * gains[t + 1]
                gains[t] = rewards[t] + 0.99 * going[t] * ahead - values[t]
            before, returns = chances(x).log_prob(actions), values + gains
            gains = (gains - gains.mean()) / gains.std()
        for _ in range(10):
            for t in torch.randperm(512).chunk(4):
                ratio = (chances(x[t]).log_prob(actions[t]) - before[t]).exp()
                loss = -torch.min(ratio * gains[t], ratio.clamp(0.8, 1.2) * gains[t]).mean()
                optimiser.zero_grad()
                (loss + nn.functional.mse_loss(critic(x[t])[..., 0], returns[t])).backward()
                optimiser.step()


def statistics():
    """Polars' statistics, counts and correlations"""
    import polars as pl

    table = _pooled()
    table.describe([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99]).write_csv("out.csv")
    numbers = table.select(pl.selectors.numeric())
    assert all(len(column.hist(bin_count=10)) for column in numbers)
    assert all(len(table[name].value_counts()) for name in CATEGORIES)
    numbers.drop_nulls().corr()


def survey():
    """Polars' types, blanks and counts"""
    table = _pooled()
    assert table.null_count().width == len(table.describe().columns) - 1
    assert all(len(table[name].value_counts()) for name in CATEGORIES)


def intersection():
    """a plain set intersection"""
    import polars as pl

    ours, theirs = (
        pl.read_csv(f, columns=["customer"]) for f in ("bank.csv", "sites/site-000.csv")
    )
    common = set(ours["customer"]) & set(theirs["customer"])
    pl.DataFrame({"customer": list(common)}).write_csv("out.csv")


def keep_logistic():
    """What `predictions` loads. It is not timed."""
    import joblib

    joblib.dump(logistic(), "pooled.joblib")


def predictions():
    """a saved scikit-learn model"""
    import joblib
    import polars as pl

    new = pl.read_csv("new.csv", try_parse_dates=True) if Path("new.csv").exists() else _pooled()
    pl.DataFrame(joblib.load("pooled.joblib").predict_proba(_inputs(new))).write_csv("out.csv")


def onnx_graph():
    """the same layers in onnx.helper, run once"""
    import numpy as np
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper

    sizes, nodes, weights = [32, *_job()["model"]["hidden"], 2], [], []
    for n, shape in enumerate(itertools.pairwise(sizes)):
        weights.append(numpy_helper.from_array(np.ones(shape, np.float32), f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"h{n}"]))
        nodes.append(helper.make_node("Relu", [f"h{n}"], [f"x{n + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [None, sizes[n]])
        for n in (0, len(sizes) - 1)
    )
    graph = helper.make_graph(nodes, "pooled", [first], [last], weights)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    onnx.save(model, "out.onnx")
    onnxruntime.InferenceSession("out.onnx").run(None, {"x0": np.ones((64, 32), np.float32)})


def hashes():
    """SHA-256 of the run's files and lines"""
    import hashlib

    files = [path.read_bytes() for path in Path("trained").iterdir() if path.is_file()]
    lines = Path("trained/ledger.jsonl").read_bytes().splitlines()
    assert all(map(json.loads, lines))
    assert all(hashlib.sha256(data).digest() for data in files + lines)


def pro_rata():
    """shares of the summary's scores, in Polars"""
    import polars as pl

    scores = json.loads(Path("trained/summary.json").read_text())["contributions"]["scores"]
    earned = pl.col("score").clip(0)
    table = pl.DataFrame({"node": list(scores), "score": list(scores.values())})
    table.with_columns(payout=(1000 * earned / earned.sum()).round(2)).write_csv("out.csv")


def _readings():
    import polars as pl

    return pl.read_csv("sites/*.csv", try_parse_dates=True)


def _load():
    """kWh as [days, 48, homes], with each gap at the reading before."""
    wide = _readings().pivot("meter", index="timestamp", values="kwh").sort("timestamp")
    filled = wide.drop("timestamp").fill_null(strategy="forward").fill_null(0)
    return filled.to_numpy().reshape(-1, 48, filled.width)


def meter_import():
    """a Polars script"""
    import polars as pl

    readings = _readings().unique(["meter", "timestamp"]).sort("meter", "timestamp")
    gaps = (pl.col("timestamp").diff() > pl.duration(minutes=30)).sum()
    assert len(readings.group_by("meter").agg(pl.len(), pl.sum("kwh"), gaps))
    readings.write_parquet("out.parquet")


def ridge():
    """one scikit-learn ridge on all homes' past week"""
    import numpy as np
    from sklearn.linear_model import Ridge

    load = _load()
    x, y = np.stack([load[7 - lag : -lag] for lag in range(1, 8)], -1), load[7:]
    model = Ridge().fit(x[:-TEST_DAYS].reshape(-1, 7), y[:-TEST_DAYS].ravel())
    total = model.predict(x[-TEST_DAYS:].reshape(-1, 7)).reshape(TEST_DAYS * 48, -1).sum(1)
    actual = y[-TEST_DAYS:].sum(2).ravel()
    assert abs(total - actual).sum() < 0.5 * actual.sum()
    band = np.quantile(actual - total, [0.1, 0.9])
    np.savetxt("out.csv", np.column_stack([total, total[:, None] + band, actual]), delimiter=",")


def reference_days():
    """five reference days and a same-day shift, in NumPy"""
    import numpy as np

    load = _load()
    workdays, curves = load[np.arange(len(load)) % 7 < 5], []
    for day in range(len(workdays) - TEST_DAYS * 5 // 7, len(workdays)):
        usual = workdays[day - 5 : day].mean(0)
        expected = usual[32:38] + (workdays[day] - usual)[24:30].mean(0)
        curves.append(np.column_stack([expected.sum(1), workdays[day, 32:38].sum(1)]))
    np.savetxt("out.csv", np.concatenate(curves), delimiter=",")


def daily_scores():
    """each day against the two weeks before, in Polars"""
    import polars as pl

    kwh, names = pl.col("kwh"), ["zeros", "repeats", "peak", "drop"]
    figures = (kwh == 0).sum(), (kwh.diff() == 0).sum(), kwh.max(), 1 / (kwh.median() + 0.01)
    days = _readings().group_by("meter", day=pl.col("timestamp").dt.date())
    days = days.agg(**dict(zip(names, figures, strict=True))).sort("meter", "day")
    scores = pl.col(names)
    days = days.with_columns(scores / (scores.shift().rolling_median(14).over("meter") + 1))
    days.filter(pl.any_horizontal(scores > scores.quantile(0.995))).write_csv("out.csv")


def linear_programme():
    """one linear programme in HiGHS"""
    import numpy as np
    from scipy import optimize, sparse

    load = 2 * _load()[-TEST_DAYS]  # kW
    homes, eye, gain = load.shape[1], sparse.eye(48), 0.9**0.5
    # A home's variables are its battery's charge, discharge and level. The last of all is the peak.
    battery = sparse.hstack([-gain / 2 * eye, eye / gain / 2, eye - sparse.eye(48, k=-1)])
    dynamics = sparse.hstack([sparse.block_diag([battery] * homes), np.zeros((48 * homes, 1))])
    total = sparse.hstack([eye, -eye, 0 * eye] * homes + [-np.ones((48, 1))])
    bounds = ([(0, 5)] * 96 + [(-5, 5)] * 47 + [(0, 5)]) * homes + [(0, None)]
    cost = np.append(np.zeros(144 * homes), 1)
    plan = optimize.linprog(cost, total, -load.sum(1), dynamics, np.zeros(48 * homes), bounds)
    assert plan.fun < load.sum(1).max()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
