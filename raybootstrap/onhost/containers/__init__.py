"""The containers that `image` starts: what a host offers them, their images, and their start and end."""
