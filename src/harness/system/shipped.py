"""Finding the config files that come with the package."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """A top-level folder of the project: inside the package if built, else in the checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name
