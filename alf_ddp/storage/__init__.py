"""What a run keeps in its folder: its description, its results, its model and its checkpoints."""
