"""`job --against`: the user's MindSpeed trains the small job in its own loop, and stock Megatron replays each step.

reading.py, words.py    the job, and the command line of its small version
launches.py             the runs of pretrain_gpt.py, and what each meets
processes.py, ranks/    those runs, and stock's replay
records.py              what they leave, as whole tensors
passes.py, updates.py   the training rule for gradients, and for weights
judge.py, runner.py     one launch, and all of them
findings.py             a fault as a user could report it
"""
