"""The replay buffer, and the places where its steps can live."""
