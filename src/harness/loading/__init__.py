"""The loader library: workloads, samplers and backends, and the loader that joins them."""
