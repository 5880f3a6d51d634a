"""What all other parts share. Nothing here knows of workers, or of reinforcement learning."""
