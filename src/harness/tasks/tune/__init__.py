"""`task=tune`: the settings that load fastest, or that feed a step most cheaply."""
