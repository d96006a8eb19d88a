"""Living among a process's threads and forks."""
