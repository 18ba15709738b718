"""Loops and branches that stay so in the program, with their gradients."""
