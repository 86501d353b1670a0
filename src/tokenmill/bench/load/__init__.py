"""Decides when requests are sent, within one level of load and over the whole run. This package is internal."""
