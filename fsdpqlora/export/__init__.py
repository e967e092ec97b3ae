"""Writes what was trained, opens it again, merges it and pushes it to the hub."""
