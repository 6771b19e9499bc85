"""`baseline`: from records to the best entry that the time allows."""
