"""`podling fit`. `command` starts the script as a podling.dry_run in a `sandbox`, whose only way
out is a `proxy`, and draws `findings` from its journal."""
