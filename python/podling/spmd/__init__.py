"""One program over a mesh of devices."""
