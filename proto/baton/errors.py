class SetupError(Exception):
    """Something that the operator must fix. The message says what, and is shown alone."""
