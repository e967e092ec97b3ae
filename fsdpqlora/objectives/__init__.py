"""Defines the objectives. Each is one class that owns its data, defaults, preparation and loss.

Checking the flags imports an objective's module, so these modules import torch only inside functions.
"""
