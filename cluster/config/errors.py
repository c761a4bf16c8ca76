"""A mistake in the cluster file, which knows its place there."""

from baton.errors import SetupError

Place = tuple[object, ...]  # the keys and list indexes that lead to a value


class Mistake(SetupError):
    """The `complaint` goes on from the key's name, and `lead` comes before that."""

    def __init__(self, place: Place, complaint: str, lead: str = "") -> None:
        super().__init__(place, complaint, lead)
        self.place, self._complaint, self._lead = place, complaint, lead

    def __str__(self) -> str:
        return self.about(f"`{dotted(self.place)}`" if self.place else "the file")

    def about(self, subject: str) -> str:
        if self._lead:
            return f"{self._lead} {subject}. {self._complaint}"
        return f"{subject} {self._complaint}"


def dotted(place: Place) -> str:
    steps = (f"[{step}]" if type(step) is int else f".{step}" for step in place)
    return "".join(steps).removeprefix(".")
