from django.contrib import admin
from django.urls import path

from shop import suppliers, views

urlpatterns = [
    path("", views.orders, name="orders"),
    path("suppliers/<slug:product>/<int:order_id>/", suppliers.take_order, name="supplier"),
    path("admin/", admin.site.urls),
]
