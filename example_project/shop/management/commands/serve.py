import contextlib
import math
import secrets
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandParser

from shop.management.services import Services


class Command(BaseCommand):
    help = "Runs the shop, its admin and a processor on loopback, until interrupted."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="0 picks a free one.")

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        with contextlib.suppress(KeyboardInterrupt), Services(port) as services:
            services.start_site()
            services.start("runprocessor")
            self.stdout.write(
                f"\nShop:   {services.url}/\n"
                f"Admin:  {services.url}/admin/\n"
                f"Log in as shop-demo, with the password {new_password('shop-demo')}\n"
                "The password is new at each start. Ctrl-C stops everything.\n\n"
            )
            self.stdout.flush()
            services.wait_until(lambda: False, "Ctrl-C", math.inf)


def new_password(username: str) -> str:
    password = secrets.token_urlsafe(12)
    user, _ = User.objects.get_or_create(
        username=username, defaults={"is_staff": True, "is_superuser": True}
    )
    user.set_password(password)
    user.save()
    return password
