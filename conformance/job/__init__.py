"""`mindspeed-verify job`: reads a user's Megatron flags, shrinks the job, and trains it against stock.

Only `runner` and the modules in `ranks` import torch, so an impossible job is refused at once.
"""
