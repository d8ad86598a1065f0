"""Files and folders that are written whole or not at all, and names inside HDF5 files."""
