from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_coordinator.exceptions import InvalidValue
from task_coordinator.values.recurrence import EPOCH, Cron, Interval, latest_tick, parse_cron

DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)
# Changes at 01:00, at 02:00, at midnight, up to midnight, of 30 minutes, and of two hours.
ZONES = [
    *("Europe/London", "Europe/Berlin", "America/New_York", "America/Santiago", "America/Havana"),
    *("America/Nuuk", "Australia/Lord_Howe", "Antarctica/Troll"),
]

instants = st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC))
intervals = st.builds(
    Interval,
    st.timedeltas(timedelta(milliseconds=100), 400 * DAY),
    st.timedeltas(timedelta(0), 400 * DAY),
)


def cron(text, zone="UTC"):
    return Cron(parse_cron(text), ZoneInfo(zone))


def ticks(rule, after, until):
    found = []
    while (tick := rule.next_after(after)) <= until:
        assert tick > after
        found.append(after := tick)
    return found


@cache
def changes(zone):
    """Noon in UTC before each clock change of 2025."""
    days = [datetime(2025, 1, 1, 12, tzinfo=UTC) + n * DAY for n in range(365)]
    offsets = {day: day.astimezone(ZoneInfo(zone)).utcoffset() for day in days}
    spring, autumn = (day for day, then in pairwise(days) if offsets[day] != offsets[then])
    return spring, autumn


@given(intervals, instants)
def test_interval_ticks_on_the_first_point_of_its_grid_that_is_strictly_later(rule, instant):
    tick = rule.next_after(instant)
    assert (tick - EPOCH - rule.offset) % rule.length == timedelta(0)
    assert instant < tick <= instant + rule.length
    assert rule.next_after(tick) == tick + rule.length


@given(intervals, instants, st.timedeltas(timedelta(0), 4000 * DAY))
def test_latest_tick_of_an_interval_is_the_last_that_has_come(rule, instant, downtime):
    first = rule.next_after(instant)
    now = first + downtime
    assert latest_tick(rule, first, now) == rule.next_after(now) - rule.length


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("time", ["00:00", "00:30", "01:30", "02:00", "02:30", "03:00", "23:30"])
def test_daily_time_runs_once_on_each_local_day_across_both_clock_changes(zone, time):
    hour, minute = time.split(":")
    rule = cron(f"{minute} {hour} * * *", zone)
    for change in changes(zone):
        local = [t.astimezone(rule.zone) for t in ticks(rule, change - 3 * DAY, change + 4 * DAY)]
        assert len(local) >= 6
        assert {b.date() - a.date() for a, b in pairwise(local)} == {DAY}
        assert sum(f"{tick:%H:%M}" != time for tick in local) <= 1


def test_time_that_is_left_out_runs_at_the_change_and_a_repeated_one_runs_the_first_time():
    rule = cron("30 2 * * *", "Europe/Berlin")
    spring, autumn = (
        rule.next_after(day).astimezone(rule.zone) for day in changes("Europe/Berlin")
    )
    assert spring.isoformat() == "2025-03-30T03:00:00+02:00"
    assert autumn.isoformat() == "2025-10-26T02:30:00+02:00"


@pytest.mark.parametrize("zone", ZONES)
def test_line_for_every_hour_keeps_its_pace_across_both_clock_changes(zone):
    for change in changes(zone):
        found = ticks(cron("*/15 * * * *", zone), change, change + DAY)
        assert found == [change + n * 15 * MINUTE for n in range(1, 97)]


def test_no_tick_is_missed_after_a_change_of_half_an_hour():
    rule = cron("*/20 5 * * *", "Australia/Lord_Howe")
    for change in changes("Australia/Lord_Howe"):
        local = [tick.astimezone(rule.zone) for tick in ticks(rule, change, change + DAY)]
        assert [f"{tick:%H:%M}" for tick in local] == ["05:00", "05:20", "05:40"]


@given(
    st.sampled_from(ZONES),
    st.sampled_from([0, 1]),
    st.sampled_from(["0", "30", "*/20", "15,45"]),
    st.sampled_from(["*", "0", "1", "2", "23", "*/2", "1-3"]),
)
def test_cron_has_one_grid_from_wherever_it_is_looked_at(zone, season, minute, hour):
    rule, start = cron(f"{minute} {hour} * * *", zone), changes(zone)[season]
    grid = ticks(rule, start - 2 * DAY, start + 3 * DAY)
    for instant in (start + n * 19.99 * MINUTE for n in range(72)):
        assert rule.next_after(instant) == min(tick for tick in grid if tick > instant)
    now = start + DAY
    assert latest_tick(rule, grid[0], now) == max(tick for tick in grid if tick <= now)


@pytest.mark.parametrize(
    ("text", "days"),
    {
        "0 9 * * mon-fri": "Mon Tue Wed Thu Fri",
        " 0\t9  *  *  MON - Fri\n": "Mon Tue Wed Thu Fri",
        "0 9 * * sat-sun": "Sat Sun",
        "0 9 * * 6-7": "Sat Sun",
        "0 9 * * fri-mon": "Mon Fri Sat Sun",
        "0 9 * * 0": "Sun",
        "0 9 * * 7": "Sun",
        "0 9 * * 7-2": "Mon Tue Sun",
        "0 9 * * 0-7": "Mon Tue Wed Thu Fri Sat Sun",
        "0 9 * * 1-7/2": "Mon Wed Fri Sun",
        "00 09 * January Monday, thurs": "Mon Thu",
        "0 9 2 * fri": "Tue Fri",
        "0 9 * * mon#1": "Mon",
        "@Daily": "Mon Tue Wed Thu Fri Sat Sun",
        " @weekly ": "Sun",
    }.items(),
)
def test_cron_is_read_as_people_write_it(text, days):
    sunday_night = datetime(2023, 12, 31, 23, tzinfo=UTC)
    week = ticks(cron(text), sunday_night, sunday_night + 7 * DAY)
    assert " ".join(f"{tick:%a}" for tick in week) == days


def test_leap_day_is_waited_for():
    assert cron("0 0 29 feb *").next_after(datetime(2097, 1, 1, tzinfo=UTC)).year == 2104


@pytest.mark.parametrize(
    ("text", "cause"),
    {
        "0 0 31 2 *": "impossible day of month",
        "0 0 31 apr,jun *": "impossible day of month",
        "60 * * * *": "impossible minute. Use 0-59",
        "0 22-2 * * *": "write a range from low to high",
        "0 0 * 13 *": "impossible month",
        "0 0 * * monkey": "impossible day of week",
        "*/0 * * * *": "impossible minute",
        "*/90 * * * *": "step of more than 60. Use an interval",
        "0 */36 * * *": "step of more than 24",
        "0 0 */30 2 mon#3": "never comes",
        "* * * * * *": "needs five fields",
        "": "needs five fields",
        "@dayly": 'Did you mean "@daily"',
        "@reboot": "unknown shorthand",
        5: "not a cron line",
    }.items(),
)
def test_impossible_cron_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidValue, match=cause):
        parse_cron(text)


terms = ["*", "*", "*", "1", "7", "29", "1-5", "*/2", "5/3", "L", "lw", "5L", "1#2", "sat-sun/2"]
fields = st.lists(st.sampled_from(terms), min_size=1, max_size=2).map(",".join)
noise = st.text("*/,-#017Llw²٣ ", min_size=1, max_size=4)
plain = st.sampled_from(["*", "1", "1-5,7", "*/2"])
lines = st.tuples(plain, plain, fields | noise, plain, fields | noise).map(" ".join)


@given(lines | st.text(), instants)
def test_any_text_gives_a_rule_that_ticks_and_explains_itself_or_our_own_error(text, instant):
    try:
        rule = cron(text, "Europe/Berlin")
    except InvalidValue as error:
        assert str(error).isprintable()
    else:
        assert rule.next_after(instant) > instant
        assert str(rule).endswith("(Europe/Berlin)")
