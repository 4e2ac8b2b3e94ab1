import decimal
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.durations import (
    LONGEST,
    Rate,
    format_duration,
    parse_duration,
    parse_positive_duration,
    parse_rate,
    parse_size,
)

WORDS = [*"0159.,/- \t", "10", "1e9", "s", "ms", "M", "Min", "h", "d", "w", " and ", " per ", "GiB"]
nearly_right = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
anything = nearly_right | st.text() | st.floats() | st.integers() | st.timedeltas() | st.binary()


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "500ms": 0.5,
        "5s": 5,
        "5 s": 5,
        "1.1h": 3960,
        "5m": 300,
        "5min": 300,
        "5 Minutes": 300,
        "1h30min": 5400,
        "25d": 25 * 86_400,
        "2w": 14 * 86_400,
        " 1 hour,  30 mins and .5 SEC\n": 5400.5,
        "0s": 0,
    }.items(),
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("number", [30, 30.5, "30", " 30 "])
def test_bare_number_is_refused_with_both_spellings(number):
    with pytest.raises(InvalidValue, match=r'Write "30(\.5)?s" for seconds or "30(\.5)?ms"'):
        parse_duration(number)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("", "not a duration"),
        ("1h30", "not a duration"),
        ("1,5h", "not a duration"),
        ("-5s", "not a duration"),
        (True, "not a duration"),
        (None, "not a duration"),
        ("2 months", 'unknown unit "months"'),
        (timedelta(seconds=-1), "negative"),
        (timedelta.max, "100 years"),
        ("9" * 90 + "w", "100 years"),
    ],
)
def test_refusal_of_a_duration_names_the_cause(value, cause):
    with pytest.raises(InvalidValue, match=cause):
        parse_duration(value)


def test_zero_is_refused_where_it_would_mean_nothing():
    with pytest.raises(InvalidValue, match="longer than zero"):
        parse_positive_duration("0.0001ms")


def test_decimal_context_of_the_site_changes_no_value():
    with decimal.localcontext(prec=2, traps=[decimal.Inexact]):
        assert parse_duration("1234s") == timedelta(seconds=1234)
        assert parse_size("123MB") == 123_000_000


@given(st.timedeltas(timedelta(0), LONGEST))
def test_formatted_duration_reads_back_equal(duration):
    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize(
    ("text", "count", "seconds"),
    [("10/s", 10, 1), ("500/15min", 500, 900), (" 3 / Hour", 3, 3600), ("1 per 2 days", 1, 172800)],
)
def test_rates_are_read_as_people_write_them(text, count, seconds):
    assert parse_rate(text) == Rate(count, timedelta(seconds=seconds))


@pytest.mark.parametrize("value", [10, "10", "0/s", "1.5/s", "10/", "10/5", "10/0s", "10/year"])
def test_impossible_rate_is_refused(value):
    with pytest.raises(InvalidValue):
        parse_rate(value)


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 500_000_000), ("1.5 gib", 3 * 2**29), ("512Mi", 2**29), ("2G", 2**31), ("7B", 7)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("value", [500, "500", "0MB", "-1MB", "5 parsecs", "1GB 5MB"])
def test_impossible_size_is_refused_with_an_example(value):
    with pytest.raises(InvalidValue, match=r'Write .*"500MB"'):
        parse_size(value)


@pytest.mark.parametrize(
    ("parse", "kind"), [(parse_duration, timedelta), (parse_rate, Rate), (parse_size, int)]
)
@given(value=anything)
def test_any_input_gives_a_value_or_our_own_short_error(parse, kind, value):
    try:
        assert isinstance(parse(value), kind)
    except InvalidValue as error:
        assert str(error).isprintable()
        assert len(str(error)) < 1000
