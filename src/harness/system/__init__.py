"""What every layer needs: errors, progress, timers, processes, and the machine's resources."""
