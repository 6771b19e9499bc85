"""Making a step fit in a device's memory."""
