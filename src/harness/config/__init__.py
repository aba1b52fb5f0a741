"""The edge where Hydra composes a config into typed, plain settings."""
