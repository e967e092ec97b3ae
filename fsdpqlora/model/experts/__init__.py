"""A mixture's experts: their grouped matmuls, and how evenly the router uses them."""
