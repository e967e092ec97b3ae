"""Deals with the operating system and the network: files, logging, signals and limits."""
