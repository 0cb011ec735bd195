"""The way of use as a drawn axis: however an operator is called, it gives what one plain call gives."""
