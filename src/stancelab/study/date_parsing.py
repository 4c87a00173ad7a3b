"""Parses a column of dates with one order of day, month and year, and one language, and names their periods."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from stancelab.errors import StanceError
from stancelab.tables.table import FormattedCell, get_cell_text

PERIOD_FORMATTERS: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{}-W{:02}".format(*day.isocalendar()),
    "month": lambda day: f"{day.year}-{day.month:02}",
    "quarter": lambda day: f"{day.year}-Q{(day.month + 2) // 3}",
    "year": lambda day: str(day.year),
}
DATE_ORDERS = ("dmy", "mdy", "ymd")
# The periods that a date of each precision lies within.
_PERIODS_BY_PRECISION = {
    "day": set(PERIOD_FORMATTERS),
    "week": {"week", "year"},
    "month": {"month", "quarter", "year"},
    "quarter": {"quarter", "year"},
    "year": {"year"},
}

_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?![\d-])")
_AM_PM_PATTERN = r"\s?(?i:[ap]\.?\s?m\b\.?)"
_TIME_OF_DAY_PATTERN = re.compile(
    rf"""(?:(?<=\d)T|\b(?:at|um|à|a\ las)\s|[上下]午\s?|(?<![\d/.]))
    (?:\d\d?[:h时]\d\d(?:[:分]\d\d(?:[.,]\d+)?)?[分秒]?(?:{_AM_PM_PATTERN})?|\d\d?(?:\.\d\d)?(?:{_AM_PM_PATTERN}|(?=\sUhr)))
    (?:\sUhr)?(?:\s?[A-Z][a-z]+/[\w/-]+|\s?[A-Z]{{1,5}}\b)?(?:\s?[+-]\d\d?(?::?\d\d)?)?(?:\s?[(\[][^)\]]*[)\]])?""",
    re.VERBOSE,
)
_NUMBER_PATTERN = re.compile(r"(\d+)(?:[.,]\d+)?")
# Eight digits of a date, followed by a time.
_COMPACT_TIMESTAMP_PATTERN = re.compile(
    r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)[T_ -]?[0-2]\d(?:\d\d){0,2}(?:\.\d+)?Z?"
)
# Three numbers, perhaps with a weekday.
_NUMERIC_DATE_PATTERN = re.compile(r"\D*(\d{1,4}) ?([/.年년-]) ?(\d\d?) ?[/.月월-] ?(\d{1,4})\D*")
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", ".")
_EXCEL_EPOCH = date(1899, 12, 30)
_UNIX_EPOCH = date(1970, 1, 1)
# 1980-01-01. R's and Stata's day numbers of today's dates are smaller.
_MIN_EXCEL_SERIAL = 29_221
# By its number of digits, a Unix time is in seconds, milliseconds, microseconds or nanoseconds.
_TICKS_PER_DAY_BY_DIGIT_COUNT = {
    digit_count + 3 * exponent: 86_400 * 1000**exponent for exponent in range(4) for digit_count in (9, 10)
}
# With --dates dmy or mdy, two-digit years may span this long even if they would span less when read as ymd.
_MAX_PLAUSIBLE_SPAN = timedelta(5 * 365)
# Formats that name a period, as Stata and pandas print them. They also take a year of six digits with its month.
_PERIOD_PATTERNS = {
    "year": re.compile(r"(?P<year>\d{4})年?"),
    "quarter": re.compile(r"(?P<year>\d{4})[- ]?[qQ](?P<number>[1-4])"),
    "month": re.compile(r"(?P<year>(?:19|20)\d\d)(?:[-/.mM年]|(?=\d\d$))(?P<number>0?[1-9]|1[0-2])月?"),
    "week": re.compile(r"(?P<year>\d{4})-?[wW](?P<number>\d\d?)"),
}
_MONTH_YEAR_PATTERN = re.compile(r"(0?[1-9]|1[0-2])[-/.](\d{4})")


def strip_time(cell: object) -> str:
    """Return a cell without its time of day and time zone, or "" for no date. No time zone is converted.

    This leaves few distinct values to parse. Unix times and Excel's serial numbers become ISO dates.
    """
    text = get_cell_text(cell.value if isinstance(cell, FormattedCell) else cell).strip()
    if _ISO_DATE_PATTERN.match(text):
        return text[:10]
    if timestamp_match := _COMPACT_TIMESTAMP_PATTERN.fullmatch(text):
        return timestamp_match[1]
    if (number_match := _NUMBER_PATTERN.fullmatch(text)) and len(number_match[1]) > 4:
        digits = number_match[1]
        if len(digits) in _TICKS_PER_DAY_BY_DIGIT_COUNT:
            return str(_UNIX_EPOCH + timedelta(int(digits) // _TICKS_PER_DAY_BY_DIGIT_COUNT[len(digits)]))
        if len(digits) == 5 and int(digits) >= _MIN_EXCEL_SERIAL:
            return str(_EXCEL_EPOCH + timedelta(int(digits)))
        return digits
    if text.casefold() in _MISSING_VALUES:
        return ""
    return _TIME_OF_DAY_PATTERN.sub(" ", text.removesuffix(".0")).strip(" ,:·-") or text


def get_period_start(name: str, period: str) -> date:
    """Return the first day of a period that PERIOD_FORMATTERS named."""
    year, _, remainder = name.partition("-")
    if period == "week":
        return date.fromisocalendar(int(year), int(remainder[1:]), 1)
    if period == "quarter":
        return date(int(year), 3 * int(remainder[1:]) - 2, 1)
    return date.fromisoformat(f"{name}-01-01"[:10])


def _split_numeric_date(value: str, order: str | None) -> tuple[str, ...] | None:
    if match := _NUMERIC_DATE_PATTERN.fullmatch(value):
        return match[1], match[3], match[4]
    if not value.isdecimal() or len(value) not in (6, 8) or (_PERIOD_PATTERNS["month"].fullmatch(value) and not order):
        return None
    if len(value) == 8 and _parse_numeric_date((value[:4], value[4:6], value[6:]), "ymd") and value[:2] in ("19", "20"):
        return value[:4], value[4:6], value[6:]
    return value[:2], value[2:4], value[4:]


def _parse_numeric_date(date_fields: tuple[str, ...], order: str) -> date | None:
    year_directive = "%Y" if len(date_fields[order.index("y")]) == 4 else "%y"
    date_format = " ".join(year_directive if letter == "y" else f"%{letter}" for letter in order)
    with suppress(ValueError):
        return datetime.strptime(" ".join(date_fields), date_format).date()
    return None


def _parse_period(value: str) -> tuple[date, str] | None:
    """Return the first day and the precision of a value such as 2025-03, 2025q1 or 03/2025."""
    if match := _MONTH_YEAR_PATTERN.fullmatch(value):
        value = f"{match[2]}-{match[1]}"
    for period, pattern in _PERIOD_PATTERNS.items():
        if match := pattern.fullmatch(value):
            period_number = int(match.groupdict().get("number", 1))
            suffix_by_period = {
                "year": "",
                "quarter": f"-Q{period_number}",
                "month": f"-{period_number:02}",
                "week": f"-W{period_number}",
            }
            with suppress(ValueError):
                return get_period_start(match["year"] + suffix_by_period[period], period), period
    return None


@dataclass(frozen=True)
class _DateColumn:
    """The distinct values of a column, without their times."""

    first_line_by_value: Mapping[str, int]
    # The file and the column, for messages.
    location: str
    order: str | None

    def create_error(self, value: str, problem: str) -> StanceError:
        """Return an error that names the line on which `value` first occurs."""
        return StanceError(f"{self.location}, line {self.first_line_by_value[value]}: {value[:40]!r} {problem}")

    def create_mixed_format_error(self, first_value: str, second_value: str) -> StanceError:
        """Return an error for two values whose formats contradict each other."""
        return StanceError(
            f"{self.location} has both {first_value!r} (line {self.first_line_by_value[first_value]}) and "
            f"{second_value!r} (line {self.first_line_by_value[second_value]}). Write all its dates in one format. "
            "A spreadsheet may have converted some of them, and swapped their day and month."
        )

    def parse_ambiguous_dates(self, fields_by_value: Mapping[str, tuple[str, ...]]) -> dict[str, date]:
        """Parse numeric dates that do not start with a four-digit year, all in one order."""
        dates_by_order: dict[str, dict[str, date]] = {}
        invalid_value_by_order: dict[str, str] = {}
        for order in DATE_ORDERS:
            parsed_dates = {
                value: _parse_numeric_date(date_fields, order) for value, date_fields in fields_by_value.items()
            }
            if invalid_values := [value for value, day in parsed_dates.items() if day is None]:
                invalid_value_by_order[order] = invalid_values[0]
            else:
                dates_by_order[order] = {value: day for value, day in parsed_dates.items() if day}

        if self.order in invalid_value_by_order:
            advice = f" The column can be read with --dates {next(iter(dates_by_order))}." if dates_by_order else ""
            raise self.create_error(
                invalid_value_by_order[self.order], f"is no date with --dates {self.order}.{advice}"
            )
        order = self.order or self._infer_order(dates_by_order, invalid_value_by_order)
        if order != "ymd" and "ymd" in dates_by_order:
            self._require_plausible_span(dates_by_order[order], dates_by_order["ymd"], order)
        return dates_by_order[order]

    def _infer_order(
        self, dates_by_order: Mapping[str, dict[str, date]], invalid_value_by_order: Mapping[str, str]
    ) -> str:
        valid_orders = [order for order in ("dmy", "mdy") if order in dates_by_order]
        if not valid_orders:
            if "ymd" in dates_by_order:
                return "ymd"
            if invalid_value_by_order["dmy"] == invalid_value_by_order["mdy"]:
                raise self.create_error(invalid_value_by_order["dmy"], "is no date. Write it like 2024-03-25.")
            raise self.create_mixed_format_error(invalid_value_by_order["mdy"], invalid_value_by_order["dmy"])
        for value, day in dates_by_order[valid_orders[0]].items():
            # With dots, the day comes first by convention.
            if day != dates_by_order[valid_orders[-1]][value] and not re.search(r"\d\.", value):
                raise self.create_error(value, "is ambiguous. Give its order with --dates dmy, mdy or ymd.")
        return valid_orders[0]

    def _require_plausible_span(self, dates: Mapping[str, date], ymd_dates: Mapping[str, date], order: str) -> None:
        """Refuse to read 25-03-01 to 25-03-28 as one day in each of 28 years."""
        first_date = min(dates.values())
        last_date = max(dates.values())
        is_longer = last_date - first_date > max(ymd_dates.values()) - min(ymd_dates.values())
        if is_longer and (not self.order or last_date - first_date > _MAX_PLAUSIBLE_SPAN):
            raise self.create_error(
                next(iter(dates)),
                f"seems to start with the year: as {order}, the dates would run from {first_date} to {last_date}. "
                "Add --dates ymd, or write the years with four digits.",
            )

    def parse_month_names(self, values: list[str]) -> dict[str, tuple[date, str]]:
        """Parse dates such as "1. März 2025" in the one language that fits most. Those that fail are left out."""
        from dateparser.date import DateDataParser

        settings = {
            "PARSERS": ["absolute-time"],
            "REQUIRE_PARTS": ["month", "year"],
            "DATE_ORDER": (self.order or "dmy").upper(),
            "PREFER_DAY_OF_MONTH": "first",
        }
        best_dates: dict[str, tuple[date, str]] = {}
        tried_locales: set[str | None] = {None}
        # A month's name can fit several languages, so the first value that fails proposes the next language.
        while failed_value := next((value for value in values if value not in best_dates), None):
            locale = DateDataParser(settings=settings).get_date_data(failed_value).locale
            if locale in tried_locales:
                break
            tried_locales.add(locale)
            parser = DateDataParser(locales=[locale], settings=settings)
            date_data_by_value = {value: parser.get_date_data(value) for value in values}
            dates = {
                value: (date_data.date_obj.date(), date_data.period)
                for value, date_data in date_data_by_value.items()
                if date_data.date_obj
            }
            best_dates = max(best_dates, dates, key=len)
        return best_dates


def parse_dates(
    first_line_by_value: Mapping[str, int], period: str, order: str | None, location: str
) -> dict[str, date]:
    """Parse the distinct values of one column.

    Args:
        first_line_by_value: Each result of `strip_time`, with the line on which it first occurs. "" is skipped.
        period: A key of PERIOD_FORMATTERS. Each value must be precise enough to lie in one such period.
        order: One of DATE_ORDERS, or None to infer it from the whole column.
        location: The file and the column, for messages.

    Raises:
        StanceError: A value is no date, or the column's order is ambiguous or inconsistent.
    """
    column = _DateColumn(first_line_by_value, location, order)
    values = list(filter(None, first_line_by_value))
    parsed_dates: dict[str, tuple[date, str]] = {}
    ambiguous_fields: dict[str, tuple[str, ...]] = {}
    month_name_values = []
    for value in values:
        date_fields = _split_numeric_date(value, order)
        if date_fields and len(date_fields[0]) <= 2:
            ambiguous_fields[value] = date_fields
        elif date_fields and (day := _parse_numeric_date(date_fields, "ymd")):
            parsed_dates[value] = (day, "day")
        elif start_and_precision := _parse_period(value):
            parsed_dates[value] = start_and_precision
        elif re.search(r"\d", value) and re.search(r"[^\W\d]", value):
            month_name_values.append(value)

    if month_name_values:
        parsed_dates |= column.parse_month_names(month_name_values)
    if ambiguous_fields and parsed_dates:
        raise column.create_mixed_format_error(next(iter(ambiguous_fields)), next(iter(parsed_dates)))
    if ambiguous_fields:
        parsed_dates = {value: (day, "day") for value, day in column.parse_ambiguous_dates(ambiguous_fields).items()}
    for value in values:
        if value not in parsed_dates or period not in _PERIODS_BY_PRECISION[parsed_dates[value][1]]:
            raise column.create_error(value, f"is no date whose {period} can be told. Write it like 2024-03-25.")
    return {value: day for value, (day, _) in parsed_dates.items()}
