"""What the flags of the router and of shared experts do."""
