"""Internal file operations: atomic writes, retries and the writer's lock."""
