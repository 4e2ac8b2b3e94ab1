from django.contrib import admin
from django.urls import path

from task_coordinator.metrics import metrics_view

urlpatterns = [path("admin/", admin.site.urls), path("metrics", metrics_view)]
