"""What a GEMV body means, and how a block's threads share its tiles."""
