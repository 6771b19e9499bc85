"""Finding and reading pretrained weight files."""
