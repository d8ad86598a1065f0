"""Blocks of memory, how arrays are laid out in them, and how much there is."""
