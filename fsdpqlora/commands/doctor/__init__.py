"""`fsdpqlora doctor` checks this machine, and gives the fix for each problem."""
