"""Commands for working on kitlib, each run as `python -m tools.<name>`."""
