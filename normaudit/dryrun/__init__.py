"""Makes a script cheap to run to its last line: placeholders, shortened loops, and answers from small runs."""
