"""What the options do to a collection. Each changes its lazy columns, and `loading` orders them."""
