"""The machine: hardware, batch arithmetic, the clock and Kaggle."""
