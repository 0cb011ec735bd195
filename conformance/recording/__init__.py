"""`conformance.record`, which keeps fingerprints of a run, and `mindspeed-verify compare`, which judges two of them."""
