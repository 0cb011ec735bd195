"""Works out which commands a shell script would run, and with which words, without running any of it."""
