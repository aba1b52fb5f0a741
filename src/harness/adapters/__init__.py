"""One interface over every kind of loader, the built-in one included.

Tasks see a loader only as a `LoaderAdapter` that yields `BatchRecord`s.
"""
