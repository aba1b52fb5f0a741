"""Edits to a stored result, as a person or a script might make them."""

import copy

REMOVED = object()
VALUES = (REMOVED, None, "it's", 0, -1, 1e308, 1e-320, 10**400, float("inf"), [], {}, [{"a": 1}])


def paths_in(node, path=()):
    """Yield the path of every field and section. A list's first item stands for the others."""
    children = node.items() if isinstance(node, dict) else ()
    for key, child in enumerate(node[:1]) if isinstance(node, list) else children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


def edited(stored, path, value):
    """Return a copy of a result with this value at this path."""
    node = stored = copy.deepcopy(stored)
    for key in path[:-1]:
        node = node[key]
    if value is REMOVED:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    return stored
