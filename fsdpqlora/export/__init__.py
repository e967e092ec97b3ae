"""Saves a run's result, opens it again, merges it and pushes it to the hub."""
