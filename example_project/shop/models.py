from django.db import models


class Product(models.TextChoices):
    TEA = "tea", "Tea (its supplier answers at once)"
    COFFEE = "coffee", "Coffee (its supplier is busy at first)"
    COCOA = "cocoa", "Cocoa (its supplier hangs)"


class Order(models.Model):
    customer = models.CharField("your name", max_length=80)
    product = models.CharField(max_length=20, choices=Product, default=Product.TEA)
    receipt = models.TextField(blank=True)
    needs_attention = models.BooleanField(default=False)
    # Not a foreign key: an order outlives its job, which is pruned.
    job_id = models.BigIntegerField(null=True, editable=False)

    def __str__(self) -> str:
        return f"Order {self.pk}: {self.product} for {self.customer}"
