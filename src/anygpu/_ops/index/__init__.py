"""Views, gathers and scatters."""
