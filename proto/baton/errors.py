class SetupError(Exception):
    """A problem that the operator must fix. Its message is shown without a traceback."""
