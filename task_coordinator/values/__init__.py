"""Plain values and their parsers. Nothing here uses the database."""
