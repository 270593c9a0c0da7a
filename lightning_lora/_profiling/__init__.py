"""The parts of PhaseProfiler."""
