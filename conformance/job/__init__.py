"""`mindspeed-verify job`: reads a user's Megatron flags, shrinks the job, and trains it against stock.

Only the modules in `ranks` import Megatron, so an impossible job is refused at once.
"""
