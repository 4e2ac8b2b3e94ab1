from __future__ import annotations

import json
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.query_utils import DeferredAttribute

from task_coordinator.db import of_connection
from task_coordinator.exceptions import InvalidValue
from task_coordinator.values import instants
from task_coordinator.values.durations import parse_duration
from task_coordinator.values.payloads import Encoded, PayloadEncoder

_decode = json.JSONDecoder().raw_decode


class InstantField(models.DateTimeField):
    """Stored in UTC even without USE_TZ, where local time repeats an hour each year."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        if not prepared:
            value = self.get_prep_value(value)
        if not isinstance(value, datetime):
            return value
        return of_connection(connection).instant_to_store(instants.aware(value))

    def from_db_value(
        self, value: datetime | None, expression: Any, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        return value and of_connection(connection).instant_as_read(value)


class DurationField(models.DurationField):
    """Reads text as the settings do, and also as Django's serializers write it."""

    def to_python(self, value: Any) -> timedelta | None:
        if value is None or (isinstance(value, str) and ":" in value):
            return super().to_python(value)  # type: ignore[no-any-return]
        try:
            return parse_duration(value)
        except InvalidValue as error:
            raise ValidationError(str(error), code="invalid") from None

    def get_prep_value(self, value: Any) -> Any:
        return self.to_python(value) if isinstance(value, str) else value

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        return super().get_db_prep_value(self.get_prep_value(value), connection, prepared)


class _DecodedOnDemand(DeferredAttribute):
    def __get__(self, instance: Any, cls: Any = None) -> Any:
        if instance is None:
            return self
        values, name = instance.__dict__, self.field.attname
        value = values[name] if name in values else super().__get__(instance, cls)
        if type(value) is Encoded:
            value = values[name] = _decode(value)[0]
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.field.attname] = value


class PayloadField(models.JSONField):
    """JSON that comes back equal. Text from the store is decoded when it is first read."""

    descriptor_class = _DecodedOnDemand

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "encoder": PayloadEncoder})
