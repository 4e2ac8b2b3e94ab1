"""The forms for a new job and for a schedule. They read text as the API does."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django import forms
from django.utils.functional import lazy
from django.utils.html import escape
from django.utils.timezone import get_current_timezone_name
from django.utils.translation import gettext_lazy as _

from task_coordinator.admin.params import masked, unmasked
from task_coordinator.config import definitions, options, registry
from task_coordinator.config.conf import conf
from task_coordinator.exceptions import InvalidValue
from task_coordinator.models import IntervalLock
from task_coordinator.values import instants, payloads
from task_coordinator.values.durations import (
    NO_LIMIT,
    format_duration,
    parse_duration,
    parse_positive_duration,
)

_FROM_HANDLER = _("Leave it empty for the handler's own.")
_TIMEOUT_HELP = _("Such as 5min, or “none” for no limit. Leave it empty for the handler's own.")


class Parsed(forms.CharField):
    """Text for one of the app's parsers, whose message it passes on."""

    def __init__(self, parser: Callable[[str], Any] = str, **kwargs: Any) -> None:
        kwargs.setdefault("widget", forms.TextInput({"class": "vTextField"}))
        super().__init__(required=False, **kwargs)
        self._parser = parser

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        return _checked(self._parser, text) if text else None


class Params(Parsed):
    def __init__(self) -> None:
        widget = forms.Textarea(
            {"class": "vLargeTextField tc-code", "rows": 6, "spellcheck": "false"}
        )
        text = _('A JSON object, such as {"order": 42}.')
        super().__init__(_parse_params, label=_("Params"), widget=widget, help_text=text)

    def clean(self, value: Any) -> Any:
        return super().clean(value) or {}


def _checked(parser: Callable[[Any], Any], value: object) -> Any:
    try:
        return parser(value)
    except InvalidValue as error:
        message = str(error)
        raise forms.ValidationError(message[0].upper() + message[1:]) from None


def _parse_params(text: str) -> Any:
    try:
        params = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(_("This is not JSON: %s.") % error) from None
    payloads.encode_params(params, conf().max_payload_bytes)
    return params


def _parse_timeout(text: str) -> timedelta:
    return NO_LIMIT if text.lower() == "none" else parse_positive_duration(text)


def _methods() -> list[tuple[str, str]]:
    return [
        ("", "---------"),
        *((name, name) for name in sorted(registry.entries(), key=str.lower)),
    ]


def _due_at_help() -> str:
    return _("In the time zone %s. With neither, it is due now.") % escape(
        get_current_timezone_name()
    )


def _priority() -> forms.IntegerField:
    return forms.IntegerField(
        label=_("Priority"), required=False, min_value=-100, max_value=100, help_text=_FROM_HANDLER
    )


class JobForm(forms.Form):
    required_css_class = "required"

    method = forms.ChoiceField(label=_("Method"), choices=_methods)
    params = Params()
    delay = Parsed(parse_duration, label=_("Delay"), help_text=_("Such as 10min or 1h30min."))
    run_at = forms.DateTimeField(
        label=_("Or due at"),
        required=False,
        widget=forms.DateTimeInput({"type": "datetime-local"}),
        help_text=lazy(_due_at_help, str)(),
    )
    priority = _priority()
    timeout = Parsed(_parse_timeout, label=_("Timeout"), help_text=_TIMEOUT_HELP)
    expires = Parsed(
        parse_positive_duration,
        label=_("Expires"),
        help_text=_("It is cancelled if it has not started this long after it was due."),
    )
    idempotency_key = Parsed(
        options.parse_key,
        label=_("Idempotency key"),
        help_text=_("Nothing is added if a job of this method has this key."),
    )
    dedupe_key = Parsed(
        options.parse_key,
        label=_("Dedupe key"),
        help_text=_("A job with this key that has not started gets these params instead."),
    )
    serial_key = Parsed(
        options.parse_key,
        label=_("Serial key"),
        help_text=_("Jobs with the same key run one at a time, in order."),
    )

    def clean_run_at(self) -> Any:
        run_at = self.cleaned_data["run_at"]
        if run_at and self.cleaned_data.get("delay") is not None:
            raise forms.ValidationError(_("Give a delay or a time, not both."))
        return run_at and _checked(instants.parse_instant, run_at)

    def clean_dedupe_key(self) -> Any:
        key = self.cleaned_data["dedupe_key"]
        if key and self.cleaned_data.get("idempotency_key"):
            raise forms.ValidationError(_("Give an idempotency key or a dedupe key, not both."))
        return key

    def arguments(self) -> dict[str, Any]:
        """For `schedule`."""
        return _as_arguments(self.cleaned_data)


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    method = forms.ChoiceField(label=_("Method"), choices=_methods)
    params = Params()
    interval = Parsed(parse_duration, label=_("Interval"), help_text=_("Such as 30s or 1h."))
    offset = Parsed(
        parse_duration,
        label=_("Offset"),
        help_text=_("With an interval of 1h, an offset of 10min ticks at ten past each hour."),
    )
    timeout = Parsed(_parse_timeout, label=_("Timeout"), help_text=_TIMEOUT_HELP)
    priority = _priority()

    class Meta:
        model = IntervalLock
        fields = ["name", *definitions.PARSERS]
        help_texts = {
            "cron": _("Such as 0 9 * * mon-fri, or @daily."),
            "timezone": _("Such as Europe/Berlin. Leave it empty for the site's own."),
            "catch_up": _("Which of the ticks that an outage missed get a run."),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stored = self.instance
        if stored.pk and "name" in self.fields:
            self.fields["name"].disabled = True
        params = masked(stored.method, stored.params)
        self.initial["params"] = json.dumps(params, indent=2, ensure_ascii=False) if params else ""
        for name in ("interval", "offset", "timeout"):
            if (duration := getattr(stored, name)) is not None:
                is_unlimited = name == "timeout" and duration == NO_LIMIT
                self.initial[name] = "none" if is_unlimited else format_duration(duration)

    def clean_params(self) -> Any:
        try:
            return unmasked(self.cleaned_data["params"], self.instance.params)
        except LookupError:
            message = _("A masked value has moved or changed. Type it in place of the stars.")
            raise forms.ValidationError(message) from None

    def _post_clean(self) -> None:
        # The model would judge a field that has an error by its old value, and complain twice.
        if not self.errors:
            super()._post_clean()  # type: ignore[misc]

    def arguments(self) -> dict[str, Any]:
        """For `every`."""
        return _as_arguments(self.cleaned_data)


def _as_arguments(values: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return given | {"timeout": None} if given.get("timeout") == NO_LIMIT else given
