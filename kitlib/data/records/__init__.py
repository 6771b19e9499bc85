"""TFRecord files: the kit's own, and other people's."""
