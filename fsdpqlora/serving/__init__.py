"""Serves a generator through OpenAI's API."""
