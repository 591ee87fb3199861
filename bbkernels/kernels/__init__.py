"""The primitives that schedules are written over, and their implementations."""
