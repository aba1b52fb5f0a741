"""Files on disk: listing them, our cache, and the kernel's page cache."""
