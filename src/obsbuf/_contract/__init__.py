"""Fields and schemas, and the plans that check and convert values against them."""
