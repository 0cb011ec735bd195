"""`mindspeed_npu.transformers` against transformers' own code."""
