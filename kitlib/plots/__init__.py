"""Each function returns a matplotlib Figure: end a notebook cell with it, or call its `savefig`."""
