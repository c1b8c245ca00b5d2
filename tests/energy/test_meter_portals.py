"""Days as rows and as columns, as utilities' portals export them, and files of weather."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pytest
import xlsxwriter

import covey
from covey.core.errors import UserError
from covey.core.sections import Data
from covey.energy.forecast.weather import Weather

DAYS = [date(2024, 1, 13) + timedelta(n) for n in range(5)]
KWH = np.random.default_rng(0).integers(1, 99, (5, 24)) / 100
HOURS = {
    "clock": [f"{h:02}:00" for h in range(24)],
    "ends": [f"{h:02}:00" for h in (*range(1, 24), 0)],
    "am": [f"{h % 12 or 12} {'AM' if h < 12 else 'PM'}" for h in range(24)],
    "spans": [f"{h:02}-{h + 1:02}" for h in range(24)],
    "numbers": list(range(1, 25)),
}


@pytest.fixture
def saved(tmp_path):
    def save(*rows, name="home.csv"):
        (path := tmp_path / name).write_text(
            "\n".join(",".join(map(str, row)) for row in rows), "utf-8"
        )
        return path

    return save


def check(path, kwh=KWH, first="2024-01-13T00:00", **settings):
    readings = covey.meters(path, **settings).readings()
    np.testing.assert_allclose(readings.kwh.ravel(), np.ravel(kwh), atol=1e-9)
    assert str(readings.clock[0]) == first
    return readings.meters


@pytest.mark.parametrize("hours", [*HOURS.values(), [f"{h:02}.00" for h in range(24)]])
def test_a_column_for_each_time_of_day(saved, hours):
    rows = ([day, *kwh, 9] for day, kwh in zip(DAYS, KWH, strict=True))
    check(saved(["Date", *hours, "Total"], *rows), unit="kWh")


@pytest.mark.parametrize("hour", ["{:02}:00", "H{}"])
def test_import_export_and_a_flag_for_each_time_of_day(saved, hour):
    kinds = ("import kWh", "export kWh", "status")
    header = [f"{hour.format(h)} {kind}" for h in range(24) for kind in kinds]
    rows = (
        [day, *(cell for value in kwh for cell in (value + 1, 1, 0))]
        for day, kwh in zip(DAYS, KWH, strict=True)
    )
    check(saved(["Date", *header], *rows))


def test_a_few_long_intervals_a_day(saved):
    rows = ([day, *kwh[:6]] for day, kwh in zip(DAYS, KWH, strict=True))
    check(saved(["Date", *HOURS["clock"][::4]], *rows), KWH[:, :6], unit="kWh")


def test_a_date_in_parts_and_zeros_for_the_hour_that_only_a_long_day_has(saved):
    rows = [[7, 2024, 1, day.day, *kwh, 0] for day, kwh in zip(DAYS, KWH, strict=True)]
    header = ["zone_id", "year", "month", "day", *(f"h{n}" for n in range(1, 26))]
    assert check(saved(header, *rows), unit="kWh") == ("7",)
    with pytest.raises(UserError, match="2024-01-13 and 2024-01-14 both have more than 24 hours"):
        check(saved(header, *([*row[:-1], 1] for row in rows)), unit="kWh")
    rows = ([2024, 1, 13, hour, 0, kwh] for hour, kwh in enumerate(KWH[0]))
    check(saved(["Year", "Month", "Day", "Hour", "Minute", "kWh"], *rows), KWH[0])


@pytest.mark.parametrize(
    ("corner", "hours", "day", "title"),
    [
        ("Time", "clock", "{} (kWh)", []),
        ("Time (kWh)", "ends", "{:%d/%m/%Y}", [["Meter", "A1"], ["Date", "2024-02-01"]]),
        ("", "am", "{:%a %d %b %Y}", [["Unit: kWh"]]),
        ("kWh", "spans", "{:%Y%m%d}", []),
        ("Hour", "numbers", "{:%m/%d/%Y} kWh", [["Account", 12]]),
        ("", "numbers", "{:%d.%m.%Y} kWh", []),
    ],
)
def test_a_column_for_each_date(saved, corner, hours, day, title):
    rows = ([hour, *kwh, 9] for hour, kwh in zip(HOURS[hours], KWH.T, strict=True))
    below = (["Total", *KWH.sum(1), 9], ["Max", *KWH.max(1), 9], ["Made by the portal"])
    check(saved(*title, [corner, *map(day.format, DAYS), "Total"], *rows, *below))


def test_dates_that_a_spreadsheet_left_as_numbers(saved):
    rows = ([hour, *kwh] for hour, kwh in zip(HOURS["clock"], KWH.T, strict=True))
    check(saved(["Time", *range(45304, 45309)], *rows), unit="kWh")
    rows = ([f"{DAYS[0]} {hour}", *kwh] for hour, kwh in zip(HOURS["clock"], KWH.T, strict=True))
    assert check(saved(["Time", *range(45304, 45309)], *rows), unit="kWh")[0] == "45304"


def test_columns_of_dates_hold_several_meters_and_flows(saved):
    header = [f"{day} {flow}" for day in DAYS[:1] for flow in ("import", "export")]
    rows = [
        [meter, hour, kwh + 1, 1]
        for meter, own in zip(("01", "02"), KWH, strict=False)
        for hour, kwh in zip(HOURS["clock"], own, strict=True)
    ]
    assert check(saved(["meter", "time", *header], *rows), KWH[:2], unit="kWh") == ("01", "02")


def test_a_meter_a_row_and_a_column_for_each_interval(saved):
    header = [datetime.combine(DAYS[0], time(hour)) for hour in range(24)]
    names = ("Ada", "Max", "Min Li", "01", "02")
    rows = ([name, "2019-05-01", *kwh] for name, kwh in zip(names, KWH, strict=True))
    path = saved(["CONS_NO", "installed", *header], *rows)
    assert check(path, unit="kWh") == names


def test_the_25th_hour_is_filled_only_under_the_long_day(saved):
    long = [*KWH[1], 0.5]
    rows = ([n + 1, KWH[0][n] if n < 24 else "", long[n]] for n in range(25))
    path = saved(["Hour", "2024-10-26", "2024-10-27"], *rows)
    check(path, [*KWH[0], *long], "2024-10-26T00:00", unit="kWh", timezone="Europe/Berlin")


@pytest.mark.parametrize("across", [False, True])
def test_a_workbook_with_typed_dates_and_times(tmp_path, across):
    with xlsxwriter.Workbook(path := tmp_path / "home.xlsx") as book:
        sheet = book.add_worksheet()
        along, down = (sheet.write_row, sheet.write_column)[:: 1 if across else -1]
        along(0 if across else 1, 1 if across else 0, DAYS, book.add_format({"num_format": 14}))
        hours = [time(hour) for hour in range(24)]
        down(1 if across else 0, 0 if across else 1, hours, book.add_format({"num_format": 20}))
        for n, kwh in enumerate(KWH, 1):
            down(1 if across else n, n if across else 1, kwh)
    check(path, unit="kWh")


@pytest.mark.parametrize(
    ("days", "cell", "message"),
    [
        (["01/02/2024", "02/02/2024", "03/02/2024"], 1, "--day-first"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], 1, "2024-02-30.* is no date"),
        (DAYS[:3], "about 2", "row 2, column '2024-01-15'"),
    ],
)
def test_faults_under_a_date_are_named(saved, days, cell, message):
    path = saved(["Time", *days], *([hour, 1, 1, cell] for hour in HOURS["clock"]))
    with pytest.raises(UserError, match=message):
        covey.meters(path, unit="kWh")


@pytest.mark.parametrize(
    ("name", "cell"),
    [("Ada (K Wh)", "{}"), ("Ada_k_wh", "{}"), ("Ada （kWh）", "{}"), ("Ada", "{} kWh")],
)
def test_spellings_of_a_unit(saved, name, cell):
    rows = (
        [f"{DAYS[0]} {hour}", *map(cell.format, kwh)]
        for hour, kwh in zip(HOURS["clock"], KWH[:2].T, strict=True)
    )
    path = saved(["time", name, name.replace("Ada", "Ben")], *rows)
    assert check(path, KWH[:2]) == ("Ada", "Ben")


def test_a_meter_called_k_is_no_prefix(saved):
    rows = ([f"{DAYS[0]} {hour}", 1000, 1000] for hour in HOURS["clock"])
    assert check(saved(["time", "flat_j_wh", "flat_k_wh"], *rows), [1] * 48) == ("flat_j", "flat_k")


def test_cells_in_different_units_are_refused(saved):
    with pytest.raises(UserError, match=r"row 3.*'900 Wh'"):
        covey.meters(
            saved(["time", "usage"], ["2024-01-13 00:00", "1 kWh"], ["2024-01-13 01:00", "900 Wh"])
        )


def test_nem12_that_a_german_spreadsheet_saved(tmp_path):
    day = ";".join(f"{kwh:.3f}".replace(".", ",") for kwh in KWH[0])
    lines = ["100;NEM12;202401140000;A;B", "200;NMI1234567;E1;1;E1;N1;M;kWh;60;"]
    lines += [f"300;20240113;{day};A;;;2,02401E+13", "900;;;", "Exported today"]
    (path := tmp_path / "nem.csv").write_text("\n".join(lines))
    check(path, KWH[0])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("timestamp,temperature", "{t},{c}"),
        ("Station 12\n\nDatum;Uhrzeit;Temperatur", "{t:%d.%m.%Y};{t:%H:%M};{c:.0f},0"),
        ("Date,Hour,Temp (°F),Sky", "{t:%m/%d/%Y},{t.hour},{f},clear"),
        ("time,temp\n,°F", "{t},{f}"),
        (",Year,Month,Day,Hour,Minute,temp", "{t.hour},2024,1,13,{t.hour},0,{c} °C"),
    ],
)
def test_weather_as_people_save_it(saved, header, row):
    times, degrees = [datetime(2024, 1, 13, hour) for hour in range(24)], np.arange(24.0) - 9
    rows = (row.format(t=t, c=c, f=c * 1.8 + 32) for t, c in zip(times, degrees, strict=True))
    moments, celsius = Weather.read(saved([header], *zip(rows)), ()).table
    assert moments.to_list() == times
    np.testing.assert_allclose(celsius, degrees, atol=1e-9)


def test_weather_follows_the_jobs_order_of_day_and_month(saved):
    path = saved(["timestamp", "temp"], ["01/02/2024 00:00", 1], ["01/02/2024 01:00", 2])
    with pytest.raises(UserError, match="day_first"):
        Weather.read(path, ())
    assert Weather.read(path, (), Data(day_first=True)).table[0, 0] == datetime(2024, 2, 1)
