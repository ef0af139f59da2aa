"""Several Macs: hosts, links, starting ranks over ssh, and the watchdog."""
