"""What exports and spreadsheets add to a table, and sites that each save theirs another way."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import covey
from covey.core.errors import UserError
from covey.core.sections import Data, Reading
from covey.core.toml import read_toml
from covey.data import rules
from covey.data.sites import find_files, load_site
from covey.data.table import read_table

ROWS = [f"P{n:03},{30 + n},{60 + n / 2},{'Bern' if n < 6 else 'Basel'},{n % 2}" for n in range(12)]
HEADER = "patient,age,weight,city,y"


def read(folder, lines, encoding="utf-8", notice=print, by_row=False, **reading):
    (path := folder / "site.csv").write_bytes("\n".join(lines).encode(encoding))
    return read_table(path, {"y"}, Reading(**reading), notice, by_row=by_row)


@pytest.mark.parametrize(
    "foot",
    [
        ["", "(12 rows affected)", "", "Completion time: 2024-05-03T10:00:00"],
        ["Source: ward system,,,,", "Printed by: admin,,,,"],
        ["", "Exported,2024-05-03"],
        ["Total,426,753,,6", "Average,35.5,62.75,,0.5", "", "* preliminary"],
        ["Mean,36,62.8,,1", "Median,35.5,62.75,,0.5", "Count,12,12,,12"],
        ["Oldest:,41"],
        ["Total (12 patients),426,753,,6"],
        ["Gesamtergebnis,426,753,,6"],
        [",426,753,Total,6"],
        [",426,753,,6"],
    ],
    ids=lambda foot: foot[-1],
)
def test_totals_and_notes_below_the_table_are_left_out_and_told(tmp_path, foot):
    table = read(tmp_path, [HEADER, *ROWS, *foot], notice=(notices := []).append)
    assert table.columns["age"].values("number").tolist() == list(range(30, 42))
    assert "left out" in notices[-1]


@pytest.mark.parametrize("label", ["Subtotal,195,367.5,", ",195,367.5,Bern Total"])
def test_subtotals_are_left_out(tmp_path, label):
    total = "Total,426,753,,6" if label[0] == "S" else ",426,753,Grand Total,6"
    assert len(read(tmp_path, [HEADER, *ROWS[:6], f"{label},3", *ROWS[6:], total])) == 12


@pytest.mark.parametrize(
    "last",
    [
        ["P012,,,,"],
        ["P012,44,,,"],
        [",44,70,Bern,1"],
        ["P012,44,70,Total,1"],
        ["P012,44,,Total knee,1"],
        ["P012,44,,Total,1", "P013,45,,Total,0"],
        ["Count,44,,Bern,1"],
        [",44,70,Average,1"],
        ["Maria de la Cruz,33,,,"],
    ],
    ids=lambda last: last[-1],
)
def test_a_last_row_of_data_is_kept(tmp_path, last):
    assert len(read(tmp_path, [HEADER, *ROWS, *last])) == 12 + len(last)


@pytest.mark.parametrize("last", ["Jo,Frankfurt (Oder),,,", "Jo,Bern,2,1000,"])
def test_a_last_row_that_is_odd_by_chance_is_kept(tmp_path, last):
    rows = [*["Al,Bern,0,0,0"] * 10, *["Al,Bern,1,500,1"] * 2, last]
    assert len(read(tmp_path, ["name,city,claims,paid,y", *rows])) == 13


@pytest.mark.parametrize(
    ("first", "rows"),
    [
        *((",years,kg,,", 12), ("Number,Age in years,Weight,Home,Sick?", 12)),
        *(("A,?,n/a,Bern,-", 13), ("A,refused,unknown,Bern,", 13)),
    ],
)
def test_a_first_row_of_descriptions_is_told_from_one_of_gaps(tmp_path, first, rows):
    assert len(read(tmp_path, [HEADER, first, *ROWS])) == rows


def test_lines_that_a_spreadsheet_saved_as_one_cell_are_unwrapped(tmp_path):
    table = read(tmp_path, ['"city,y"', '"""Bern, BE"",1"', '"Basel,0"'])
    assert table.columns["city"].cells.to_list() == ["Bern, BE", "Basel"]


def test_long_lines_and_cells_are_read(tmp_path):
    table = read(tmp_path, ["y,note", "1," + "a" * 200_000, "0,b"])
    assert table.columns["y"].values("number").tolist() == [1, 0]


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("word", ["Größe", "Füße", "Situação", "维生素D", "男"])
def test_accents_in_pairs_are_not_chinese(tmp_path, word, by_row):
    encoding = "cp1252" if max(word) < "\u0100" else "gbk"
    table = read(tmp_path, ["y,word", *["0,a"] * 300, f"1,{word}"], encoding, by_row=by_row)
    assert table.columns["word"].cells[-1] == word


@pytest.mark.parametrize("encoding", [None, "gbk"])
def test_a_line_that_passes_for_utf8_is_read_as_its_header_is(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_bytes("y,性别\n0,男\n1,女\n1,硕士".encode("gbk"))
    table = read_table(path, {"y"}, Reading(encoding=encoding), print, by_row=True)
    assert table.columns["性别"].cells.to_list() == ["男", "女", "硕士"]


def test_a_rare_chinese_name_below_common_ones_is_read(tmp_path):
    names = [*(a + b for a in "王李张刘陈" for b in "伟芳娜敏静"), "王喆"]
    table = read(tmp_path, ["y,name", *(f"1,{name}" for name in names)], "gbk")
    assert table.columns["name"].cells.to_list() == names


def test_utf16_without_a_mark_is_read_once_it_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("y,a\n1,2\n".encode("utf-16-le"))
    assert len(read_table(path, {"y"}, Reading(encoding="utf-16-le"), print)) == 1


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *(("1.234,50 EUR", 1234.5), ("CHF 1'234.50", 1234.5), ("R$ 1.234,50", 1234.5)),
        *(("1234.5元", 1234.5), ("($1,234.50)", -1234.5), ("1.234,50-", -1234.5), ("$ -", 0)),
        *(("#NV", np.nan), ("k.A.", np.nan), ("\\N", np.nan), ('=""007""', 7)),
    ],
)
def test_amounts_as_accounts_write_them(tmp_path, cell, value):
    found = read(tmp_path, ["y;x", "1;2", "1;3", f'1;"{cell}"']).columns["x"].values("number")
    np.testing.assert_array_equal(found, [2, 3, value])


def test_codes_are_not_amounts_and_two_currencies_are_told(tmp_path):
    assert read(tmp_path, ["y,x", "1,CAD1", "0,#3", "1,0-"]).columns["x"].numbers is None
    read(tmp_path, ["y,x", "1,5 USD", "0,7 EUR"], notice=(notices := []).append)
    assert "'EUR', 'USD'" in notices[0]


@pytest.mark.parametrize(
    "cell",
    [
        *("31MAR2024:00:00:00", "31-MAR-24 12.00.00.000000 AM", "31. 03. 2024", "2024. 03. 31."),
        *("31. März 2024", "31 mars 2024", "31 de marzo de 2024", "2024-Mar-31", "Mar-31-2024"),
        *("2024-03-31 00:00:00 +0000 UTC", "45382"),
    ],
)
def test_dates_of_other_programs_and_lands(tmp_path, cell):
    found = read(tmp_path, ["y;x", f"1;{cell}"]).columns["x"].values("date")
    assert found == [(date(2024, 3, 31) - date(1970, 1, 1)).days]


def test_days_that_may_count_from_another_year_are_refused(tmp_path):
    with pytest.raises(UserError, match="'19813' is not a date"):
        read(tmp_path, ["y,x", "1,19813"]).columns["x"].values("date")


def test_answers_are_merged_unless_one_could_be_another_code():
    for lone in "N", "FALSE":
        assert rules.without_synonyms(Data(), {lone: 37, "no": 9, "yes": 9}) == ["no", "yes"]
    assert rules.without_synonyms(Data(), {"Y": 5, "N": 5, "no": 9, "Yes": 9}) == ["no", "Yes"]
    for texts in ["0", "1", "N"], ["yes", "no", "maybe"], ["T", "N"], ["Y", "N", "T"]:
        assert rules.without_synonyms(Data(), dict.fromkeys(texts, 9)) == texts


def patients(site):
    rng = np.random.default_rng(site)
    return [
        (
            date(2023, 1, 1) + timedelta(int(rng.integers(600))),
            round(rng.uniform(900, 9e4), 2),
            str(rng.choice(["Größe", "klein"])),
            int(rng.integers(2)),
            int(rng.integers(2)),
        )
        for _ in range(60)
    ]


def as_text(rows, separator=",", day="%Y-%m-%d", money=str, answers=("no", "yes")):
    lines = [separator.join(["day", "income", "size", "smoker", "y"])]
    for when, income, size, smoker, y in rows:
        cells = [f"{when:{day}}", money(income), size, answers[smoker], answers[y]]
        lines.append(separator.join(cells))
    return "\r\n".join(lines) + "\r\n"


def test_sites_that_differ_in_every_way_give_the_clean_model(tmp_path):
    def euros(amount):
        return f"{amount:,.2f} EUR".translate(str.maketrans(",.", ".,"))

    for folder in (clean := tmp_path / "clean"), (messy := tmp_path / "messy"):
        folder.mkdir()
        for site in range(5):
            (folder / f"{site}.csv").write_bytes(as_text(patients(site)).encode())
    german = as_text(patients(0), ";", "%d.%m.%Y", euros, ("FALSCH", "WAHR"))
    (messy / "0.csv").write_bytes(f"Bericht\r\n\r\n{german}\r\nQuelle: KIS".encode("cp1252"))
    american = as_text(patients(1), "\t", "%m/%d/%Y", "${:,.2f}".format, "NY")
    (messy / "1.csv").write_bytes(f"{american}\r\n(60 rows affected)".encode("utf-16"))
    with xlsxwriter.Workbook(messy / "2.csv", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Notes").write("A1", "Read me")
        (sheet := book.add_worksheet("Data")).merge_range("A1:E1", "Ward report")
        rows = [(*row[:3], bool(row[3]), bool(row[4])) for row in patients(2)]
        for place, row in enumerate([("Day", "Income", "Size", "Smoker", "Y"), *rows], 2):
            sheet.write_row(place, 0, row)
        sheet.write_row(64, 0, ["Total", sum(row[1] for row in rows)])
    ours, theirs = (
        covey.simulate(covey.Job(data=covey.Data(files=folder / "*", target="y")), out=f"{folder}-")
        for folder in (messy, clean)
    )
    assert ours.schema == theirs.schema
    for site in range(3):
        found, expected = (covey.predict(f"{f}-", f / f"{site}.csv") for f in (messy, clean))
        assert found.equals(expected)


def test_dates_that_a_site_leaves_open_or_saves_as_numbers_need_one_setting(tmp_path):
    early = [row for site in range(3) for row in patients(site) if row[0].day <= 12]
    for site, day in enumerate(["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y"]):
        (tmp_path / f"{site}.csv").write_bytes(as_text(early, day=day).encode())

    def check(**data):
        data = covey.Data(files=tmp_path / "*.csv", target="y", holdout=0, **data)
        return covey.check(covey.Job(data=data)).schema.features[0]

    with pytest.raises(UserError, match=r"2\.csv.*day_first"):
        check()
    with pytest.raises(UserError, match=r"1\.csv.*'day' = .date"):
        check(day_first=True)
    mean = np.mean([(row[0] - date(1970, 1, 1)).days for row in early])
    assert check(day_first=True, columns={"day": "date"}).mean == pytest.approx(mean, abs=1e-6)


def test_a_validation_file_may_have_anything_in_an_ignored_column(tmp_path):
    (path := tmp_path / "own.csv").write_text("x,note,y\n1,2,0\n2,3,1\n3,see chart,1\n")
    data = Data(target="y", ignore=("note", "elsewhere"))
    assert list(load_site(data, "", path, 0, pytest.fail).table.columns) == ["x", "y"]


def test_a_stopped_run_keeps_the_schema_that_it_started_with(tmp_path, monkeypatch):
    class Stopping(covey.Watcher):
        def round(self, line, most):
            raise KeyboardInterrupt

    for site, answers in enumerate([("no", "yes"), ("no", "yes"), "NY"]):
        text = as_text(patients(site), answers=answers)
        (tmp_path / f"{site}.csv").write_bytes(text.encode())
    job = covey.Job(data=covey.Data(files=tmp_path / "*.csv", target="income"))
    monkeypatch.setattr(rules, "without_synonyms", lambda data, counts: list(counts))
    with pytest.raises(KeyboardInterrupt):
        covey.simulate(job, out=tmp_path / "run", watcher=Stopping())
    monkeypatch.undo()
    assert "smoker=N" in covey.simulate(job, out=tmp_path / "run").schema.inputs


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'x = "sites\*.csv"', "single quotes"),
        ("x = “disease”", "“disease”.*straight quotes"),
        ("x =\xa0true", r"x =\\xa0true"),
    ],
)
def test_what_toml_forbids_is_refused_with_its_cause(tmp_path, line, cause):
    (path := tmp_path / "job.toml").write_bytes(f"{line}\r\n".encode("utf-8-sig"))
    with pytest.raises(UserError, match=cause):
        read_toml(path)


def test_a_backslash_that_toml_took_for_an_escape_is_named(tmp_path):
    with pytest.raises(UserError, match="single quotes"):
        find_files(Data(files="sites\north.csv"), tmp_path)


def test_a_path_from_windows_finds_its_files(tmp_path):
    (tmp_path / "sites").mkdir()
    pl.DataFrame({"y": [1]}).write_csv(file := tmp_path / "sites" / "a.csv")
    assert find_files(Data(files=r"sites\*.csv"), tmp_path) == [file]
