"""HDF5 files: written whole or not at all, with names that any key can have."""
