"""Gives each trial a fresh process, directory and database, on servers that all trials share."""

import contextlib
import gc
import json
import multiprocessing
import os
import pickle
import tempfile
import traceback
from functools import partial
from pathlib import Path

import django

from tests.support.postgres import Postgres

from .redis import Redis
from .systems.base import query

SITE = "tests.tools.benchmarks.project"


class TrialError(Exception):
    pass


class Lab(contextlib.ExitStack):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def __enter__(self):
        super().__enter__()
        self.postgres = self.enter_context(Postgres(fsync=True))
        self._databases = set()
        return self

    def run(self, system, measure):
        """Return `measure()`, called in a process whose Django is set up for `system`."""
        if system.storage == "sqlite":
            return self._in_process(system, None, system.install, measure)
        template = f"empty_{system.package}"
        self._create_once(template, "template1", system, system.install)
        if system.prepare_table:
            # Too big to copy for each trial, so a trial's own jobs are removed instead.
            name = system.prepare_table.__name__
            prepare = partial(system.prepare_table, self.scale)
            self._create_once(name, template, system, prepare, vacuum)
            try:
                return self._in_process(system, name, measure)
            finally:
                self._in_process(system, name, remove_trial_jobs)
        self._create("trial", template)
        if system.storage != "redis":
            return self._in_process(system, "trial", measure)
        with Redis() as redis:
            os.environ["BENCH_REDIS"] = redis.url()
            return self._in_process(system, "trial", measure)

    def _create(self, name, template):
        # Dropping a database forces a checkpoint, so no trial pays for the writes of the last.
        self.postgres.drop_database(name)
        with self.postgres.connect() as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")

    def _create_once(self, name, template, system, *steps):
        if name not in self._databases:
            self._create(name, template)
            self._in_process(system, name, *steps)
            self._databases.add(name)

    def _settings(self, system, database, directory):
        if system.storage == "sqlite":
            default = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{directory}/db.sqlite3"}
        else:
            default = {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": database,
                "HOST": self.postgres.host,
                "PORT": self.postgres.port,
                "USER": self.postgres.user,
                "CONN_MAX_AGE": None,
            }
        settings = {"DATABASES": {"default": default}, **system.settings()}
        return settings | {"INSTALLED_APPS": [*settings.get("INSTALLED_APPS", []), SITE]}

    def _in_process(self, system, database, *steps):
        # Forked, so that a trial costs no interpreter start and its steps need not be pickled.
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(prefix="trial-") as directory:
            settings = self._settings(system, database, directory)
            Path(directory, "settings.json").write_text(json.dumps(settings))
            Path(directory, "system.pickle").write_bytes(pickle.dumps(system))
            process = context.Process(target=take_steps, args=(directory, steps, sender))
            process.start()
            sender.close()
            try:
                value, error = receiver.recv()
            except EOFError:
                value, error = None, "The trial's process died."
            finally:
                process.join()
        if error:
            raise TrialError(error)
        return value


def take_steps(directory, steps, sender):
    os.environ.update(BENCH_TRIAL=directory, DJANGO_SETTINGS_MODULE=f"{SITE}.settings")
    gc.freeze()
    try:
        django.setup()
        sender.send(([step() for step in steps][-1], None))
    except BaseException:
        sender.send((None, traceback.format_exc(limit=-4)))
    # A client's pool threads would keep the process alive.
    os._exit(0)


def vacuum():
    query("VACUUM ANALYZE")
    query("CHECKPOINT")


def remove_trial_jobs():
    query("DELETE FROM task_coordinator_job WHERE id > 0")
    query("VACUUM (INDEX_CLEANUP ON) task_coordinator_job")
    query("CHECKPOINT")
