"""Showing results: in the terminal, on a page, in a CSV file and in W&B. It never imports torch."""
