"""A router's memory budget for requests."""
