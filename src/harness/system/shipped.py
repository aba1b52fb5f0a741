"""Finding the config files that come with the package."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """Return a top-level folder of the project: in the package if built, else in the checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name
