"""Host lists that people already have, each read into the data of our own inventory."""
