"""Whatever is measured or audited, ours or the user's, behind one interface."""
