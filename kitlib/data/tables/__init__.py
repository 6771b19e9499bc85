"""The table, and reading one as people save it."""
