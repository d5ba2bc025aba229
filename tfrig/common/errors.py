"""Failures that are reported as a message, without a traceback."""


class TfrigError(Exception):
    """Something failed. The message names the thing, what was seen and the next step."""

    exit_status = 1


class InputError(TfrigError):
    """The user's input is wrong."""

    exit_status = 2


class Unavailable(TfrigError):
    """A runtime cannot be used on this machine, though another may be."""


def check_range(flag: str, value: float | None, least: float, most: float, advice: str = "") -> None:
    if value is not None and not least <= value <= most:
        shown = "a number of over 20 digits" if isinstance(value, int) and abs(value) >= 10**20 else value
        raise InputError(f"{flag} is {shown}. {advice or f'Give a whole number from {least} to {most}.'}")
