"""What `mindspeed-verify --against` runs on a MindSpeed.

probe.py       contracts that are short programs on MindSpeed's own API, each under several sets of flags
results.py     how what those saw is judged
program.py     how those start, and their text as a reproducer
blame.py       which errors are not MindSpeed's
operators.py   its layers under our public names, for the contracts that every implementation gets
"""
