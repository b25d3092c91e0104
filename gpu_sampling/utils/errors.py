"""Errors that a user can cause and fix. The command line prints them and exits with status 2."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """A reference to a parameter in a message, by its Python name. Each interface has its own format."""

    name: str
    value: object = None  # None shows only the name; `...` is a placeholder for any value

    def __str__(self) -> str:
        if self.value is None:
            return f"`{self.name}`"
        return f"{self.name}={'...' if self.value is ... else repr(self.value)}"


type MessagePart = str | Option


class InputError(ValueError):
    """The data, a file or an argument cannot be used. The message names the cause and the remedy.

    `parts` are strings and `Option` references, which are concatenated without a separator.
    """

    def __init__(self, *parts: MessagePart) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts = parts

    @property
    def options(self) -> list[Option]:
        return [part for part in self.parts if isinstance(part, Option)]

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        return "".join(format_option(part) if isinstance(part, Option) else part for part in self.parts)


class TableChangedError(InputError):
    """A table no longer has its recorded content, so its rows may have moved."""


class DeviceError(RuntimeError):
    """The GPU was requested and cannot be used."""
