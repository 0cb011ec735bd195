"""Judging the user's own MindSpeed. Whatever is loaded from its path is run."""
