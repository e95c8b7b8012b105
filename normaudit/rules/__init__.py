"""One file for each rule. A rule reads an `Examination` and yields `Hit`s; it never prints or edits."""
