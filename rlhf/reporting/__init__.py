"""report.html, drawn from what runs have written. It needs neither torch nor the network."""
