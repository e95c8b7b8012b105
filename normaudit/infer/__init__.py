"""Pure functions from the log of a script to the phases, set-up and gaps of each model."""
