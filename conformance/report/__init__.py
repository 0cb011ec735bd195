"""The verdict of a run: gathered from pytest, shown in the terminal, and written as JSON and JUnit XML."""
