"""Jobs, tasks, links and messages: what every other package speaks."""
