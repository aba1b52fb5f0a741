"""Files on disk and in S3: listing and reading them, our cache, and the kernel's page cache."""
