from django.db import models


class Note(models.Model):
    """Something for a handler to write."""

    text = models.TextField(blank=True)
    job_id = models.BigIntegerField(null=True)

    def __str__(self):
        return self.text
