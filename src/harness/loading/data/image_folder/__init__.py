"""Images in a folder for each class, or in one flat folder."""
