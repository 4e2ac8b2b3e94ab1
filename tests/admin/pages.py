"""Addresses of the admin's pages, and ways to read them."""

import html
import re

from django.contrib.admin.models import LogEntry
from django.utils.html import strip_tags

ROOT = "/admin/task_coordinator/"
OVERVIEW, JOBS, SCHEDULES, PROCESSORS = (
    f"{ROOT}{model}/" for model in ("overview", "job", "intervallock", "lease")
)


def page_of(row):
    return f"{ROOT}{row._meta.model_name}/{row.pk}/change/"


def text(response):
    assert response.status_code == 200
    return " ".join(html.unescape(strip_tags(response.text.replace("><", "> <"))).split())


def listed(client, query=""):
    response = client.get(f"{JOBS}?{query}")
    assert not response.context["cl"].mistake
    return [job.pk for job in response.context["cl"].result_list]


def submit(client, response):
    """Sends the form of a confirmation, as a browser would."""
    [target] = re.findall(r'tc-dialog" method="post" action="(.*?)"', response.text)
    fields = re.findall(r'<input type="hidden" name="(.*?)" value="(.*?)"', response.text)
    values = {name: html.unescape(value) for name, value in fields}
    return client.post(html.unescape(target), values, follow=True)


def logged():
    return list(LogEntry.objects.order_by("id").values_list("object_repr", "change_message"))
