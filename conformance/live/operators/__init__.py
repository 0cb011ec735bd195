"""For each operator: how a live call is sampled, how the sample is judged, and how it is run again."""
