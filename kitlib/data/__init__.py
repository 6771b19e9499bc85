"""Tables, folds, images, records and the audit."""
