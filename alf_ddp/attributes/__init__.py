"""Saves the plain attributes of users' objects: environments, wrappers, modules and callbacks."""
