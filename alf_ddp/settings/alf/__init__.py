"""Translates gin files of ALF (HorizonRobotics/alf) into ours. Nothing else knows its names."""
