"""What a model is called with: inputs found by search, cut to size, or read from the files of users."""
