"""The user's documents: reading, storing and searching them, and answering from them. Internal."""
