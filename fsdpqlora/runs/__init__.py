"""Keeps a run's folder and its `run.json`, and decides whether a run can resume. Nothing here imports torch."""
