"""Where this rank's part of a tensor lies in the whole, so that runs in different layouts can be compared."""
