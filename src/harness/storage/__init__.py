"""Local files and S3: listing and reading them, the harness's cache, and the page cache."""
