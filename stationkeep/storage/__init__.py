"""Internal file operations: atomic writes, retries, uploads to a bucket and the writer's lock."""
