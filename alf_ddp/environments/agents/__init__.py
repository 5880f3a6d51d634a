"""PettingZoo's environments: a slot holds one game, and each of its agents is a row."""
