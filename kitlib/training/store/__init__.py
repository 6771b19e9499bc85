"""The run folder: what it holds, who may write to it, and when two runs are the same run."""
