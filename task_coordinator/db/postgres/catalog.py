"""Statements about the server itself, which touch none of the app's tables."""

_SEQUENCE = "(SELECT pg_get_serial_sequence(:table::text, 'id')::regclass)"
# It gives NULL for a role that may not use the sequence, and under row-level security, which COPY
# does not support.
RESERVE_IDS = f"""SELECT string_agg(nextval({_SEQUENCE})::text, ' ')
    FROM generate_series(1, :count::integer)
    WHERE has_sequence_privilege({_SEQUENCE}, 'USAGE') AND NOT row_security_active(:table::text)"""

# Limit the idle time, or a process that froze before its commit would keep the job's row from
# recovery. And use the index, however small the table is now: the plan is kept, and under
# SERIALIZABLE a sequential scan would conflict with every new job.
BEFORE_COMMIT = """SELECT set_config('idle_in_transaction_session_timeout', :limit, true),
    set_config('plan_cache_mode', 'force_generic_plan', true),
    set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"""

SNAPSHOT_HOLDERS = """
    SELECT 'session', pid::text, application_name, xact_start,
            greatest(age(backend_xmin), age(backend_xid))
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND (datname = current_database() OR datname IS NULL)
            AND COALESCE(backend_xmin, backend_xid) IS NOT NULL AND usename IS NOT NULL
            AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL SELECT 'prepared', gid, '', prepared, age(transaction)
        FROM pg_prepared_xacts WHERE database = current_database()
    UNION ALL SELECT 'slot', slot_name::text, '', NULL, age(xmin)
        FROM pg_replication_slots WHERE xmin IS NOT NULL
    ORDER BY 5 DESC, 4"""
