"""The adapter of a pipeline of torchdata's nodes."""

from harness.adapters.base import LoaderAdapter
from harness.adapters.target import Target
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    """Run a node in torchdata's `Loader`, which gives it epochs and a state."""
    if target.package_of_base("BaseNode") != "torchdata":
        return None
    from torchdata.nodes import Loader

    with user_code():
        loader = Loader(target.value)
    return target.adapt_loader(loader)
