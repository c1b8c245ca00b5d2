"""One unit, however extreme, moves any answer by at most 1, and never stops it being given."""

import numpy as np
import pytest
import torch
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import covey
from covey.aggregate.noising import PUBLIC
from covey.core.errors import ProtocolError
from covey.core.sections import Reading
from covey.core.task import TRAIN, Block, Query
from covey.data.buckets import bucket_of
from covey.data.schema import Feature, Schema, Target
from covey.data.units import load_units
from covey.horizontal.private.nodes import private_nodes
from covey.horizontal.table_task import TableTask
from covey.learn import modules, networks
from covey.privacy.grid import ARITHMETIC

BLOCK = Block([0], b"k" * 32, secret=b"s" * 32)
PREMISES = {"stages": ["census", "detail", "evaluate", "moments", "rows", "spelling"], "batches": 1}
COLUMNS = ("age", "dose", "ward", "seen", "stamp", "code", "y")
ROWS = [
    (
        f"{30 + n}",
        f"1.{200 + n}",
        ("north", "south")[n % 2],
        f"0{1 + n % 3}/11/2020",
        f"202401{10 + n % 9}",
        f"{n % 3}",
        "01"[n % 3 > 0],
        f"p{n // 3}",
    )
    for n in range(30)
]
WILD = ["", "1e300", "-1e300", "1e15", "NaN", "nan", "inf", "-inf", "?", "-", "stray", "1,5", "0"]
WILD += ["1", "2", "11/25/2020", "25/11/2020", "2024-01-31", "é" * 200, " 7 ", "1.2E+15", "50%"]
cells = st.sampled_from(WILD)
rows = st.one_of(st.tuples(*[cells] * len(COLUMNS)), st.sampled_from([row[:-1] for row in ROWS]))
ends = st.sampled_from([-1e16, -1.0, 0.0, 1e-300, 1.0, 100.0, 2e4, 1e16])
asks = st.fixed_dictionaries(
    {
        "column": st.sampled_from([*COLUMNS, "who", "absent"]),
        "count": st.sampled_from(["census", "buckets", "slices", "moments"]),
        "kind": st.sampled_from(["number", "date", "category"]),
        "low": ends,
        "high": ends,
        "weight": st.sampled_from([1e-6, 1.0, 1e6]),
    }
)
EVERY_ASK = [
    {"column": column, "count": count, "kind": kind, "low": 0.0, "high": high}
    for column in COLUMNS
    for count, kind, high in [
        ("census", "number", 1.0),
        ("buckets", "category", 1.0),
        ("slices", "number", 2e3),
        ("moments", "date", 2e4),
    ]
]


def job_for(unit, model="linear"):
    data = {"target": "y", "decimal": ".", "day_first": True, "columns": {"code": "category"}}
    privacy = {"person": "who"} if unit == "person" else {"unit": unit}
    return covey.Job(data=data, model=model, privacy={"epsilon": 1.0} | privacy)


def site_of(folder, job, table):
    lines = [",".join(f'"{cell}"' for cell in row) for row in [(*COLUMNS, "who"), *table]]
    (folder / "site.csv").write_text("\n".join(lines) + "\n", "utf-8")
    return follower_of(job, folder / "site.csv")


def follower_of(job, path):
    site = load_units(job, "a", path, lambda text: None)
    return TableTask(job, covey.Watcher()).follower(["a", "b", "c"], {0: site})


def neighbours(folder, unit, extra, model="linear"):
    """A person comes last, so that everyone else keeps the row that is drawn for them."""
    job, added = job_for(unit, model), [(*row, "zed") for row in extra]
    fewer = [] if unit == "node" else ROWS
    more = ROWS + (added[:1] if unit == "record" else added)
    return [site_of(folder, job, table) for table in (fewer, more)]


def answer(follower, query):
    follower.blocks(query, BLOCK)
    given = follower.contribute(query, BLOCK)
    assert {part.dtype.kind for part in given.parts.values()} == {"f"}
    return np.concatenate([part.ravel() * given.weights[0] for part in given.parts.values()])


def distance(pair, query):
    without, within = (answer(follower, query) for follower in pair)
    return np.linalg.norm(within.astype(float) - without)


def schema_for(classes, std=1.0, match_case=False):
    features = [Feature(name=n, kind="number", std=std, flags_missing=True) for n in COLUMNS[:2]]
    features += [Feature(name=n, kind="date", mean=19e3, std=200 * std) for n in ("seen", "stamp")]
    features += [Feature(name="ward", kind="category", categories=("north", "stray"))]
    features += [Feature(name=name, kind="number") for name in ("code", "who", "y")]
    target = Target(name="y", problem="binary", classes=classes, std=std)
    return Schema(features=features, target=target, reading=Reading(match_case=match_case))


def model_queries(job, schema, scale=1.0, clip=1.0):
    weights = modules.read_weights(networks.build(job.model, schema, 0))
    weights = {name: values * np.float32(scale) for name, values in weights.items()}
    header = PREMISES | {"agreed": schema.model_dump(mode="json"), "lr": 0.1, "clip": clip}
    return Query(TRAIN, 1, header, weights), Query("evaluate", 0, header, weights)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("neighbours")


@pytest.mark.parametrize("unit", ["record", "person", "node"])
@settings(max_examples=8)
@given(extra=st.lists(rows, min_size=1, max_size=4), hostile=st.lists(asks, min_size=1, max_size=4))
@example([("stray", "1,5", "new", "11/25/2020", "2024-01-31", "x", "maybe")], EVERY_ASK)
@example([("1e300", "inf", "", "NaN", "-", "", "1e300")], EVERY_ASK[:1] * 3)
def test_one_unit_moves_any_histogram_by_at_most_one(folder, unit, extra, hostile):
    pair = neighbours(folder, unit, extra)
    spell = sorted({bucket_of(text) for text in ("0", "1", "stray", "é" * 200)})
    for asked in [{}, {"spell": spell}, {"asks": hostile}, *({"asks": [a]} for a in EVERY_ASK)]:
        assert distance(pair, Query("census", header={"asked": asked})) <= 1 + 1e-9, asked


@pytest.mark.parametrize("unit", ["record", "person", "node"])
@settings(max_examples=12)
@given(
    extra=st.lists(rows, min_size=1, max_size=4),
    classes=st.sampled_from([(), ("0", "1"), ("0", "1", "stray"), ("1",), ("1", "1", "STRAY")]),
    std=st.sampled_from([1.0, 30.0, 1e-300, 0.0]),
    scale=st.sampled_from([0.0, 1.0, 1e30, np.nan]),
    clip=st.sampled_from([1e-8, 1.0, 1e8]),
    match_case=st.booleans(),
)
@example([("1",) * 6 + ("stray",)] * 4, ("0", "STRAY"), 30.0, 1.0, 1.0, True)
def test_one_unit_moves_a_gradient_or_the_scores_by_at_most_one(
    folder, unit, extra, classes, std, scale, clip, match_case
):
    pair = neighbours(folder, unit, extra)
    for query in model_queries(job_for(unit), schema_for(classes, std, match_case), scale, clip):
        assert distance(pair, query) <= 1 + ARITHMETIC, query.name


def test_the_bound_is_reached_so_no_noise_is_wasted(folder):
    pairs = [neighbours(folder, "record", [(f"{n}",) * 6 + ("1",)]) for n in range(4)]
    census = Query("census", header={"asked": {"asks": EVERY_ASK[:2]}})
    train, _ = model_queries(job_for("record"), schema_for(("0", "1"), 30.0), clip=1e-3)
    for query in (census, train):
        assert max(distance(pair, query) for pair in pairs) == pytest.approx(1)


def test_one_word_in_a_workbook_changes_nothing_for_the_other_rows(tmp_path):
    """Its column is then read as text, and not as numbers."""
    job, table, pair = job_for("record"), [(1.201 + n % 2, n, n % 2) for n in range(60)], []
    for rows in (table, [*table, ("?", "stray", 1)]):
        with xlsxwriter.Workbook(tmp_path / "site.xlsx") as book:
            sheet = book.add_worksheet()
            for place, row in enumerate([("dose", "age", "y"), *rows]):
                sheet.write_row(place, 0, row)
        pair.append(follower_of(job, tmp_path / "site.xlsx"))
    for ask in EVERY_ASK[:8]:
        assert distance(pair, Query("census", header={"asked": {"asks": [ask]}})) <= 1 + 1e-9, ask


def test_no_unit_is_both_trained_on_and_scored(folder):
    """The scores have the whole budget to themselves on this ground."""
    train, evaluate = model_queries(job_for("person"), schema_for(("0", "1"), 30.0))
    rows, seen = Query("rows", header={"asked": {}}), set()
    without = site_of(folder, job_for("person"), ROWS)
    for person in range(25):
        added = [(*row[:-1], f"z{person}") for row in ROWS[:5]]
        pair = without, site_of(folder, job_for("person"), ROWS + added)
        seen.add(tuple(distance(pair, query) > 1e-6 for query in (rows, train, evaluate)))
    assert seen == {(True, True, False), (False, False, True)}


def test_the_question_without_noise_does_not_depend_on_the_rows(folder):
    query = Query(PUBLIC, header={"width": 64})
    empty, full = (
        follower.contribute(query, BLOCK).parts["table"]
        for follower in neighbours(folder, "node", [("stray",) * 7])
    )
    assert empty.any()
    np.testing.assert_array_equal(empty, full)


@pytest.mark.parametrize(
    "asked",
    [
        {"spell": [1, 1]},
        {"spell": [1], "asks": EVERY_ASK[:1]},
        {"asks": [EVERY_ASK[0] | {"weight": -1.0}]},
        {"asks": [EVERY_ASK[0] | {"high": float("inf")}]},
        {"asks": EVERY_ASK[1:2] * 5000},
    ],
)
def test_a_question_that_could_exceed_the_bound_is_refused(folder, asked):
    with pytest.raises(ProtocolError):
        answer(site_of(folder, job_for("record"), ROWS), Query("census", header={"asked": asked}))


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


def test_a_module_that_mixes_rows_is_held_to_the_bound(folder):
    schema = schema_for(("0", "1"), 30.0)
    torch.manual_seed(0)
    module = Mixing(len(schema.inputs), 2)
    queries, moved = model_queries(job_for("record", module), schema), []
    for n in range(60):
        if n >= 5 and np.max(moved, 0).all():  # a hash decides which of them are held out
            break
        pair = neighbours(folder, "record", [(f"-{n + 1}e9",) * 6 + ("1",)], module)
        moved.append([distance(pair, query) for query in queries])
    assert 0 < np.max(moved, 0).min() <= np.max(moved) <= 1 + ARITHMETIC


def tensor_distance(module, unit, fewer, more, clip=1.0):
    job = covey.Job(model=module, privacy={"epsilon": 1.0, "unit": unit})
    query = Query(TRAIN, 1, PREMISES | {"lr": 0.1, "clip": clip}, modules.read_weights(module))
    return distance([private_nodes(module, job, 3, {0: rows}) for rows in (fewer, more)], query)


@pytest.mark.parametrize("unit", ["record", "node"])
@pytest.mark.parametrize("layer", [nn.ReLU, nn.Tanh])
@settings(max_examples=12)
@given(
    wild=st.lists(st.floats(), min_size=3, max_size=3),
    clip=st.sampled_from([1e-8, 1.0, 1e8]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
@example([np.nan, np.inf, 1e300], 1.0, torch.float64)
def test_one_row_of_tensors_moves_a_gradient_by_at_most_one(unit, layer, wild, clip, dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), layer(), nn.Linear(4, 2)).to(dtype)
    x = torch.cat([torch.tensor([wild], dtype=torch.float64), torch.randn(400, 3)])
    y, rest = torch.zeros(401, dtype=torch.int64), slice(1, None if unit == "record" else 1)
    assert tensor_distance(module, unit, (x[rest], y[rest]), (x, y), clip) <= 1 + ARITHMETIC


@pytest.mark.parametrize("place", [0, 17])
@pytest.mark.parametrize("label", [2, -1])
def test_a_label_that_the_model_lacks_is_left_out_with_a_local_warning(place, label):
    x, y = torch.randn(30, 3), torch.arange(30) % 2
    y[place], others = label, torch.arange(30) != place
    with pytest.warns(UserWarning, match="left out"):
        assert tensor_distance(nn.Linear(3, 2), "record", (x[others], y[others]), (x, y)) < 1e-5


def test_rounding_in_a_long_sum_stays_within_its_allowance():
    module, x, y = nn.Linear(3, 2), torch.ones(200_001, 3), torch.zeros(200_001, dtype=torch.int64)
    moved = tensor_distance(module, "record", (x[1:], y[1:]), (x, y), clip=1e-3)
    assert moved == pytest.approx(1, abs=ARITHMETIC)


def test_a_tiny_error_times_a_huge_input_is_still_clipped():
    module, x = nn.Linear(1, 1), torch.tensor([[1e19]])
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
    y = torch.tensor([[1e-24]])
    assert tensor_distance(module, "record", (x[:0], y[:0]), (x, y), 1e-8) == pytest.approx(1)


@pytest.mark.parametrize("cell", ["2024-Jan-5", "5.\xa01.\xa02024", "5.  1.  2024", "Jan\n5 2024"])
def test_a_date_is_read_whatever_the_other_rows_hold(folder, cell):
    for others in [], ["2024-01-15"]:
        lines = ["y,seen", *(f'1,"{text}"' for text in [cell, *others])]
        (path := folder / "dates.csv").write_text("\n".join(lines), "utf-8")
        site = load_units(job_for("record"), "a", path, lambda text: None)
        assert site.table.columns["seen"].values("date")[0] == 19_727
