"""The two operations that decoding spends its time in: matrix products and attention."""
