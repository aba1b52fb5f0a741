"""Typed, bounded records of what a task saw. Tasks fill them in, and `verdicts` reads them."""
