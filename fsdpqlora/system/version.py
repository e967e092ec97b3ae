"""Holds the version number, which is the first heading of CHANGELOG.md."""

VERSION = "0.9.0"
