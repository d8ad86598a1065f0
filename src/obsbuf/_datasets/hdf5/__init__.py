"""Reads an HDF5 file that nobody vouches for, as a tree of lazy columns."""
