"""Checks what environments return, and compares their spaces."""
