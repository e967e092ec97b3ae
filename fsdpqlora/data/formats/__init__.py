"""Finds what a row's columns hold, and makes a text, a pair or a chat of them."""
