"""Alerts in, captures across nodes out. It keeps no state: the daemons remember."""
