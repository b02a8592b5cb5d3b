"""The one error that is the caller's to mend."""


class SetupError(Exception):
    """The machine or the environment is not as a command needs it. The text says what to do."""
