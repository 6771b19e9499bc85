"""The run folder: what it holds, and when two runs are the same run."""
