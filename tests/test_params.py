import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from uuid import UUID

import pytest
from django.db import transaction
from django.http import QueryDict
from django.utils.functional import SimpleLazyObject
from hypothesis import example, given
from hypothesis import strategies as st

from task_coordinator import schedule, schedule_many
from task_coordinator.exceptions import InvalidParams
from task_coordinator.models import Job
from task_coordinator.values.payloads import encode_params
from tests.testapp.models import Note

pytestmark = pytest.mark.django_db


def trees(leaves, keys):
    values = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=10
    )
    return st.dictionaries(keys, values, max_size=4)


def nested(depth):
    return reduce(lambda inner, _: {"a": inner}, range(depth - 1), {})


text = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
finite = st.floats(allow_nan=False, allow_infinity=False)
plain = st.none() | st.booleans() | st.integers() | finite | text
any_text = st.text(st.characters(exclude_categories=()))


@given(trees(plain, text))
@example({"avogadro": 6.022e23, "tiny": 5e-324, "most": 1.7976931348623157e308, "big": 10**400})
@example({"%s %(now)s $1 '; --": "\\N\t\r\n\\.\n\\u0000 \U0001f600", "": ""})
@example(nested(100))
def test_params_come_back_equal_by_every_way_in(params):
    jobs = [
        schedule("echo", params),
        schedule("echo", params, serial_key="key"),
        *schedule_many("echo", [params, params]),
        *schedule_many("echo", [params], dedupe_key="key"),
    ]
    stored = Job.objects.filter(id__in=[job.pk for job in jobs])
    assert [job.params for job in (*jobs, *stored)] == [params] * 10


@given(trees(plain | any_text | st.floats() | st.binary() | st.sets(plain), any_text | plain))
def test_any_params_are_encoded_exactly_or_refused_with_our_own_error(params):
    try:
        encoded = encode_params(params, 200)
    except InvalidParams as error:
        assert str(error).startswith("params")
        assert str(error).isprintable()
    else:
        assert json.loads(encoded) == params
        assert len(encoded.encode()) <= 200


def test_tuples_arrive_as_lists_and_other_values_as_exact_strings(site):
    moment = datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)
    values = (UUID(int=1), Decimal("1.10"), date(2030, 1, 2), time(3, 4, 5, 6), moment)
    job = schedule("echo", {"values": values, "float": 6.022e23})
    site.burst("--processes", "1")
    assert job.wait("0s").result == {
        "float": 6.022e23,
        "values": [
            "00000000-0000-0000-0000-000000000001",
            "1.10",
            "2030-01-02",
            "03:04:05.000006",
            "2030-01-02T03:04:05.678901+00:00",
        ],
    }


REFUSED = {
    'params["note"] is a model instance (Note). Pass its primary key.': {"note": Note(pk=1)},
    'params["a"][1] is a set': {"a": [0, {1}]},
    'params["a"] is NaN': {"a": float("nan")},
    'params["a"] is infinite': {"a": float("-inf")},
    'params["a"]["b"] contains a NUL': {"a": {"b": "x\0"}},
    'params["\\x00"] contains a NUL': {"\0": 1},
    'params["a"] contains a lone surrogate': {"a": "\ud800"},
    'params["a"] has the key 1, which is not a string': {"a": {1: 2}},
    'params["a"] is a bytes': {"a": b"x"},
    'params["a"] is a timedelta': {"a": timedelta(1)},
    'params["a"] is a QuerySet': {"a": Note.objects.all()},
    'params["a"] is an integer too long': {"a": 10**5000},
    "params is a QueryDict, which would lose values": QueryDict("a=1&a=2"),
    "nested more than 100 levels": nested(101),
    "larger than MAX_PAYLOAD_BYTES": {"a": "é" * 2**19},
    "params must be a dict": [1],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_params_send_no_sql_and_leave_the_transaction_usable(
    message, django_assert_num_queries
):
    with transaction.atomic():
        with django_assert_num_queries(0):
            with pytest.raises(InvalidParams) as single:
                schedule("echo", REFUSED[message])
            with pytest.raises(InvalidParams, match=r"^Item 1: ") as many:
                schedule_many("echo", [{}, REFUSED[message]])
        job = schedule("echo")
    assert message in str(single.value)
    assert message in str(many.value)
    assert list(Job.objects.all()) == [job]


def test_size_limit_is_exact_and_counts_bytes(settings):
    settings.TASK_COORDINATOR = {"MAX_PAYLOAD_BYTES": len('{"a":"éé"}'.encode())}
    schedule("echo", {"a": "éé"})
    with pytest.raises(InvalidParams, match="12 bytes"):
        schedule("echo", {"a": "ééx"})


def test_change_to_params_after_the_call_changes_no_job():
    params = {"ids": [1]}
    job = schedule("echo", params)
    params["ids"].append(2)
    assert job.params == Job.objects.get().params == {"ids": [1]}


@pytest.mark.parametrize("value", ["text", 7, 1.5])
def test_lazy_object_is_refused_by_its_place(db, value):
    with pytest.raises(InvalidParams, match=r'params\["a"\]\[0\] is a lazy object'):
        schedule("echo", {"a": [SimpleLazyObject(lambda: value)]})


def test_lazy_text_is_a_key_like_any_other(db):
    lazy = schedule("echo", idempotency_key=SimpleLazyObject(lambda: "k"))
    assert schedule("echo", idempotency_key="k") == lazy
