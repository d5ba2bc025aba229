"""Failures that are reported as a message, without a traceback."""


class TfrigError(Exception):
    """Something failed. The message names the thing, what was seen and the next step."""

    exit_status = 1


class InputError(TfrigError):
    """The user's input is wrong."""

    exit_status = 2
