"""The C core: the only code that moves bytes on the CPU."""
