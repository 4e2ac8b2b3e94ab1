"""Remembers the places of runs that nobody could stop, for whatever starts there next."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from django.db import Error

from task_coordinator.db import database
from task_coordinator.models import Overrun
from task_coordinator.store.attempts.claims import Claim

_FIND = "SELECT place FROM task_coordinator_overrun WHERE place = ANY(:places::text[])"


def remember(using: str, abandoned: Sequence[Claim], now: datetime) -> None:
    places = sorted({place for claim in abandoned for place in _places(claim)})
    rows = [Overrun(place=place, created_at=now) for place in places]
    Overrun.objects.using(using).bulk_create(rows, ignore_conflicts=True)


def detect(using: str, claims: Sequence[Claim]) -> None:
    """Sets `overruns` on the first claim in each such place."""
    successors = {place: claim for claim in reversed(claims) for place in _places(claim)}
    for (place,) in database(using).run(_FIND, places=[*successors]):
        successors[place].overruns = True


def forget(claim: Claim) -> None:
    """To be called once the warning has been sent, and no sooner: a claim may never start."""
    rows = Overrun.objects.using(claim.job.database)
    with suppress(Error):  # A second warning is harmless.
        rows.filter(place__in=_places(claim), created_at__lte=claim.job.started_at).delete()


def _places(claim: Claim) -> list[str]:
    return [f"job {claim.id}", *(exclusion.place for exclusion in claim.exclusions)]
