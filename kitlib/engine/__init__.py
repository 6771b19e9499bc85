"""The loop, the step and prediction. Importing any of it loads JAX and Keras."""
