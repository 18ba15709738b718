"""Skipping Python and the dispatcher for work that has been recorded before."""
