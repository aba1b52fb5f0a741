"""What the parts share: errors, the catalog, the plan, and each part's interface."""
