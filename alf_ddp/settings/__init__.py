"""Reads gin files, and runs what they describe."""
