"""How long work tells its caller where it stands."""


class Progress:
    """Ignores everything, as a library should. The console has a subclass that draws."""

    def update(self, activity: str, done: float, total: float | None) -> None:
        """`done` of `total` units of `activity` are finished; the total may be unknown."""

    def note(self, message: str) -> None:
        """Something that the user should read now."""
