from django import forms
from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from task_coordinator import schedule
from task_coordinator.models import Job

from .models import Order


class OrderForm(forms.ModelForm):
    class Meta:
        model = Order
        fields = ["customer", "product"]


def orders(request: HttpRequest) -> HttpResponse:
    form = OrderForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        # The order and its jobs commit together, or none of them does.
        with transaction.atomic():
            order = form.save()
            # The address comes from the settings, never from the visitor or the Host header.
            url = settings.SUPPLIERS_URL + reverse("supplier", args=[order.product, order.pk])
            order.job_id = schedule("callUrl", {"url": url, "orderId": order.pk}).pk
            order.save(update_fields=["job_id"])
        return redirect("orders")

    latest = Order.objects.order_by("-pk")[:20]
    jobs = Job.objects.in_bulk([order.job_id for order in latest])
    rows = [(order, jobs.get(order.job_id)) for order in latest]
    return render(request, "shop/orders.html", {"form": form, "rows": rows})
