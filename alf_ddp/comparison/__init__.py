"""Reads run folders and compares them. It loads neither torch nor Gymnasium."""
