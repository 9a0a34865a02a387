"""Bytes in a directory: publishing, retries and the writer's lock. Internal."""
