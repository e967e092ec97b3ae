"""Turns the log-probabilities of a batch's targets into the loss that is trained on."""
