"""Which rows a step gets, how they are augmented, and the pipeline that supplies their pixels."""
