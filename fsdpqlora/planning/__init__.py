"""Says what a run will need before it starts, and chooses the fastest settings that fit."""
