"""PyTorch networks on JAX: exported once to a graph of operations, which is then run without PyTorch."""
