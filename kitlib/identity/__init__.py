"""Recognising a user's function by what it does, in any process and under any version of Python."""
