"""Reads rows as prompts, whether or not they have an answer: to train on a reward, to evaluate and to generate."""
