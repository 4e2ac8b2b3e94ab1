-- Claims ready jobs of one method for one worker.
--
-- This file runs in psql as it is. The app skips the lines that start with a backslash, and gives
-- the parameters itself. With the values below it claims nothing, as no processor has the id 0.

\set method '''sendInvoice'''
\set processor 0
\set worker 1
\set token 42
-- The position in the index to start from. The rank is the priority, negated.
\set rank -100
\set run_at '''-infinity'''
\set id 0
-- Jobs of a lower priority than this rank are left, as another method's go first.
\set worst_rank 100
-- Any kind of job is claimed for the free slots. Up to `most`, plain ones are prefetched.
\set free 1
\set most 1
\set prefetch_bytes 1048576

WITH candidates AS MATERIALIZED (
    SELECT id,
        -- Only a plain first attempt may be prefetched, so any other job is over the budget.
        CASE WHEN attempt = 0 AND retries IS NULL AND tick IS NULL AND expires_at IS NULL
            AND COALESCE(serial_key, dedupe_key, idempotency_key) IS NULL
        THEN pg_column_size(params) ELSE :prefetch_bytes + 1 END AS size
    FROM task_coordinator_job
    WHERE status = 'ready' AND method = :method
        AND ((-priority), run_at, id) >= (:rank, :run_at, :id) AND (-priority) <= :worst_rank
        AND (expires_at IS NULL OR expires_at > statement_timestamp())
        -- Only an update() from outside leaves a job ready that fails these two.
        AND run_at <= statement_timestamp() AND (serial_key IS NULL OR turn IS NOT NULL)
        AND NOT EXISTS (SELECT 1 FROM task_coordinator_pause WHERE method = :method)
        -- A lease runs on the real clock, even where a test moves statement_timestamp().
        AND EXISTS (
            SELECT 1 FROM task_coordinator_lease
            WHERE id = :processor AND expires_at > clock_timestamp())
    ORDER BY (-priority), run_at, id
    LIMIT :most
    FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE task_coordinator_job
SET status = 'running', attempt = attempt + 1, started_at = statement_timestamp(),
    claim = :token, processor = :processor, worker = :worker,
    -- Without its dedupe key, a job that comes back cannot collide with a newer one.
    dedupe_key = NULL
WHERE id = ANY(ARRAY(
    SELECT id FROM (
        SELECT id, row_number() OVER so_far AS number, sum(size) OVER so_far AS bytes
        FROM candidates WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
    ) AS counted
    WHERE number <= :free OR bytes <= :prefetch_bytes))
-- `_COLUMNS` in claiming.py names these, in the same order.
RETURNING -priority AS rank, run_at, id, attempt, retries, timeout, serial_key, interval_lock_id,
    original_id, tick, priority, created_at, started_at, params::text, error, progress::text,
    idempotency_key;
