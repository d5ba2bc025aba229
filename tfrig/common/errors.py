"""Failures that are reported as a message, without a traceback."""


class TfrigError(Exception):
    """Something failed. The message names the thing, what was seen and the next step."""

    exit_status = 1

    def __init__(self, *message: object, advice: str = "") -> None:
        """The next step may be given apart as ``advice``, for `tfrig doctor` to show it apart."""
        super().__init__(*([f"{message[0]} {advice}"] if advice else message))
        self.advice = advice


class InputError(TfrigError):
    """The user's input is wrong."""

    exit_status = 2


class Unavailable(TfrigError):
    """A runtime cannot be used on this machine, though another may be."""


def check_range(flag: str, value: float | None, least: float, most: float, advice: str = "") -> None:
    if value is not None and not least <= value <= most:
        shown = "a number of over 20 digits" if isinstance(value, int) and abs(value) >= 10**20 else value
        raise InputError(f"{flag} is {shown}. {advice or f'Give a whole number from {least} to {most}.'}")
