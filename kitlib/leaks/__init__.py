"""The audit and the duplicate search."""
