"""PostgreSQL, through psycopg 3. Nothing outside this package imports psycopg."""
