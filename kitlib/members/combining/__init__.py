"""Members that are made of other members: blends, stacks and tuned members."""
