"""What scripts/bench measures, how it runs the programs, and how it reports."""
