"""What users call to train, and the `Run` that they get. The engine is loaded on first use."""
