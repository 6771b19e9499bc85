"""Tables, folds, images, records and the synthetic demo data."""
