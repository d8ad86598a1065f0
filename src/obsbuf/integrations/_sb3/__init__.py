"""What the SB3 and CleanRL adapters need without importing either framework."""
