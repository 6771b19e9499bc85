"""The machine: its accelerator, REPLICAS, the batch and the steps, the mesh, the hosts and the clock."""
