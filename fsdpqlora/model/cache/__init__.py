"""Gets a model's weights from the weight cache or from its files, and fills the cache while they download."""
