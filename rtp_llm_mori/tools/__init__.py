"""One folder for each command that checks or measures."""
