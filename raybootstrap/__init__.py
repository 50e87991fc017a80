"""Turn GPU machines into a Ray cluster that is proven able to train."""

__version__ = "0.1.0"
