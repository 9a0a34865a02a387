"""`GuardedController`, which also guards the step of an Orbit runner."""
