"""The largest inputs that are read. They lie above what users bring, and stop a bad file filling memory."""

MAX_PIXELS = 160_000_000
MAX_IMAGE_BYTES = 512 * 2**20  # A file, a zip member or an HDF5 dataset.
MAX_RECORD_BYTES = 256 * 2**20
MAX_TABLE_BYTES = 2 * 2**30
MAX_SIZE = 4096  # The side of a stored image.
