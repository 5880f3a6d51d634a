"""What a run tells of itself: its metrics, its console, its evaluations and its films."""
