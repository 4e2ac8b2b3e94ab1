"""Stand-ins for other companies' servers, so that the example needs no network."""

import time

from django.core.cache import cache
from django.http import HttpRequest, HttpResponse

from .models import Product


def take_order(request: HttpRequest, product: str, order_id: int) -> HttpResponse:
    if product == Product.COFFEE and cache.add(f"turned-away-{order_id}", True):
        return HttpResponse("Busy, try again", status=503, content_type="text/plain")
    if product == Product.COCOA:
        time.sleep(30)
    return HttpResponse(f"Order {order_id} is on its way", content_type="text/plain")
