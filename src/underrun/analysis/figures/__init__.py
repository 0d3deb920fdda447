"""The figures and pictures of an analysis, which bear on no verdict."""
