"""`--by COLUMN:PERIOD`, with dates as people's files hold them."""

import datetime

import pandas as pd
import pytest

import stancelab
from stancelab import StanceError
from tests.study.study_helpers import make_posts, to_coded_rows

GERMAN_MONTHS = ["Januar", "Februar", "März"]
FRENCH_MONTHS = ["janv.", "févr.", "mars"]
RUSSIAN_MONTHS = ["января", "февраля", "марта"]


def count_posts_by_period(model, cells, period="month", **options):
    posts = [{**row, "date": cell} for row, cell in zip(make_posts(), cells, strict=False)]
    rows = stancelab.estimate(model, posts, to_coded_rows(posts), by=f"date:{period}", **options)
    return {row["date"]: row["posts"] for row in rows}


@pytest.mark.parametrize(
    "format_day",
    [
        lambda day: f"{day}T23:59:59.000+09:00",
        lambda day: f"{day:%Y/%m/%d} 10:00 Europe/Berlin",
        lambda day: f"{day:%d/%m/%Y %H:%M}",
        lambda day: f"{day:%d/%m/%Y} 3 PM",
        lambda day: f"{day:%d/%m/%Y} 10:00 CET",
        lambda day: f"{day:%a %d/%m/%Y}",
        lambda day: f"{day:%d.%m.%y}, 10.30 Uhr",
        lambda day: f"{day.month}/{day.day}/{day:%y} 1:05 PM",
        lambda day: f"{day:%a %b %d} 20:19:24 +0000 {day.year}",
        lambda day: f"{day:%a %b %d %Y} 10:00:00 GMT+0100 (Central European Standard Time)",
        lambda day: f"{day:%B %d, %Y} at 9:05 p.m. EST",
        lambda day: f"1:05 PM · {day:%b %d, %Y}",
        lambda day: f"{day:%d-%b-%y}",
        lambda day: f"{day:%d%b%Y} 10:00:00".lower(),
        lambda day: f"Samstag {day.day}. {GERMAN_MONTHS[day.month - 1]} {day.year}",
        lambda day: f"{day.day} {FRENCH_MONTHS[day.month - 1]} {day.year} à 10h30",
        lambda day: f"{day.day} {RUSSIAN_MONTHS[day.month - 1]} {day.year} г.",
        lambda day: f"{day.year}年{day.month}月{day.day}日 10:30",
        lambda day: f"{day:%Y%m%d}",
        lambda day: f"{day:%Y%m%d}1030",
        lambda day: int(f"{day:%Y%m%d}103059"),
        lambda day: f"{day:%Y%m%d}T103059Z",
        lambda day: f"{day:%d%m%Y}",
        lambda day: f"{day:%Y%m}",
        lambda day: f"{day.year}m{day.month}",
        lambda day: f"{day:%m/%Y}",
        lambda day: (day - datetime.date(1970, 1, 1)).days * 86_400_000,
        lambda day: (day - datetime.date(1899, 12, 30)).days + 0.5,
        pd.Timestamp,
    ],
)
def test_dates_are_parsed_in_common_formats(constant_model, format_day):
    cells = [format_day(row["date"]) for row in make_posts(90)]
    assert count_posts_by_period(constant_model, cells) == {"2024-01": 31, "2024-02": 29, "2024-03": 30}


@pytest.mark.parametrize(
    ("cells", "period", "order", "expected"),
    [
        (["03/04/2024", "", "NA"], "month", "dmy", ["2024-04", "(none)"]),
        (["03/04/2024"], "month", "mdy", ["2024-03"]),
        (["03.04.2024"], "month", None, ["2024-04"]),
        (["25-03-01", "25-03-28"], "month", "ymd", ["2025-03"]),
        (["250301", "250328"], "month", "ymd", ["2025-03"]),
        (["2024-04-03"], "month", "dmy", ["2024-04"]),
        (["2024-12-30", "2024-01-07"], "week", None, ["2024-W01", "2025-W01"]),
        (["2024q4", "2024-02-01"], "quarter", None, ["2024-Q1", "2024-Q4"]),
        (["2023", "2024-05"], "year", None, ["2023", "2024"]),
    ],
)
def test_dates_are_grouped_by_period_in_the_given_order(constant_model, cells, period, order, expected):
    assert list(count_posts_by_period(constant_model, cells, period, dates=order)) == expected


@pytest.mark.parametrize(
    ("cells", "order", "message"),
    [
        (["03/04/2024"], None, "is ambiguous"),
        (["03/01/2025", "03/20/2025"], "dmy", "line 2: '03/20/2025' is no date with --dates dmy"),
        (["25-03-01", "25-03-28"], None, "--dates ymd"),
        (["25-03-01", "25-03-28"], "dmy", "--dates ymd"),
        (["13/1/2024", "1/13/2024"], None, "has both"),
        (["13/01/2024", datetime.date(2024, 12, 1)], "dmy", "has both"),
        (["2024-01-01", "2024-02-30"], None, "line 2: '2024-02-30' is no date"),
        (["2024"], None, "no date whose month"),
        (["3 days ago"], None, "no date"),
        ([23742], None, "no date"),
        (["2024-01-01"], "ydm", "dates must be one of"),
    ],
)
def test_dates_are_rejected_if_ambiguous_or_invalid(constant_model, cells, order, message):
    with pytest.raises(StanceError, match=message):
        count_posts_by_period(constant_model, cells, dates=order)


def test_date_range_is_logged(cli, estimate_argv):
    assert "dates from 2024-01-01 to 2024-03-30" in cli(*estimate_argv, "--by", "date:month").err
