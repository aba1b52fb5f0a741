"""The half of an audit that runs loaders, and returns what it saw as `Evidence`.

Start at real_ranks.py, or at simulated_ranks.py for `audit.simulate_ranks`.
"""
