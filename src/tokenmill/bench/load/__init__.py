"""When it is sent: one level of load, the choice of levels and the whole run. Internal."""
