"""The answers to a test for a name, and the record of those that had to be guessed."""

from contextvars import ContextVar
from enum import Enum, auto

from torchtfutil.base.errors import listing, warn


class Presence(Enum):
    PRESENT = auto()  # though we may not support it
    ABSENT = auto()
    GUESSED_ABSENT = auto()  # only a module that the file does not hold could tell
    UNKNOWN = auto()

    @classmethod
    def of(cls, exists: bool | None) -> "Presence":
        return cls.UNKNOWN if exists is None else cls.PRESENT if exists else cls.ABSENT


class Guesses:
    """The dotted names that source has tested for, and that were guessed to be absent."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._told = 0

    def add(self, dotted: str) -> None:
        self.names[dotted[:200]] = None

    def advice(self, start: int = 0) -> str:
        """Sentences for a message, or nothing if there was no guess."""
        if not (asked := list(self.names)[start:]):
            return ""
        roots = dict.fromkeys(name.partition(".")[0] for name in asked)
        modules = "the module" if len(roots) == 1 else "the modules"
        return (
            f"The stored source tests for {listing(asked)}, which the file does not hold, so the "
            f"answer was no. For the true answer, supply {modules} {listing(roots)}: pass the "
            "project's folder as source_path= (--source-path on the command line). A package "
            "from elsewhere must be installed, and needs trust=True."
        )

    def warn_of_new(self) -> None:
        """Call it outside the source, which could catch a warning that is raised as an error."""
        advice, self._told = self.advice(self._told), len(self.names)
        if advice:
            warn(advice)


#: While set, new importers share it. The networks of one file all make the same tests.
shared_guesses: ContextVar[Guesses | None] = ContextVar("guesses", default=None)
