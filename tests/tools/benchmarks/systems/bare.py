"""One unprepared INSERT a commit, into a table with one index: the floor for adding a job."""

import json

import psycopg

from .base import System, database_url, query


class BareInsert(System):
    name = table = "bare"
    label = "a bare INSERT"
    package = "psycopg"

    def install(self):
        query("CREATE TABLE bare (id bigserial PRIMARY KEY, method text, params jsonb)")

    def add_each(self, many):
        sql = "INSERT INTO bare (method, params) VALUES ('work', %s) RETURNING id"
        with psycopg.connect(database_url(), autocommit=True, prepare_threshold=None) as connection:
            cursor = connection.cursor()
            for params in many:
                cursor.execute(sql, [json.dumps(params)]).fetchone()
