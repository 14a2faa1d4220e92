"""Measures single ops, to make a problem, and whole training steps, to check a schedule."""
