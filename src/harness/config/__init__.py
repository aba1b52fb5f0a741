"""Composing a config with Hydra, and turning it into the plain dataclasses that the rest uses."""
