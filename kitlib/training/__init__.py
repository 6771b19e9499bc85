"""From records and a Config to a Run."""
