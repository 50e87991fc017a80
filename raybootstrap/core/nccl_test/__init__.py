"""The collective test's course: its verdict, the search for a culprit, and the comparison of speeds."""
