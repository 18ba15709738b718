"""Turns an ExportedProgram into portable StableHLO, which can be called, saved and loaded."""
