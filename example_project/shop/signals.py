from typing import Any

from django.db.models.signals import post_save
from django.dispatch import receiver

from task_coordinator import schedule

from .models import Order


@receiver(post_save, sender=Order)
def schedule_receipt(instance: Order, created: bool, raw: bool, **kwargs: Any) -> None:
    if created and not raw:
        schedule("writeReceipt", {"orderId": instance.pk})
