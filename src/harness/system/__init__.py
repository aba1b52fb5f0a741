"""What this machine and the launcher give a process: cores, GPUs, memory, a rank."""
