"""The largest inputs that are read. They lie above what users bring, and stop a bad file filling memory."""

MAX_PIXELS = 160_000_000
MAX_IMAGE_BYTES = 512 * 2**20  # A file, a zip member or an HDF5 dataset.
MAX_ARRAY_BYTES = 2 * 2**30  # All the bands, pages or frames of an image, unpacked.
MAX_RECORD_BYTES = 256 * 2**20
MAX_TABLE_BYTES = 2 * 2**30
MAX_ROWS = 20_000_000  # Lines of a table, records of a set, and entries under a folder of images.
MAX_COLUMNS = 50_000
MAX_TABLE_CELLS = 2**28
MAX_FOLDER_DEPTH = 8
MAX_FOLDS = 100
MAX_WORKERS = 1024
MAX_DEMO_ROWS = 1_000_000
MAX_DEMO_SIZE = 2048
MAX_SIZE = 4096  # The side of a stored image.
MAX_CLASSES = 20_000  # The classes or labels of a target.
MAX_LABEL_CELLS = 2**30  # Rows x classes, for training and scoring.
